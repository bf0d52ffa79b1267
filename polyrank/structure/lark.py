"""Builds grammars in llguidance's dialect of Lark.

llguidance's lexer is greedy and looks one byte ahead. So free text and the plain text that ends it must be one
terminal, or the first would swallow the start of the second.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from polyrank.structure.options import MOST_GRAMMAR_CHARACTERS, Function, StructuredOutputs
from polyrank.structure.schema import Budget

SpecialToken = Callable[[str], int | None]  # the token that spells this text, if a grammar can only name it by its id

# Unbounded whitespace lets a model that has lost its way write nothing else.
SPACED: Any = {"whitespace_pattern": r"[ \t]|\r?\n[ \t]{0,32}"}
UNSPACED: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_IRREGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # look-around, a back-reference or a word boundary


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def one_of(*options: str) -> str:
    """Returns the expression for any one of these texts."""
    return f"({' | '.join(map(literal, options))})"


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, use_ascii='dw')}/"


def of_schema(schema: dict[str, Any] | str, options: Any) -> dict[str, Any]:
    """Returns the grammar for a JSON schema.

    The schema's own `x-guidance` is overridden, as it could switch the checks off.
    """
    from llguidance import LLMatcher

    settings: Any = {"lenient": False, "coerce_one_of": False, **options}
    (grammar,) = json.loads(LLMatcher.grammar_from_json_schema(schema, overrides=settings))["grammars"]
    return dict(grammar)


def of_outputs(outputs: StructuredOutputs) -> dict[str, Any]:
    from llguidance import grammar_from

    if outputs.regex is not None:
        return {"lark_grammar": f"start: {regex(outputs.regex)}"}
    if outputs.choice:
        return {"lark_grammar": "start: " + " | ".join(map(literal, outputs.choice))}
    if outputs.grammar is not None:
        return {"lark_grammar": grammar_from("grammar", outputs.grammar)}
    schema = {"type": "object"} if outputs.json_schema is None else outputs.json_schema
    return of_schema(schema, UNSPACED if outputs.disable_any_whitespace else SPACED)


def arguments_schema(function: Function, forced: bool) -> dict[str, Any]:
    """Returns the schema to which a grammar holds a function's arguments.

    The function's own applies only if it is strict or the call is forced. A schema fixes the order of the keys, which a
    model that chose to call by itself may not expect.
    """
    schema = (function.parameters or _NO_ARGUMENTS) if function.strict or forced else {}
    if schema.get("type", "object") != "object":
        raise ValueError(f"the parameters of {function.name} are not an object")
    return {**(schema if function.strict else _without_irregular_patterns(schema)), "type": "object"}


def _without_irregular_patterns(schema: Any) -> Any:
    """Returns a schema without the patterns that llguidance refuses even when it is lenient."""
    if isinstance(schema, list):
        return list(map(_without_irregular_patterns, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in ("const", "enum"):
            kept[key] = value
        elif key == "properties" and isinstance(value, dict):
            kept[key] = {name: _without_irregular_patterns(declared) for name, declared in value.items()}
        elif key != "pattern" or not isinstance(value, str) or not _IRREGULAR.search(value.replace("\\\\", "")):
            kept[key] = _without_irregular_patterns(value)
    return kept


class GrammarBuilder:
    """Collects one grammar's rules. Its methods return expressions for use in other rules.

    Those may use TEXT, which is any text, and BYTES, which need not be UTF-8. End a negation with BYTES:
    llguidance then sees at once when it has failed. With TEXT, it searches until its budget is spent.
    """

    def __init__(self, special: SpecialToken) -> None:
        self.special = special
        self.budget = Budget()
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

    def json_arguments(self, function: Function, forced: bool, spacing: Any) -> str:
        """Returns the expression for a function's arguments as a JSON object."""
        options = spacing | {"lenient": not function.strict}
        return self.subgrammar(of_schema(arguments_schema(function, forced), options))

    def _tokens(self, markers: Sequence[str]) -> list[str]:
        return [f"<[{token}]>" for token in map(self.special, markers) if token is not None]

    def marker(self, *markers: str) -> str:
        """Returns the expression for any of these markers, as its token or spelt out."""
        return f"({' | '.join([*self._tokens(markers), *map(literal, markers)])})"

    def until(self, *markers: str) -> str:
        """Returns the expression for any text up to and including the first of these markers to appear."""
        spelt = self._named("until", f"TEXT {one_of(*markers)}", "[lazy]")
        return f"({' | '.join([spelt, *(f'TEXT {token}' for token in self._tokens(markers))])})"
