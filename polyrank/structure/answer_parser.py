"""Splits an answer into a thought, content and tool calls, which come in that order."""

from collections.abc import Sequence

from polyrank.structure.reader import Parser, State
from polyrank.structure.reasoning import ReasoningFormat, Thinking


class AnswerParser(Parser):
    """Reads the thought and the content, and hands the rest to `call_reader`.

    One of `openers` starts the calls at the start of the answer, and one of `late_openers` after some content.
    `constrained` says that a grammar has shaped the text, so that it has no stray markers.
    """

    def __init__(
        self,
        reasoning: ReasoningFormat,
        thinking: Thinking,
        call_reader: Parser,
        openers: Sequence[str],
        late_openers: Sequence[str],
        constrained: bool,
    ) -> None:
        states: dict[Thinking, State] = {
            "no": self._start_answer,
            "may": self._start,
            "has begun": self._start_thought,
            "goes on": self._thought,
        }
        super().__init__(states[thinking])
        self._reasoning = reasoning
        self._call_reader = call_reader
        self._openers = tuple(openers)
        self._late_openers = late_openers
        self._strays = [reasoning.opener, reasoning.closer] if reasoning.reserved and not constrained else []

    def _start(self) -> bool:
        openers = self._reasoning.opener, self._reasoning.lead + self._reasoning.opener
        for opener in openers:
            if self._buffer.startswith(opener):
                return self._enter(self._label, len(opener))
        return not self._may_become(openers) and self._enter(self._start_answer)

    def _label(self) -> bool:
        label = self._reasoning.label
        if self._buffer.startswith(label):
            return self._enter(self._start_thought, len(label))
        return not self._may_become([label]) and self._enter(self._start_thought)

    def _start_thought(self) -> bool:
        self._buffer = self._buffer.lstrip("\n")
        return bool(self._buffer) and self._enter(self._thought)

    def _thought(self) -> bool:
        text, marker = self._take_until(self._strays or [self._reasoning.closer], trim=True)
        self._parsed.reasoning += text
        return bool(marker) and self._enter(self._end_thought if marker == self._reasoning.closer else self._label)

    def _end_thought(self) -> bool:
        self._buffer = self._buffer.lstrip("\n")
        return bool(self._buffer) and self._enter(self._start_answer)

    def _start_answer(self) -> bool:
        if self._buffer.startswith(self._openers):
            return self._enter(self._tool_calls)
        state = self._content_before_calls if self._late_openers else self._content
        return not self._may_become(self._openers) and self._enter(state)

    def _content(self) -> bool:
        text, marker = self._take_until(self._strays)
        self._parsed.text += text
        return bool(marker) and self._enter(self._label if marker == self._reasoning.opener else self._content)

    def _content_before_calls(self) -> bool:
        text, marker = self._take_until(self._late_openers, trim=True)
        self._parsed.text += text
        return bool(marker) and self._enter(self._tool_calls)

    def _tool_calls(self) -> bool:
        # The reader is never told of the end: what it holds back of a call that is cut off is no part of the arguments.
        self._parsed.tool_calls = self._call_reader.read(self._take(len(self._buffer)), last=False).tool_calls
        self.calls = self._call_reader.calls
        return False
