"""Turns a JSON schema into a grammar for values in a notation other than JSON."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from polyrank.structure.lark import UNSPACED, GrammarBuilder, literal, of_schema, regex
from polyrank.structure.options import Function
from polyrank.structure.patterns import STANDARD_FORMATS, branches
from polyrank.structure.schema import Alternative, Schema

# Templates write these as JSON or as Python does, and models follow them.
WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
COMMA = '"," " "?'

_BOUNDS = ("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def _containing(pattern: str) -> str:
    """Returns the expression for the texts in which a schema's `pattern` finds a match.

    An anchor within a group is taken for the whole alternative, which can only leave texts out.
    """
    options = []
    for pieces in branches(pattern):
        before = "" if {"^", r"\A"} & set(pieces) else "TEXT"
        after = "" if {"$", r"\z"} & set(pieces) else "TEXT"
        branch = regex(f"(?:{''.join(pieces)})")
        options.append(f"{before} {branch} {after}")
    return f"({' | '.join(options)})"


@dataclass(frozen=True)
class MemberSyntax:
    """How the members of an object are written."""

    key: Callable[[str], str]  # from a name, to the expression for all that comes before its value
    other_key: Callable[[Sequence[str]], str]  # the same, for any name but these
    value: Callable[[Any], str]  # from a schema
    separator: str = COMMA
    sort: bool = False  # by name, where otherwise they come in the schema's order


class ValueGrammar(ABC):
    """Writes the rules for one function's arguments. A subclass says how strings and members are written."""

    def __init__(self, builder: GrammarBuilder, function: Function, forced: bool) -> None:
        self._builder = builder
        self._schema = Schema(builder.arguments_schema(function, forced), bool(function.strict), builder.budget)
        self._rules: dict[int, tuple[Any, str]] = {}  # by a schema's id; the schema is kept so that none reuses it

    @abstractmethod
    def _string(self, schema: Alternative) -> str: ...

    @abstractmethod
    def _member_syntax(self) -> MemberSyntax: ...

    def _argument_syntax(self) -> MemberSyntax:
        return self._member_syntax()

    def arguments(self) -> str:
        """Returns the expression for the arguments, without the brackets around them."""
        syntax = self._argument_syntax()
        return f"({' | '.join(self._members(schema, syntax) for schema in self._alternatives(self._schema.root))})"

    def _alternatives(self, schema: Any) -> list[Alternative]:
        alternatives = self._schema.alternatives(schema)
        if not alternatives:
            raise ValueError(f"no value satisfies {json.dumps(schema)}")
        return alternatives

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._rules:
            name = self._builder.new_name()
            self._rules[id(schema)] = schema, name
            self._builder.define(name, " | ".join(map(self._of_one_type, self._alternatives(schema))))
        return self._rules[id(schema)][1]

    def _of_one_type(self, schema: Alternative) -> str:
        kind = schema["type"]
        if kind == "string":
            return self._string(schema)
        if kind == "object":
            return f'"{{" {self._members(schema, self._member_syntax())} "}}"'
        if kind == "array":
            return f'"[" {self._items(schema)} "]"'
        if kind in ("boolean", "null"):
            allowed = list(map(json.dumps, schema.get("enum", [None] if kind == "null" else [True, False])))
            return " | ".join(literal(word) for word, meaning in WORDS.items() if meaning in allowed)
        if "enum" in schema:
            return literal(json.dumps(schema["enum"][0], allow_nan=False))
        return self._json({name: schema[name] for name in _BOUNDS if name in schema})

    def _json(self, schema: Alternative) -> str:
        return self._builder.subgrammar(of_schema(schema, UNSPACED | {"lenient": not self._schema.strict}))

    def _characters(self, schema: Alternative) -> str:
        """Returns a terminal for the characters of a string, as they are without quotes and escapes."""
        if "enum" in schema:
            return self._builder.terminal(" | ".join(literal(text) or '""' for text in schema["enum"]))
        conditions = []
        if "minLength" in schema or "maxLength" in schema:
            conditions.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
        conditions += map(_containing, schema.get("patterns", ()))
        if schema.get("format") in STANDARD_FORMATS:
            conditions.append(regex(STANDARD_FORMATS[schema["format"]]))
        elif "format" in schema:
            self._schema.cannot_enforce(f"the format {schema['format']}")
        return self._builder.terminal(" & ".join(conditions)) if conditions else "TEXT"

    def _members(self, schema: Alternative, syntax: MemberSyntax) -> str:
        """Returns the expression for an object's members: those that it names, in order, and then any others."""
        other = schema.get("additionalProperties", True)
        required = dict.fromkeys(map(str, schema.get("required", ())), other)
        properties = schema.get("properties", {})
        properties = properties | {name: other for name in required if name not in properties}
        # These two match the members from some point on: with none before them, and with at least one.
        first = later = ""
        if other is not False:
            member = self._builder.rule(f"{syntax.other_key(list(properties))} {syntax.value(other)}")
            later = self._builder.rule(f"({syntax.separator} {member})*")
            first = f"({member} {later})?"
        for name in reversed(sorted(properties, key=str.lower) if syntax.sort else properties):
            if properties[name] is False and name not in required:
                continue
            member = self._builder.rule(f"{syntax.key(name)} {syntax.value(properties[name])}")
            first = self._builder.rule(f"{member} {later}" + ("" if name in required else f" | {first}"))
            later = self._builder.rule(f"({syntax.separator} {member}){'' if name in required else '?'} {later}")
        return first or '""'

    def _items(self, schema: Alternative) -> str:
        fewest = schema.get("minItems", 0)
        most = schema.get("maxItems")
        leading = schema.get("prefixItems", [])[:most]
        other = schema.get("items", True)
        if other is False:
            most = len(leading)
        if most is not None and most < fewest:
            raise ValueError(f"no value satisfies {json.dumps(schema)}")
        if most == 0:
            return ""
        leading = leading or [other]
        rest = ""
        if most is None or most > len(leading):
            counts = f"{max(0, fewest - len(leading))},{'' if most is None else most - len(leading)}"
            rest = f"({COMMA} {self._value(other)}){{{counts}}}"
        for index, item in reversed(list(enumerate(leading))):
            optional = "?" if index >= fewest else ""
            rest = self._builder.rule(f"({COMMA if index else ''} {self._value(item)} {rest}){optional}")
        return rest

    def _except(self, expression: str, excluded: Sequence[str]) -> str:
        """Returns a terminal for what the expression matches, other than these texts."""
        unless = f" & ~({' | '.join(map(literal, excluded))})" if excluded else ""
        return self._builder.terminal(f"({expression}){unless}")
