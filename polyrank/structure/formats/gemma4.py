"""Gemma 4's calls: `<|tool_call>call:name{key:<|"|>text<|"|>,other:[1,true]}<tool_call|>`.

Keys are bare and sorted. A string has no escapes, so it cannot hold its own quote.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from polyrank.structure.formats.base import REASONING_KEYS, Call, Message, ToolFormat, joined, plain_text
from polyrank.structure.formats.value_grammar import MemberSyntax, ValueGrammar
from polyrank.structure.formats.value_reader import ValueReader
from polyrank.structure.lark import GrammarBuilder, literal, regex
from polyrank.structure.options import Function, ToolUse
from polyrank.structure.reader import Parser, json_characters
from polyrank.structure.schema import Alternative

_QUOTE = '<|"|>'
_CLOSER = "<tool_call|>"
_HEAD = re.compile(r"call:([^{]+)\{")
_BARE_KEY = r"[^\s{}()\[\],:<][^\n{}\[\],:<]*"


class Gemma4Calls(ToolFormat):
    opener = "<|tool_call>"
    ends = ("<|tool_response>", "<turn|>")

    @property
    def markers(self) -> list[str]:
        return [self.opener, _QUOTE]

    def grammar(self, builder: GrammarBuilder, use: ToolUse) -> str:
        calls = [
            f'{literal(f"call:{function.name}{{")} {_Grammar(builder, function, use.forced).arguments()} "}}"'
            for function in use.callable
        ]
        call = builder.rule(f"({' | '.join(calls)}) {builder.marker(_CLOSER)}")
        return f"{call} ({builder.marker(self.opener)} {call})*" if use.several else call

    def readers(self, functions: Sequence[Function]) -> Callable[[], Parser]:
        return partial(_Reader, _HEAD, (_QUOTE,), ":")

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"{self.opener}call:{name}{_written(arguments)}{_CLOSER}" for name, arguments in calls)


class Gemma4CallsWithThoughts(Gemma4Calls):
    """The same format, for the templates that show the thought before each of the current turn's calls."""

    def history(self, messages: Sequence[Message]) -> list[Message]:
        """Moves the text that came with the current turn's calls into their thought.

        These templates would put it after the calls' results and end the turn there, so that no turn is open for the
        answer.
        """
        history = list(messages)
        for index in reversed(range(len(history))):
            message = history[index]
            if message.get("role") == "user":
                break
            if message.get("tool_calls") and (text := plain_text(message["content"])):
                thought = joined(message.get("reasoning"), "\n\n", text)
                history[index] = {**message, **dict.fromkeys(REASONING_KEYS, thought), "content": ""}
        return history


def _written(value: Any) -> str:
    if isinstance(value, str):
        return f"{_QUOTE}{value}{_QUOTE}"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return json.dumps(value)


class _Grammar(ValueGrammar):
    def _string(self, schema: Alternative) -> str:
        quote = literal(_QUOTE)
        characters = self._builder.terminal(f"{self._characters(schema)} & ~(TEXT {quote} BYTES)")
        token = self._builder.special(_QUOTE)
        if token is None:
            return self._builder.terminal(f"{quote} {characters} {quote}")
        return f"<[{token}]> {characters} <[{token}]>"

    def _member_syntax(self) -> MemberSyntax:
        return MemberSyntax(key=self._key, other_key=self._other_key, value=self._value, sort=True)

    def _key(self, name: str) -> str:
        if re.fullmatch(_BARE_KEY, name):
            return f'{literal(f"{name}:")} " "?'
        return f'{self._string({"enum": [name]})} ":" " "?'

    def _other_key(self, names: Sequence[str]) -> str:
        bare = self._except(regex(f"{_BARE_KEY}:"), [f"{name}:" for name in names])
        return f'{bare} " "?' if names else f'({bare} | {self._string({})} ":") " "?'


class _Reader(ValueReader):
    def _take_string(self, quote: str) -> tuple[str, bool]:
        text, marker = self._take_until([quote])
        return json_characters(text), bool(marker)


GEMMA4 = Gemma4CallsWithThoughts()
GEMMA4_WITHOUT_THOUGHTS = Gemma4Calls()
