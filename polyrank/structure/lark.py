"""Builds grammars in llguidance's dialect of Lark.

llguidance's lexer is greedy and looks one byte ahead. So free text and the plain text that ends it must be one
terminal, or the first would swallow the start of the second.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from polyrank.structure.options import MOST_GRAMMAR_CHARACTERS, Function, StructuredOutputs
from polyrank.structure.rewriting import rewritten
from polyrank.structure.schema import Budget
from polyrank.structure.trial import SMALL_GRAMMAR

SpecialToken = Callable[[str], int | None]  # the token that spells this text, if a grammar can only name it by its id

# Unbounded whitespace lets a model that has lost its way write nothing else.
SPACED: Any = {"whitespace_pattern": r"[ \t]|\r?\n[ \t]{0,32}"}
UNSPACED: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_MOST_TRIED_CHARACTERS = 4 * SMALL_GRAMMAR  # of a request's patterns; trying them happens outside the sandbox


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def one_of(*options: str) -> str:
    """Returns the expression for any one of these texts."""
    return f"({' | '.join(map(literal, options))})"


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, use_ascii='dw')}/"


def of_schema(schema: dict[str, Any], options: Any) -> dict[str, Any]:
    """Returns the grammar for a JSON schema.

    The schema's own `x-guidance` is overridden, as it could switch the checks off.
    """
    from llguidance import LLMatcher

    settings: Any = {"lenient": False, "coerce_one_of": False, **options}
    (grammar,) = json.loads(LLMatcher.grammar_from_json_schema(schema, overrides=settings))["grammars"]
    return dict(grammar)


class _Trials:
    """Tells which schemas of strings and numbers llguidance can compile. Past an allowance, it trusts them."""

    def __init__(self) -> None:
        self._known: dict[str, bool] = {}
        self._characters = 0

    def compiles(self, schema: dict[str, Any]) -> bool:
        from llguidance import LLMatcher

        grammar = json.dumps({"grammars": [of_schema(schema, UNSPACED | {"lenient": True})]})
        if grammar not in self._known:
            self._characters += len(grammar)
            if len(grammar) > SMALL_GRAMMAR or self._characters > _MOST_TRIED_CHARACTERS:
                return True
            is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar)
            self._known[grammar] = not is_error
        return self._known[grammar]


def of_outputs(outputs: StructuredOutputs) -> dict[str, Any]:
    from llguidance import grammar_from

    if outputs.regex is not None:
        return {"lark_grammar": f"start: {regex(outputs.regex)}"}
    if outputs.choice:
        return {"lark_grammar": _choice(outputs.choice)}
    if outputs.grammar is not None:
        return {"lark_grammar": grammar_from("grammar", outputs.grammar)}
    schema = {"type": "object"} if outputs.json_schema is None else outputs.json_schema
    loaded = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(loaded, dict):
        raise ValueError("the schema is not an object")
    enforceable = rewritten(loaded, outputs.strict, Budget("structured_outputs"), _Trials().compiles)
    spacing = UNSPACED if outputs.disable_any_whitespace else SPACED
    return of_schema(enforceable, spacing | {"lenient": not outputs.strict})


def _choice(texts: Sequence[str]) -> str:
    """The texts are one terminal. As alternatives of a rule, each would cost the parser an item."""
    written = [text for text in texts if text]
    if not written:
        return "start: "
    return f"start: CHOICE{'?' if len(written) < len(texts) else ''}\nCHOICE: {one_of(*written)}"


class GrammarBuilder:
    """Collects one grammar's rules. Its methods return expressions for use in other rules.

    Those may use TEXT, which is any text, and BYTES, which need not be UTF-8. End a negation with BYTES:
    llguidance then sees at once when it has failed. With TEXT, it searches until its budget is spent.
    """

    def __init__(self, special: SpecialToken) -> None:
        self.special = special
        self.budget = Budget()
        self._trials = _Trials()
        self._lines = ["TEXT: /(?s:.*)/", r"BYTES: ~/[^\s\S]/"]
        self._names: dict[tuple[str, str], str] = {}
        self._subgrammars: list[dict[str, Any]] = []
        self._count = 0
        self._characters = 0

    def grammars(self, start: str) -> list[dict[str, Any]]:
        return [{"name": "whole", "lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._subgrammars]

    def new_name(self, stem: str = "rule") -> str:
        """Returns a name to `define` later, which lets a rule refer to itself."""
        self._count += 1
        return f"{stem}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._characters += len(name) + len(body)
        if self._characters > MOST_GRAMMAR_CHARACTERS:
            raise ValueError(f"it has more than {MOST_GRAMMAR_CHARACTERS:,} characters")
        self._lines.append(f"{name}: {body}")

    def _named(self, stem: str, body: str, attributes: str = "") -> str:
        if (stem, body) not in self._names:
            name = self._names[stem, body] = self.new_name(stem)
            self.define(name + attributes, body)
        return self._names[stem, body]

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        """Names a regular expression. Only terminals may use `&` and `~`, and they may not hold special tokens."""
        return self._named("TERMINAL", body)

    def subgrammar(self, grammar: dict[str, Any]) -> str:
        key = "part", json.dumps(grammar)
        if key not in self._names:
            self._names[key] = self.new_name("part")
            self._subgrammars.append(grammar | {"name": self._names[key]})
        return f"@{self._names[key]}"

    def arguments_schema(self, function: Function, forced: bool) -> dict[str, Any]:
        """Returns the schema to which a grammar holds a function's arguments.

        The function's own applies only if it is strict or the call is forced. A schema fixes the order of the keys,
        which a model that chose to call by itself may not expect.
        """
        schema = (function.parameters or _NO_ARGUMENTS) if function.strict or forced else {}
        if schema.get("type", "object") != "object":
            raise ValueError(f"the parameters of {function.name} are not an object")
        return rewritten(schema, bool(function.strict), self.budget, self._trials.compiles) | {"type": "object"}

    def json_arguments(self, function: Function, forced: bool, spacing: Any) -> str:
        """Returns the expression for a function's arguments as a JSON object."""
        options = spacing | {"lenient": not function.strict}
        return self.subgrammar(of_schema(self.arguments_schema(function, forced), options))

    def tokens(self, markers: Sequence[str]) -> list[str]:
        """Returns the expressions for those of these markers that are special tokens."""
        return [f"<[{token}]>" for token in map(self.special, markers) if token is not None]

    def marker(self, *markers: str) -> str:
        """Returns the expression for any of these markers, as its token or spelt out."""
        return f"({' | '.join([*self.tokens(markers), *map(literal, markers)])})"

    def until(self, *markers: str) -> str:
        """Returns the expression for any text up to and including the first of these markers to appear."""
        spelt = self._named("until", f"TEXT {one_of(*markers)}", "[lazy]")
        return f"({' | '.join([spelt, *(f'TEXT {token}' for token in self.tokens(markers))])})"
