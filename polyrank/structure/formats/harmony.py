"""Harmony, the format of gpt-oss. An answer is a series of messages, each with a header that names its channel.

`analysis` is reasoning, and `final` is content. `commentary` is content too, unless it is addressed to a function.
The token `<|call|>` ends the answer, so there is at most one call.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from polyrank.structure.formats.base import Call, Preamble, ToolFormat
from polyrank.structure.lark import SPACED, GrammarBuilder, literal
from polyrank.structure.options import Function, ToolUse
from polyrank.structure.reader import Parser, State
from polyrank.structure.reasoning import Thinking

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
EFFORTS = ("low", "medium", "high")  # the values of reasoning_effort that gpt-oss knows

_HEADER_STARTS = (START, CHANNEL, CONSTRAIN, MESSAGE)
_RECIPIENT = re.compile(r" to=functions\.([^\s<]+)")


def thinking_after(prompt: str) -> Thinking:
    """Returns whether the prompt ends within the analysis, within another message, or before a header."""
    header, opened, body = prompt.rpartition(START)[2].partition(MESSAGE)
    if not opened or body.endswith((END, *HARMONY.ends)):
        return "may"
    return "has begun" if f"{CHANNEL}analysis" in header else "no"


def header_end(builder: GrammarBuilder) -> str:
    """Returns the expression for the end of a header, which may say that the message is JSON."""
    return builder.rule(f'(" json" | " "? {builder.marker(CONSTRAIN)} ("json" | " json"))? {builder.marker(MESSAGE)}')


class HarmonyCalls(ToolFormat):
    opener = ""  # a call starts with a header, as every message does
    ends = ("<|call|>", "<|return|>")

    @property
    def markers(self) -> list[str]:
        return [*_HEADER_STARTS, END]

    def grammar(self, builder: GrammarBuilder, use: ToolUse) -> str:
        # The template names the function before the channel, and the model names it after.
        channel = builder.rule(f'{builder.marker(CHANNEL)} ("commentary" | "analysis")')
        calls = []
        for function in use.callable:
            recipient = literal(f" to=functions.{function.name}")
            header = f"({recipient} {channel} | {channel} {recipient}) {header_end(builder)}"
            calls.append(f"{header} {builder.json_arguments(function, use.forced, SPACED)}")
        return builder.rule(" | ".join(calls))

    def readers(self, functions: Sequence[Function]) -> Callable[[], Parser]:
        return partial(HarmonyParser, "may", constrained=True)

    def write(self, calls: Sequence[Call]) -> str:
        written = [
            f"{CHANNEL}commentary to=functions.{name} json{MESSAGE}{json.dumps(arguments, ensure_ascii=False)}"
            for name, arguments in calls
        ]
        return f"{END}{START}assistant".join(written)

    def preamble(self, text: str) -> Preamble:
        return Preamble(f"{START}assistant{CHANNEL}commentary{MESSAGE}{text}{END}", START)

    def declaration(self, function: Function) -> dict[str, Any]:
        """Adds a description and spells some defaults, since the template fails where these are not strings."""
        declaration = super().declaration(function)
        declaration["description"] = function.description or ""
        properties = (function.parameters or {}).get("properties")
        if isinstance(properties, dict):
            spelt = {name: _with_spelt_default(schema) for name, schema in properties.items()}
            declaration["parameters"] = declaration["parameters"] | {"properties": spelt}
        return declaration


def _with_spelt_default(schema: Any) -> Any:
    """Returns a parameter's schema with its default as text, if it lists choices. The template spells any other."""
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    if not schema.get("enum") and not schema.get("oneOf"):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}


class HarmonyParser(Parser):
    """Reads an answer's messages. Those of one kind are joined by line breaks.

    Under a grammar, which `constrained` tells of, the final message and a call run to the end of the answer, whatever
    they spell. Without one there are no calls, and any marker ends a message.
    """

    def __init__(self, thinking: Thinking, constrained: bool) -> None:
        self._constrained = constrained
        self._ends = [END] if constrained else [END, *_HEADER_STARTS]
        states: dict[Thinking, State] = {"no": self._final, "may": self._before_header, "has begun": self._analysis}
        super().__init__(states[thinking])
        self._header_pieces: list[str] = []
        self._kinds_written: set[str] = set()
        self._starts_message = False

    def _before_header(self) -> bool:
        starts = (*_HEADER_STARTS, " to=")
        if self._buffer.startswith(starts):
            return self._enter(self._header)
        return not self._may_become(starts) and self._enter(self._final)

    def _header(self) -> bool:
        text, marker = self._take_until([MESSAGE])
        self._header_pieces.append(text)
        if not marker:
            return False
        header = "".join(self._header_pieces)
        self._header_pieces = []
        self._starts_message = True
        recipient = _RECIPIENT.search(header)
        if recipient and self._constrained:
            self._begin_call(recipient[1])
            return self._enter(self._arguments)
        if f"{CHANNEL}analysis" in header:
            return self._enter(self._analysis)
        return self._enter(self._final if f"{CHANNEL}final" in header else self._commentary)

    def _body(self, kind: str, ends: Sequence[str]) -> tuple[str, bool]:
        """Consumes what it can of a message. Returns that, and whether the message has ended."""
        text, marker = self._take_until(ends)
        if text:
            text = f"\n{text}" if self._starts_message and kind in self._kinds_written else text
            self._kinds_written.add(kind)
            self._starts_message = False
        if marker and marker != END:
            self._buffer = marker + self._buffer
        return text, bool(marker) and self._enter(self._before_header)

    def _analysis(self) -> bool:
        text, ended = self._body("reasoning", self._ends)
        self._parsed.reasoning += text
        return ended

    def _commentary(self) -> bool:
        text, ended = self._body("content", self._ends)
        self._parsed.text += text
        return ended

    def _final(self) -> bool:
        text, ended = self._body("content", [] if self._constrained else self._ends)
        self._parsed.text += text
        return ended

    def _arguments(self) -> bool:
        self._add_arguments(self._take(len(self._buffer)))
        return False


HARMONY = HarmonyCalls()
