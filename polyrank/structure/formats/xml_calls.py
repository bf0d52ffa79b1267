"""What the XML formats of Qwen and GLM share: each argument is a key and a value between tags.

A string has no quotes, so only the function's schema tells the string 12 from the number.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from polyrank.structure.formats.base import ToolFormat
from polyrank.structure.formats.python_values import PythonGrammar, value_as_json
from polyrank.structure.formats.value_grammar import MemberSyntax
from polyrank.structure.lark import literal, regex
from polyrank.structure.options import Function
from polyrank.structure.reader import Parser, json_characters
from polyrank.structure.schema import TYPES, Alternative, Budget, Schema

NAME = r"[^<>\n]+"  # of a parameter

_SCALARS = {
    "null": r"(null|None)",
    "boolean": r"(true|True|false|False)",
    "integer": r"-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
_BRACKETS = {"object": r"\{", "array": r"\["}


def typed_start(types: Iterable[str], stop: str) -> str:
    """Returns the pattern for the start of a value of these types: an opening bracket, or a scalar and `stop`.

    Where a parameter may also be a string, a text that starts like this is read as the other type.
    """
    return "|".join(_BRACKETS.get(kind) or _SCALARS[kind] + stop for kind in sorted(set(types)))


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class XmlCalls(ToolFormat):
    """A format whose subclass gives the patterns by which its calls are read."""

    opener = "<tool_call>"
    closer = "</tool_call>"
    head: re.Pattern[str]  # finds a call's start; its group is the function's name
    tag: re.Pattern[str]  # matches all that comes before a value, with the key as its group, or else the call's end
    value_ends: Sequence[str]  # the first is the one that templates write

    def readers(self, functions: Sequence[Function]) -> Callable[[], Parser]:
        budget = Budget()
        return partial(_Reader, self, {function.name: _parameter_types(function, budget) for function in functions})


class XmlGrammar(PythonGrammar):
    """Writes the rules for one function's arguments. A subclass says how the tags around a value are written."""

    value_end: str  # which no value may hold
    before_end = ""  # what comes between a value and its end

    @abstractmethod
    def _tag(self, name: str) -> str:
        """Returns the expression for all that comes before this parameter's value."""

    @abstractmethod
    def _other_tag(self, names: Sequence[str]) -> str:
        """Returns the same for any parameter but these."""

    def _argument_syntax(self) -> MemberSyntax:
        return MemberSyntax(key=self._checked_tag, other_key=self._other_tag, value=self._parameter, separator="")

    def _checked_tag(self, name: str) -> str:
        if not re.fullmatch(NAME, name):
            raise ValueError(f"this model's XML cannot write a parameter named {name!r}")
        return self._tag(name)

    def _parameter(self, schema: Any) -> str:
        """Returns the expression for a parameter's value and its end."""
        if schema is True:
            return self._builder.until(self.value_end)
        alternatives = self._alternatives(schema)
        others = [alternative for alternative in alternatives if alternative["type"] != "string"]
        strings = [alternative for alternative in alternatives if alternative["type"] == "string"]
        end = self._builder.marker(self.before_end + self.value_end)
        options = [f"({self._of_one_type(alternative)}) {end}" for alternative in others]
        for alternative in strings:
            rivals = [] if "enum" in alternative else [other["type"] for other in others]
            options.append(self._unquoted(self._characters(alternative), rivals))
        return self._builder.rule(" | ".join(options))

    def _unquoted(self, characters: str, rivals: Sequence[str]) -> str:
        """Returns the expression for a string and its end, without the texts that would be read as a rival type.

        The lexer looks one byte ahead, so the first character after a rival's value must rule the string out.
        """
        end = self.before_end + self.value_end
        stop = end[0]
        conditions = [f"~(TEXT {literal(self.value_end)} BYTES)"]
        if rivals:
            conditions.append(f"~({regex(typed_start(rivals, stop))} BYTES)")
        spelt = " & ".join([f"({characters} {literal(stop)})", *conditions])
        options = [self._builder.terminal(f"({spelt}) {literal(end[1:])}")]
        if rivals:
            conditions.append(f"~{regex(typed_start(rivals, ''))}")
        for token in self._builder.tokens([end]):
            options.append(f"{self._builder.terminal(' & '.join([characters, *conditions]))} {token}")
        return " | ".join(options)


@dataclass(frozen=True)
class _ParameterType:
    """What a parameter's schema allows, as far as that decides how its text is read."""

    types: frozenset[str] = frozenset(TYPES)
    listed: frozenset[str] = frozenset()  # the strings of its enum

    def as_json(self, text: str, stop: str) -> str:
        """Returns a value, which `stop` followed, as JSON. A text of none of the other types is a string."""
        looks = (re.match(typed_start([kind], stop), text + stop) for kind in self.types - {"string"})
        typed = "string" not in self.types or (text not in self.listed and any(looks))
        return (value_as_json(text) if typed else None) or json.dumps(text, ensure_ascii=False)


_Types = Mapping[str | None, _ParameterType]  # by name, and under None for those that the schema does not name


def _type_of(schema: Schema, declarations: Sequence[Any]) -> _ParameterType:
    alternatives = [alternative for declared in declarations for alternative in _readable(schema, declared)]
    strings = [alternative for alternative in alternatives if alternative["type"] == "string"]
    return _ParameterType(
        types=frozenset(alternative["type"] for alternative in alternatives) or frozenset(TYPES),
        listed=frozenset(text for alternative in strings for text in alternative.get("enum", ())),
    )


def _readable(schema: Schema, part: Any) -> list[Alternative]:
    try:
        return schema.alternatives(part)
    except (ValueError, RecursionError):
        return schema.alternatives(True)  # where the schema is enforced, the grammar refuses it


def _parameter_types(function: Function, budget: Budget) -> _Types:
    schema = Schema((function.parameters or {}) | {"type": "object"}, strict=False, budget=budget)
    declarations: dict[str | None, list[Any]] = {}
    for arguments in _readable(schema, schema.root):
        for name, declared in arguments.get("properties", {}).items():
            budget.spend()
            declarations.setdefault(name, []).append(declared)
        declarations.setdefault(None, []).append(arguments.get("additionalProperties", True))
    return {name: _type_of(schema, declared) for name, declared in declarations.items()}


class _Reader(Parser):
    """Streams a parameter that can only be a string. Any other is held back until its end shows its type."""

    def __init__(self, syntax: XmlCalls, types: Mapping[str, _Types]) -> None:
        super().__init__(self._before_call)
        self._syntax = syntax
        self._types = types  # by function
        self._function = ""
        self._separator = ""
        self._type = _ParameterType()
        self._held: list[str] = []

    def _before_call(self) -> bool:
        found = self._syntax.head.search(self._buffer)
        if not found:
            return False
        self._function = found[1]
        self._separator = ""
        self._begin_call(self._function)
        self._add_arguments("{")
        return self._enter(self._before_parameter, found.end())

    def _before_parameter(self) -> bool:
        found = self._syntax.tag.match(self._buffer)
        if not found:
            return False
        if not found[1]:
            self._add_arguments("}")
            return self._enter(self._before_call, found.end())
        self._add_arguments(f'{self._separator}"{json_characters(found[1])}": ')
        self._separator = ", "
        types = self._types.get(self._function, {})
        self._type = types.get(found[1]) or types.get(None) or _ParameterType()
        if self._type.types != {"string"}:
            return self._enter(self._typed_value, found.end())
        self._add_arguments('"')
        return self._enter(self._string, found.end())

    def _string(self) -> bool:
        text, end = self._take_until(self._syntax.value_ends)
        self._add_arguments(json_characters(text) + ('"' if end else ""))
        return bool(end) and self._enter(self._before_parameter)

    def _typed_value(self) -> bool:
        text, end = self._take_until(self._syntax.value_ends)
        self._held.append(text)
        if not end:
            return False
        self._add_arguments(self._type.as_json("".join(self._held), stop=self._syntax.value_ends[0][0]))
        self._held = []
        return self._enter(self._before_parameter)
