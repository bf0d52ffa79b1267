"""The XML calls of GLM-4.5 and later, which Laguna, Ling and Spark write too.

A call is `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`. Templates differ on the line
breaks between the tags, so those are optional. A line break within a value's tags is part of the value.
"""

import re
from collections.abc import Sequence

from polyrank.structure.formats.base import Call
from polyrank.structure.formats.xml_calls import NAME, XmlCalls, XmlGrammar, value_text
from polyrank.structure.lark import GrammarBuilder, literal, regex
from polyrank.structure.options import ToolUse
from polyrank.structure.schema import Alternative

KEY = "<arg_key>"
_KEY_END = "</arg_key>"
_VALUE = "<arg_value>"
_VALUE_END = "</arg_value>"
_BREAKS = r"/\n{1,2}/?"  # Ling's call without arguments has two


class GlmCalls(XmlCalls):
    lead = "\n"
    ends = ("<|observation|>",)
    head = re.compile(rf"\A\n*(?:{XmlCalls.opener})?({NAME})(?=[\n<])")
    tag = re.compile(rf"\n*(?:{KEY}({NAME}){_KEY_END}\n*{_VALUE}|{XmlCalls.closer})")
    value_ends = (_VALUE_END,)

    @property
    def markers(self) -> list[str]:
        return [self.opener, KEY, _KEY_END, _VALUE, _VALUE_END, self.closer]

    def grammar(self, builder: GrammarBuilder, use: ToolUse) -> str:
        calls = []
        for function in use.callable:
            calls.append(f"{literal(function.name)} {_Grammar(builder, function, use.forced).arguments()}")
        call = builder.rule(f"({' | '.join(calls)}) {_BREAKS} {builder.marker(self.closer)} {_BREAKS}")
        return f"{call} ({builder.marker(self.opener)} {call})*" if use.several else call

    def write(self, calls: Sequence[Call]) -> str:
        pieces = []
        for name, arguments in calls:
            pieces += [self.opener, name]
            for key, value in arguments.items():
                pieces += [KEY, key, _KEY_END, _VALUE, value_text(value), _VALUE_END]
            pieces.append(self.closer)
        return "".join(pieces)


def _without(tag: str) -> str:
    """Returns a schema's `pattern` for the texts that do not hold a tag. A grammar cannot enforce a look-ahead."""
    *letters, last = list(tag.removeprefix("<"))
    rest = f"([^<{last}][^<]*)?"  # what may follow a "<": it stops short of the tag, or departs from it
    for letter in reversed(letters):
        rest = f"([^<{letter}][^<]*|{letter}{rest})?"
    return f"^[^<]*(<{rest})*$"


class _Grammar(XmlGrammar):
    """The first `</arg_value>` ends a value, so the strings and keys within an object or array may not hold one."""

    value_end = _VALUE_END

    def _tag(self, name: str) -> str:
        return self._between_tags(literal(name))

    def _other_tag(self, names: Sequence[str]) -> str:
        return self._between_tags(super()._except(regex(NAME), names))

    def _between_tags(self, key: str) -> str:
        """All keys share the rules around them. With their own, many optional ones would exceed the parser's limits."""
        marker = self._builder.marker
        before = self._builder.rule(f"{_BREAKS} {marker(KEY)}")
        after = self._builder.rule(f"{marker(_KEY_END)} {_BREAKS} {marker(_VALUE)}")
        return f"{before} {key} {after}"

    def _string(self, schema: Alternative) -> str:
        if "enum" in schema or self._characters(schema) == "TEXT":
            return self._without_end(super()._string(schema))
        return super()._string(schema | {"patterns": [*schema.get("patterns", ()), _without(_VALUE_END)]})

    def _key(self, name: str) -> str:
        if _VALUE_END in name:
            raise ValueError(f"this model's XML cannot write a key named {name!r}")
        return super()._key(name)

    def _except(self, expression: str, excluded: Sequence[str]) -> str:
        return self._without_end(super()._except(expression, excluded))

    def _without_end(self, terminal: str) -> str:
        return self._builder.terminal(f"{terminal} & ~(TEXT {literal(_VALUE_END)} BYTES)")


GLM = GlmCalls()
