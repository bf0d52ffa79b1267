"""Calls that are JSON objects with a name and arguments: those of Hermes, Llama 3, Phi-4 and Granite 3."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from polyrank.structure.formats.base import Call, ToolFormat
from polyrank.structure.lark import UNSPACED, GrammarBuilder, literal, one_of
from polyrank.structure.options import Function, ToolUse
from polyrank.structure.reader import Parser

_HEAD = re.compile(r'"name": "([^"]+)", "\w+": ')


@dataclass(frozen=True)
class JsonCalls(ToolFormat):
    """Calls that are written as `opener`, `before`, the JSON objects separated by `between`, `after` and `closer`.

    If `between` is None, each call is wrapped in all of those by itself, on lines of its own.
    """

    opener: str
    before: str = ""
    between: str | None = None
    after: str = ""
    closer: str = ""
    arguments: str = "arguments"  # the JSON key of a call's arguments
    other_openers: Sequence[str] = ()
    bare: bool = False

    def _heads(self, name: str) -> list[str]:
        """Returns the ways in which a call's JSON can start, up to the space before its arguments."""
        rest = f'"name": "{name}", "{self.arguments}":'
        return ["{" + rest, *(['{"type": "function", ' + rest] if self.bare else [])]

    def openers(self, functions: Sequence[Function]) -> list[str]:
        heads = [head for function in functions for head in self._heads(function.name)] if self.bare else []
        return super().openers(functions) + heads

    def _tail(self) -> str:
        """Returns the expression for what follows a call's arguments."""
        return '"}"'

    def grammar(self, builder: GrammarBuilder, use: ToolUse) -> str:
        calls = []
        for function in use.callable:
            arguments = builder.json_arguments(function, use.forced, UNSPACED)
            calls.append(f'{one_of(*self._heads(function.name))} " " {arguments} {self._tail()}')
        call = builder.rule(" | ".join(calls))
        several = use.several and not self.bare
        more = f"({literal(self.between)} {call})*" if several and self.between else ""
        closer = builder.marker(self.closer) if self.closer else ""
        group = builder.rule(f"{literal(self.before)} {call} {more} {literal(self.after)} {closer}")
        return f'{group} ("\\n" {builder.marker(self.opener)} {group})*' if several and not self.between else group

    def readers(self, functions: Sequence[Function]) -> Callable[[], Parser]:
        return partial(JsonReader, _HEAD)

    def write(self, calls: Sequence[Call]) -> str:
        objects = [f"{self._heads(name)[0]} {json.dumps(values, ensure_ascii=False)}}}" for name, values in calls]
        groups = objects if self.between is None else [self.between.join(objects)]
        return "\n".join(f"{self.opener}{self.before}{group}{self.after}{self.closer}" for group in groups)


class JsonReader(Parser):
    """Reads calls, each of which is a match of `head`, which captures the name, and then a JSON object."""

    def __init__(self, head: re.Pattern[str]) -> None:
        super().__init__(self._before_call)
        self._head = head
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def _before_call(self) -> bool:
        found = self._head.search(self._buffer)
        if not found:
            return False
        self._begin_call(found[1])
        return self._enter(self._arguments, found.end())

    def _arguments(self) -> bool:
        count = 0
        for character in self._buffer:
            count += 1
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            else:
                self._in_string = character == '"'
                if character == "{":
                    self._depth += 1
                elif character == "}":
                    self._depth -= 1
                    if not self._depth:
                        self._enter(self._before_call)
                        break
        self._add_arguments(self._take(count))
        return True


HERMES = JsonCalls(opener="<tool_call>", before="\n", between=None, after="\n", closer="</tool_call>")
LLAMA = JsonCalls(opener="<|python_tag|>", arguments="parameters", bare=True)
PHI = JsonCalls(opener="<|tool_call|>", before="[", between=", ", after="]", closer="<|/tool_call|>")
FUNCTOOLS = replace(PHI, opener="functools", closer="")  # what vLLM's template for Phi-4 asks for
GRANITE = replace(PHI, other_openers=("<tool_call>",), closer="")  # Granite 3.1 writes the other
