"""Splits an answer's text into reasoning, content and tool calls as it arrives.

The result is the same however the text is divided into chunks.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from polyrank.structure.form import THINK, THOUGHT, AnswerFormat

_CALL = re.compile(r'"name": "([^"]+)", "\w+": ')


@dataclass
class ToolCall:
    """A tool call, or a streamed fragment of one. In a stream, only the first fragment has the id and the name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""  # JSON


@dataclass
class ParsedText:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def _partial_marker_start(text: str, marker: str) -> int:
    """Returns where the end of `text` starts to look like the marker, or like the line breaks before it."""
    candidates = range(max(0, len(text) - len(marker)), len(text))
    start = next((index for index in candidates if marker.startswith(text[index:])), None)
    return len(text[:start].rstrip("\n"))


class AnswerParser:
    """A state machine that parses one answer incrementally.

    Each state is a method that consumes what it can of the buffered text, and returns whether to go on. Tool calls need
    no validation, since the grammar has made them well formed.
    """

    def __init__(self, form: AnswerFormat) -> None:
        self._format = form
        self._openers = form.openers
        self._buffer = ""
        self._ended = False
        self._parsed = ParsedText()
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self.calls = 0
        states = {"no": self._start_answer, "may": self._start, "has begun": self._start_thought}
        self._state: Callable[[], bool] = states[form.thinking]

    def read(self, text: str, last: bool) -> ParsedText:
        self._buffer += text
        self._ended = last
        self._parsed = ParsedText()
        while self._buffer and self._state():
            pass
        return self._parsed

    def _take(self, count: int) -> str:
        taken = self._buffer[:count]
        self._buffer = self._buffer[count:]
        return taken

    def _enter(self, state: Callable[[], bool], skipping: int = 0) -> bool:
        self._state = state
        self._take(skipping)
        return True

    def _may_become(self, markers: Sequence[str]) -> bool:
        return not self._ended and any(marker.startswith(self._buffer) for marker in markers)

    def _start(self) -> bool:
        if self._buffer.startswith(THINK):
            return self._enter(self._start_thought, len(THINK))
        return not self._may_become([THINK]) and self._enter(self._start_answer)

    def _start_thought(self) -> bool:
        self._buffer = self._buffer.lstrip("\n")
        return bool(self._buffer) and self._enter(self._thought)

    def _thought(self) -> bool:
        at = self._buffer.find(THOUGHT)
        if at >= 0:
            self._parsed.reasoning += self._take(at).rstrip("\n")
            return self._enter(self._end_thought, len(THOUGHT))
        stop = len(self._buffer) if self._ended else _partial_marker_start(self._buffer, THOUGHT)
        self._parsed.reasoning += self._take(stop)
        return False

    def _end_thought(self) -> bool:
        self._buffer = self._buffer.lstrip("\n")
        return bool(self._buffer) and self._enter(self._start_answer)

    def _start_answer(self) -> bool:
        if self._buffer.startswith(tuple(self._openers)):
            return self._enter(self._before_call)
        return not self._may_become(self._openers) and self._enter(self._content)

    def _content(self) -> bool:
        stop = len(self._buffer)
        if self._openers and not self._format.calls_come_first:
            at = self._buffer.find(self._openers[0])
            if at >= 0:
                self._parsed.text += self._take(at).rstrip("\n")
                return self._enter(self._before_call)
            if not self._ended:
                stop = _partial_marker_start(self._buffer, self._openers[0])
        self._parsed.text += self._take(stop)
        return False

    def _before_call(self) -> bool:
        found = _CALL.search(self._buffer)
        if not found:
            return False
        call = ToolCall(index=self.calls, id=f"call_{secrets.token_hex(12)}", name=found[1])
        self._parsed.tool_calls.append(call)
        self.calls += 1
        return self._enter(self._arguments, found.end())

    def _arguments(self) -> bool:
        if not self._parsed.tool_calls:
            self._parsed.tool_calls.append(ToolCall(self.calls - 1))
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
        self._parsed.tool_calls[-1].arguments += self._take(count)
        return True
