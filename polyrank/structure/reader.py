"""The parts of an answer, and the base of the parsers that find them as the text arrives."""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

State = Callable[[], bool]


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


def json_characters(text: str) -> str:
    """Returns a text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _partial_marker_start(text: str, markers: Sequence[str]) -> int:
    """Returns where the end of `text` starts to look like one of the markers."""
    candidates = range(max(0, len(text) - max(map(len, markers), default=0)), len(text))
    return next((at for at in candidates if any(marker.startswith(text[at:]) for marker in markers)), len(text))


class Parser:
    """A state machine that parses one answer incrementally, with the same result however the text is divided.

    Each state is a method that consumes what it can of the buffered text, and returns whether to go on. Tool calls need
    no validation, since the grammar has made them well formed.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._buffer = ""
        self._ended = False
        self._parsed = ParsedText()
        self.calls = 0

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

    def _take_until(self, markers: Sequence[str], trim: bool = False) -> tuple[str, str | None]:
        """Consumes the text up to and including the first marker, and returns the two.

        If there is none yet, it leaves what may be the start of one. `trim` drops the line breaks before a marker.
        """
        found = [(at, marker) for marker in markers if (at := self._buffer.find(marker)) >= 0]
        if found:
            at, marker = min(found)
            text = self._take(at + len(marker))[:at]
            return text.rstrip("\n") if trim else text, marker
        if self._ended:
            return self._take(len(self._buffer)), None
        stop = _partial_marker_start(self._buffer, markers)
        return self._take(len(self._buffer[:stop].rstrip("\n")) if trim else stop), None

    def _enter(self, state: State, skipping: int = 0) -> bool:
        self._state = state
        self._take(skipping)
        return True

    def _may_become(self, markers: Sequence[str]) -> bool:
        return not self._ended and any(marker.startswith(self._buffer) for marker in markers)

    def _begin_call(self, name: str) -> None:
        self._parsed.tool_calls.append(ToolCall(index=self.calls, id=f"call_{secrets.token_hex(12)}", name=name))
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        if not text:
            return
        if not self._parsed.tool_calls:
            self._parsed.tool_calls.append(ToolCall(self.calls - 1))
        self._parsed.tool_calls[-1].arguments += text
