"""LFM2's calls, a Python list: `<|tool_call_start|>[name(key='text', other=[1, True])]<|tool_call_end|>`."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from polyrank.structure.formats.base import Call, ToolFormat
from polyrank.structure.formats.python_values import ESCAPE, QUOTES, PythonGrammar, string_as_json
from polyrank.structure.formats.value_grammar import COMMA, MemberSyntax
from polyrank.structure.formats.value_reader import ValueReader
from polyrank.structure.lark import GrammarBuilder, literal, regex
from polyrank.structure.options import Function, ToolUse
from polyrank.structure.reader import Parser

_CLOSER = "<|tool_call_end|>"
_HEAD = re.compile(r"([\w.:-]+)\(")
_KEYWORD = r"""[^\s'"(){}\[\],=]+"""


class Lfm2Calls(ToolFormat):
    opener = "<|tool_call_start|>"

    def grammar(self, builder: GrammarBuilder, use: ToolUse) -> str:
        calls = [
            f'{literal(f"{function.name}(")} {_Grammar(builder, function, use.forced).arguments()} ")"'
            for function in use.callable
        ]
        call = builder.rule(" | ".join(calls))
        more = f"({COMMA} {call})*" if use.several else ""
        return f'"[" {call} {more} "]" {builder.marker(_CLOSER)}'

    def readers(self, functions: Sequence[Function]) -> Callable[[], Parser]:
        return partial(_Reader, _HEAD, QUOTES, "=")

    def write(self, calls: Sequence[Call]) -> str:
        written = [
            f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})" for name, arguments in calls
        ]
        return f"{self.opener}[{', '.join(written)}]{_CLOSER}"


class _Grammar(PythonGrammar):
    def _argument_syntax(self) -> MemberSyntax:
        return MemberSyntax(key=self._keyword, other_key=self._other_keyword, value=self._value)

    def _keyword(self, name: str) -> str:
        if not re.fullmatch(_KEYWORD, name):
            raise ValueError(f"LFM2's format cannot write a parameter named {name!r}")
        return literal(f"{name}=")

    def _other_keyword(self, names: Sequence[str]) -> str:
        return self._except(regex(f"{_KEYWORD}="), [f"{name}=" for name in names])


class _Reader(ValueReader):
    def _take_string(self, quote: str) -> tuple[str, bool]:
        found = re.match(rf"((?:[^{quote}\\]|{ESCAPE})*)({quote}?)", self._buffer)
        assert found
        self._take(found.end())
        return string_as_json(found[1]), bool(found[2])


LFM2 = Lfm2Calls()
