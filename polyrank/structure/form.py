"""The format that a request's answer must have, and the grammar that enforces it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from polyrank.errors import RequestError
from polyrank.structure.options import Function, StructuredOutputs, ToolUse
from polyrank.structure.tools import HERMES, ToolFormat

THINK = "<think>"
THOUGHT = "</think>"

Thinking = Literal["no", "may", "has begun"]
SpecialToken = Callable[[str], int | None]  # the token that spells this text, if a grammar can only name it by its id

# Unbounded whitespace lets a model that has lost its way write nothing else.
_SPACED: Any = {"whitespace_pattern": r"[ \t]|\r?\n[ \t]{0,32}"}
_UNSPACED: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def thinking_after(prompt: str) -> Thinking:
    """Returns where a reasoning model stands after the prompt, whose template may have opened or closed the thought."""
    end = prompt[-64:].rstrip()
    if end.endswith(THINK):
        return "has begun"
    return "no" if end.endswith(THOUGHT) else "may"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _of_schema(schema: dict[str, Any] | str, options: Any) -> dict[str, Any]:
    """Returns the grammar for a JSON schema.

    The schema's own `x-guidance` is overridden, as it could switch the checks off.
    """
    from llguidance import LLMatcher

    settings: Any = {"lenient": False, "coerce_one_of": False, **options}
    (grammar,) = json.loads(LLMatcher.grammar_from_json_schema(schema, overrides=settings))["grammars"]
    return dict(grammar)


def _of_outputs(outputs: StructuredOutputs) -> dict[str, Any]:
    from llguidance import grammar_from, regex_to_lark

    if outputs.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(outputs.regex, use_ascii='dw')}/"}
    if outputs.choice:
        return {"lark_grammar": "start: " + " | ".join(map(_literal, outputs.choice))}
    if outputs.grammar is not None:
        return {"lark_grammar": grammar_from("grammar", outputs.grammar)}
    schema = {"type": "object"} if outputs.json_schema is None else outputs.json_schema
    return _of_schema(schema, _UNSPACED if outputs.disable_any_whitespace else _SPACED)


@dataclass(frozen=True)
class AnswerFormat:
    """Everything that shapes one request's answer: structured outputs, tools and reasoning."""

    outputs: StructuredOutputs | None = None
    use: ToolUse = field(default_factory=ToolUse)
    format: ToolFormat = HERMES
    thinking: Thinking = "no"

    @property
    def markers(self) -> list[str]:
        """The markers that the `AnswerParser` must see in the text, even where they are special tokens."""
        markers = [] if self.thinking == "no" else [THINK, THOUGHT]
        if self.use.callable:
            markers.append(self.format.opener)
        return markers

    @property
    def calls_come_first(self) -> bool:
        """Whether tool calls must start the answer. Otherwise they may follow some text."""
        return self.format.bare or self.use.forced or self.outputs is not None

    @property
    def openers(self) -> list[str]:
        """The texts with which tool calls can start."""
        bare = [head for function in self.use.callable for head in self.format.heads(function.name) if self.format.bare]
        return [self.format.opener, *bare] if self.use.callable else []

    @property
    def constrains(self) -> bool:
        return bool(self.outputs or self.use.callable)

    def grammar(self, special: SpecialToken) -> str:
        """Returns the grammar, in llguidance's JSON format."""
        try:
            return json.dumps({"grammars": _GrammarWriter(self, special).grammars()})
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The grammar cannot be read: {str(error)[:500]}", self.field) from error

    @property
    def field(self) -> str:
        return "structured_outputs" if self.outputs else "tools"


class _GrammarWriter:
    def __init__(self, answer_format: AnswerFormat, special: SpecialToken) -> None:
        self._answer_format = answer_format
        self._special = special
        self._rules = ["TEXT: /(?s:.*)/"]
        self._subgrammars: list[dict[str, Any]] = []

    def grammars(self) -> list[dict[str, Any]]:
        answer_format = self._answer_format
        if answer_format.outputs and answer_format.thinking == "no" and not answer_format.use.callable:
            return [_of_outputs(answer_format.outputs)]
        thought = f"{self._until(THOUGHT, 'thought')} /\\n{{1,2}}/?"
        start = {"no": "", "may": f"({self._marker(THINK)} {thought})?", "has begun": thought}[answer_format.thinking]
        answer = self._answer()
        return [
            {"name": "whole", "lark_grammar": "\n".join([f"start: {start} ({answer})", *self._rules])},
            *self._subgrammars,
        ]

    def _add_subgrammar(self, grammar: dict[str, Any]) -> str:
        name = f"part{len(self._subgrammars)}"
        self._subgrammars.append(grammar | {"name": name})
        return f"@{name}"

    def _marker(self, text: str) -> str:
        token = self._special(text)
        return _literal(text) if token is None else f"(<[{token}]> | {_literal(text)})"

    def _until(self, marker: str, name: str) -> str:
        """Returns a rule for any text up to and including the marker's first appearance, as its token or spelt out."""
        self._rules.append(f"{name}[lazy]: TEXT {_literal(marker)}")
        token = self._special(marker)
        return name if token is None else f"({name} | TEXT <[{token}]>)"

    def _arguments(self, function: Function) -> str:
        """Returns a rule for a function's arguments.

        Their schema is enforced only for a strict function or a forced call. A schema fixes the order of the keys,
        which a model that chose to call by itself may not expect.
        """
        schema = function.parameters or _NO_ARGUMENTS
        if not (function.strict or self._answer_format.use.forced):
            schema = {}
        if schema.get("type", "object") != "object":
            raise ValueError(f"the parameters of {function.name} are not an object")
        return self._add_subgrammar(
            _of_schema({**schema, "type": "object"}, _UNSPACED | {"lenient": not function.strict})
        )

    def _answer(self) -> str:
        answer_format = self._answer_format
        tool_format = self._answer_format.format
        if not answer_format.use.callable:
            assert answer_format.outputs
            return self._add_subgrammar(_of_outputs(answer_format.outputs))
        calls = [
            f'({" | ".join(map(_literal, tool_format.heads(function.name)))}) " " {self._arguments(function)} "}}"'
            for function in answer_format.use.callable
        ]
        self._rules.append("call: " + " | ".join(calls))
        opener = self._marker(tool_format.opener)
        several = answer_format.use.several and not tool_format.bare
        more = f"({_literal(tool_format.between)} call)*" if several and tool_format.between else ""
        closer = self._marker(tool_format.closer) if tool_format.closer else ""
        self._rules.append(f"group: {_literal(tool_format.before)} call {more} {_literal(tool_format.after)} {closer}")
        rest = f'group ("\\n" {opener} group)*' if several and not tool_format.between else "group"
        if not answer_format.calls_come_first:
            return f"TEXT | {self._until(tool_format.opener, 'lead')} {rest}"
        called = f"{opener}? {rest}" if tool_format.bare else f"{opener} {rest}"
        if answer_format.use.forced:
            return called
        if not answer_format.outputs:
            self._rules.append(f"PROSE: TEXT & ~(({' | '.join(map(_literal, answer_format.openers))}) TEXT)")
            return f"{called} | PROSE"
        if tool_format.bare:
            raise ValueError("in Llama 3's format a call cannot be told from structured output; set tool_choice")
        return f"{called} | {self._add_subgrammar(_of_outputs(answer_format.outputs))}"
