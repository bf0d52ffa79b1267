"""All that shapes one request's answer, and the grammar that holds the model to it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from polyrank.errors import RequestError
from polyrank.structure.options import Function, StructuredOutputs, ToolUse
from polyrank.structure.tools import HERMES, ToolFormat

THINK, THOUGHT = "<think>", "</think>"

Thinking = Literal["no", "may", "has begun"]
SpecialToken = Callable[[str], int | None]  # the token that spells this text, if a grammar can only name it by its id

# Unbounded whitespace lets a model that has lost its way write nothing else.
_SPACED: Any = {"whitespace_pattern": r"[ \t]|\r?\n[ \t]{0,32}"}
_UNSPACED: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def thinking_after(prompt: str) -> Thinking:
    """For a model that thinks. Its template may have opened the thought, or closed it."""
    end = prompt[-64:].rstrip()
    return "has begun" if end.endswith(THINK) else "no" if end.endswith(THOUGHT) else "may"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _of_schema(schema: dict[str, Any] | str, options: Any) -> dict[str, Any]:
    """A schema's own `x-guidance` could switch its checks off, so it is overridden."""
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
    outputs: StructuredOutputs | None = None
    use: ToolUse = field(default_factory=ToolUse)
    format: ToolFormat = HERMES
    thinking: Thinking = "no"

    @property
    def markers(self) -> list[str]:
        """Those that a reader must see, even where they are special tokens."""
        return [THINK, THOUGHT] * (self.thinking != "no") + [self.format.opener] * bool(self.use.callable)

    @property
    def calls_come_first(self) -> bool:
        """Or else they may follow some text."""
        return self.format.bare or self.use.forced or self.outputs is not None

    @property
    def openers(self) -> list[str]:
        """Texts that start the calls."""
        bare = [head for each in self.use.callable for head in self.format.heads(each.name) if self.format.bare]
        return [self.format.opener, *bare] if self.use.callable else []

    @property
    def constrains(self) -> bool:
        return bool(self.outputs or self.use.callable)

    def grammar(self, special: SpecialToken) -> str:
        """In llguidance's JSON."""
        try:
            return json.dumps({"grammars": _Writer(self, special).grammars()})
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The grammar cannot be read: {str(error)[:500]}", self.field) from error

    @property
    def field(self) -> str:
        return "structured_outputs" if self.outputs else "tools"


class _Writer:
    def __init__(self, form: AnswerFormat, special: SpecialToken) -> None:
        self._form, self._special = form, special
        self._rules = ["TEXT: /(?s:.*)/"]
        self._parts: list[dict[str, Any]] = []

    def grammars(self) -> list[dict[str, Any]]:
        form = self._form
        if form.outputs and form.thinking == "no" and not form.use.callable:
            return [_of_outputs(form.outputs)]
        thought = f"{self._until(THOUGHT, 'thought')} /\\n{{1,2}}/?"
        start = {"no": "", "may": f"({self._marker(THINK)} {thought})?", "has begun": thought}[form.thinking]
        answer = self._answer()
        return [
            {"name": "whole", "lark_grammar": "\n".join([f"start: {start} ({answer})", *self._rules])},
            *self._parts,
        ]

    def _part(self, grammar: dict[str, Any]) -> str:
        self._parts.append(grammar | {"name": (name := f"part{len(self._parts)}")})
        return f"@{name}"

    def _marker(self, text: str) -> str:
        token = self._special(text)
        return _literal(text) if token is None else f"(<[{token}]> | {_literal(text)})"

    def _until(self, marker: str, name: str) -> str:
        """Any text, up to and including the marker's first appearance: as its token, or spelt out."""
        self._rules.append(f"{name}[lazy]: TEXT {_literal(marker)}")
        token = self._special(marker)
        return name if token is None else f"({name} | TEXT <[{token}]>)"

    def _arguments(self, function: Function) -> str:
        """A schema fixes the order of the keys, which a model that was free to call may not expect."""
        schema = function.parameters or _NO_ARGUMENTS
        if not (function.strict or self._form.use.forced):
            schema = {}
        if schema.get("type", "object") != "object":
            raise ValueError(f"the parameters of {function.name} are not an object")
        return self._part(_of_schema({**schema, "type": "object"}, _UNSPACED | {"lenient": not function.strict}))

    def _answer(self) -> str:
        form, style = self._form, self._form.format
        if not form.use.callable:
            assert form.outputs
            return self._part(_of_outputs(form.outputs))
        calls = [
            f'({" | ".join(map(_literal, style.heads(each.name)))}) " " {self._arguments(each)} "}}"'
            for each in form.use.callable
        ]
        self._rules.append("call: " + " | ".join(calls))
        opener, several = self._marker(style.opener), form.use.several and not style.bare
        more = f"({_literal(style.between)} call)*" if several and style.between else ""
        closer = self._marker(style.closer) if style.closer else ""
        self._rules.append(f"group: {_literal(style.before)} call {more} {_literal(style.after)} {closer}")
        rest = f'group ("\\n" {opener} group)*' if several and not style.between else "group"
        if not form.calls_come_first:
            return f"TEXT | {self._until(style.opener, 'lead')} {rest}"
        called = f"{opener}{'?' * style.bare} {rest}"
        if form.use.forced:
            return called
        if not form.outputs:
            self._rules.append(f"PROSE: TEXT & ~(({' | '.join(map(_literal, form.openers))}) TEXT)")
            return f"{called} | PROSE"
        if style.bare:
            raise ValueError("in Llama 3's format a call cannot be told from structured output; set tool_choice")
        return f"{called} | {self._part(_of_outputs(form.outputs))}"
