"""The XML calls of Qwen3.5 and Qwen3-Coder, in which every tag and value is on a line of its own.

A call is `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`. A string has no quotes,
so only the function's schema tells the string 12 from the number.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from polyrank.structure.formats.base import Call, ToolFormat
from polyrank.structure.formats.python_values import PythonGrammar, value_as_json
from polyrank.structure.formats.value_grammar import MemberSyntax
from polyrank.structure.lark import GrammarBuilder, literal, regex
from polyrank.structure.options import Function, ToolUse
from polyrank.structure.reader import Parser, json_characters
from polyrank.structure.schema import TYPES, Alternative, Budget, Schema

_CLOSER = "</tool_call>"
_VALUE_END = "</parameter>\n"  # with its line break, so that a string may mention the tag
_HEAD = re.compile(r"<function=([^>]+)>\n")
_NAME = r"[^<>\n]+"
_TAG = re.compile(rf"<parameter=({_NAME})>\n|</function>")

# Where a parameter may be a string or of one of these types, a text that starts like this is read as the latter.
_LOOKS = {
    "null": r"(null|None)\n",
    "boolean": r"(true|True|false|False)\n",
    "integer": r"-?(0|[1-9][0-9]*)\n",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\n",
    "object": r"\{",
    "array": r"\[",
}


class QwenXmlCalls(ToolFormat):
    opener = "<tool_call>"

    def grammar(self, builder: GrammarBuilder, use: ToolUse) -> str:
        calls = []
        for function in use.callable:
            head = literal(f"<function={function.name}>\n")
            calls.append(f"{head} {_Grammar(builder, function, use.forced).arguments()}")
        call = builder.rule(f'"\\n" ({" | ".join(calls)}) "</function>\\n" {builder.marker(_CLOSER)}')
        # Templates differ on the line break after a call. One that had to lead to another call would force that call.
        line = f'{call} "\\n"?'
        return f"{line} ({builder.marker(self.opener)} {line})*" if use.several else line

    def readers(self, functions: Sequence[Function]) -> Callable[[], Parser]:
        budget = Budget()
        return partial(_Reader, {function.name: _parameter_types(function, budget) for function in functions})

    def write(self, calls: Sequence[Call]) -> str:
        lines = []
        for name, arguments in calls:
            lines += [self.opener, f"<function={name}>"]
            for key, value in arguments.items():
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                lines += [f"<parameter={key}>", text, "</parameter>"]
            lines += ["</function>", _CLOSER]
        return "\n".join(lines)


class _Grammar(PythonGrammar):
    line_breaks_in_strings = False  # within an object or array, so that they cannot hold the value's end

    def _argument_syntax(self) -> MemberSyntax:
        return MemberSyntax(key=self._tag, other_key=self._other_tag, value=self._parameter, separator="")

    def _tag(self, name: str) -> str:
        if not re.fullmatch(_NAME, name):
            raise ValueError(f"Qwen's XML cannot write a parameter named {name!r}")
        return literal(f"<parameter={name}>\n")

    def _other_tag(self, names: Sequence[str]) -> str:
        return self._except(regex(rf"<parameter={_NAME}>\n"), [f"<parameter={name}>\n" for name in names])

    def _parameter(self, schema: Any) -> str:
        """Returns the expression for a parameter's value and its end."""
        if schema is True:
            return self._builder.until(_VALUE_END)
        alternatives = self._alternatives(schema)
        others = [alternative for alternative in alternatives if alternative["type"] != "string"]
        strings = [alternative for alternative in alternatives if alternative["type"] == "string"]
        end = literal(f"\n{_VALUE_END}")
        options = [f"({self._of_one_type(alternative)}) {end}" for alternative in others]
        options += [self._unquoted(alternative, others) for alternative in strings]
        return self._builder.rule(" | ".join(options))

    def _unquoted(self, schema: Alternative, others: Sequence[Alternative]) -> str:
        """Returns a terminal for a string and its end, without the texts that would be read as one of the others."""
        end = literal(_VALUE_END)
        conditions = [f'({self._characters(schema)} "\\n")', f"~(TEXT {end} BYTES)"]
        if others and "enum" not in schema:
            looks = sorted({_LOOKS[other["type"]] for other in others})
            conditions.append(f"~({regex('|'.join(looks))} BYTES)")
        return self._builder.terminal(f"({' & '.join(conditions)}) {end}")


@dataclass(frozen=True)
class _ParameterType:
    """What a parameter's schema allows, as far as that decides how its text is read."""

    types: frozenset[str] = frozenset(TYPES)
    listed: frozenset[str] = frozenset()  # the strings of its enum

    def as_json(self, text: str) -> str:
        """Returns a value as JSON. A text that is none of the parameter's other types is a string."""
        looks = (re.match(_LOOKS[kind], f"{text}\n") for kind in self.types - {"string"})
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

    def __init__(self, types: Mapping[str, _Types]) -> None:
        super().__init__(self._before_call)
        self._types = types  # by function
        self._function = ""
        self._separator = ""
        self._type = _ParameterType()
        self._held: list[str] = []

    def _before_call(self) -> bool:
        found = _HEAD.search(self._buffer)
        if not found:
            return False
        self._function = found[1]
        self._separator = ""
        self._begin_call(self._function)
        self._add_arguments("{")
        return self._enter(self._before_parameter, found.end())

    def _before_parameter(self) -> bool:
        found = _TAG.match(self._buffer)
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
        text, end = self._take_until([f"\n{_VALUE_END}", _VALUE_END])
        self._add_arguments(json_characters(text) + ('"' if end else ""))
        return bool(end) and self._enter(self._before_parameter)

    def _typed_value(self) -> bool:
        text, end = self._take_until([f"\n{_VALUE_END}", _VALUE_END])
        self._held.append(text)
        if not end:
            return False
        self._add_arguments(self._type.as_json("".join(self._held)))
        self._held = []
        return self._enter(self._before_parameter)


QWEN_XML = QwenXmlCalls()
