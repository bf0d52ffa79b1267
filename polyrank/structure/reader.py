"""Parts an answer's text into reasoning, content and tool calls as it arrives. Any split gives the same result."""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from polyrank.structure.form import THINK, THOUGHT, AnswerFormat

_CALL = re.compile(r'"name": "([^"]+)", "\w+": ')


@dataclass
class ToolCall:
    """In a stream, only a call's first piece has its id and name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""  # JSON


@dataclass
class ParsedText:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def _open_end(text: str, marker: str) -> int:
    """Where the end of `text` starts to look like the marker, or like the line breaks before it."""
    at = next((at for at in range(max(0, len(text) - len(marker)), len(text)) if marker.startswith(text[at:])), None)
    return len(text[:at].rstrip("\n"))


class AnswerParser:
    """Each state takes what it can from the text held, and returns whether to go on. The grammar has made the calls
    well formed."""

    def __init__(self, form: AnswerFormat) -> None:
        self._form, self._openers = form, form.openers
        self._held, self._ended, self._parts = "", False, ParsedText()
        self._depth, self._quoted, self._escaped = 0, False, False
        self.calls = 0
        states = {"no": self._start_answer, "may": self._start, "has begun": self._start_thought}
        self._state: Callable[[], bool] = states[form.thinking]

    def read(self, text: str, last: bool) -> ParsedText:
        self._held, self._ended, self._parts = self._held + text, last, ParsedText()
        while self._held and self._state():
            pass
        return self._parts

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken

    def _go(self, state: Callable[[], bool], skipping: int = 0) -> bool:
        self._state = state
        self._take(skipping)
        return True

    def _may_become(self, markers: Sequence[str]) -> bool:
        return not self._ended and any(marker.startswith(self._held) for marker in markers)

    def _start(self) -> bool:
        if self._held.startswith(THINK):
            return self._go(self._start_thought, len(THINK))
        return not self._may_become([THINK]) and self._go(self._start_answer)

    def _start_thought(self) -> bool:
        self._held = self._held.lstrip("\n")
        return bool(self._held) and self._go(self._thought)

    def _thought(self) -> bool:
        if (at := self._held.find(THOUGHT)) >= 0:
            self._parts.reasoning += self._take(at).rstrip("\n")
            return self._go(self._end_thought, len(THOUGHT))
        self._parts.reasoning += self._take(len(self._held) if self._ended else _open_end(self._held, THOUGHT))
        return False

    def _end_thought(self) -> bool:
        self._held = self._held.lstrip("\n")
        return bool(self._held) and self._go(self._start_answer)

    def _start_answer(self) -> bool:
        if self._held.startswith(tuple(self._openers)):
            return self._go(self._before_call)
        return not self._may_become(self._openers) and self._go(self._content)

    def _content(self) -> bool:
        stop = len(self._held)
        if self._openers and not self._form.calls_come_first:
            if (at := self._held.find(self._openers[0])) >= 0:
                self._parts.text += self._take(at).rstrip("\n")
                return self._go(self._before_call)
            stop = stop if self._ended else _open_end(self._held, self._openers[0])
        self._parts.text += self._take(stop)
        return False

    def _before_call(self) -> bool:
        if not (found := _CALL.search(self._held)):
            return False
        self._parts.tool_calls.append(ToolCall(self.calls, f"call_{secrets.token_hex(12)}", found[1]))
        self.calls += 1
        return self._go(self._arguments, found.end())

    def _arguments(self) -> bool:
        if not self._parts.tool_calls:
            self._parts.tool_calls.append(ToolCall(self.calls - 1))
        count = 0
        for letter in self._held:
            count += 1
            if self._quoted:
                self._quoted, self._escaped = self._escaped or letter != '"', not self._escaped and letter == "\\"
            else:
                self._quoted, self._depth = letter == '"', self._depth + (letter == "{") - (letter == "}")
                if letter == "}" and not self._depth:
                    self._go(self._before_call)
                    break
        self._parts.tool_calls[-1].arguments += self._take(count)
        return True
