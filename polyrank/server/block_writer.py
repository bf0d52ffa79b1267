"""The base of the writers whose answer is a list of blocks, each of reasoning, of text or of one tool call."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from polyrank.core.results import Choice
from polyrank.server.answering import Json, Writer
from polyrank.structure.arguments import loaded_arguments
from polyrank.structure.reader import ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass
class AnswerBlock:
    index: int
    kind: Kind
    call: ToolCall | None = None  # the call's first fragment, which has its id and name
    pieces: list[str] = field(default_factory=list)
    complete: bool = False  # it has ended, and was not cut off

    @property
    def text(self) -> str:
        """The block's text so far, or a call's arguments."""
        return "".join(self.pieces)


class BlockWriter(Writer):
    """Divides one answer into blocks as it arrives. A subclass gives the events for a block's start, growth and end.

    A whole answer is read as a single delta, so that it agrees with a streamed one.
    """

    _blocks: list[AnswerBlock]

    def prepare(self) -> None:
        self._blocks = []

    @property
    @abstractmethod
    def _shows_reasoning(self) -> bool: ...

    @abstractmethod
    def _block_started(self, block: AnswerBlock) -> list[Json]: ...

    @abstractmethod
    def _block_grew(self, block: AnswerBlock, piece: str) -> list[Json]: ...

    @abstractmethod
    def _block_ended(self, block: AnswerBlock) -> list[Json]: ...

    @property
    def _choice(self) -> Choice:
        return self._results[0].choices[0]

    def _read(self, delta: Choice) -> list[Json]:
        """Adds a delta to the blocks, and returns its events."""
        events = []
        for kind, call, piece in self._pieces(delta):
            if not self._blocks or self._blocks[-1].kind != kind or (call and call.id):
                events += self._start_block(kind, call)
            if piece:
                self._blocks[-1].pieces.append(piece)
                events += self._block_grew(self._blocks[-1], piece)
        if delta.finish_reason:
            cut_off = delta.finish_reason == "length"
            # Clients expect an answer, even if the model ended without one.
            if not self._blocks or (not cut_off and all(block.kind == "reasoning" for block in self._blocks)):
                events += self._start_block("text", None)
            self._blocks[-1].complete = not cut_off
            events += self._block_ended(self._blocks[-1])
        return events

    def _pieces(self, delta: Choice) -> Iterator[tuple[Kind, ToolCall | None, str]]:
        if delta.reasoning and self._shows_reasoning:
            yield "reasoning", None, delta.reasoning
        if delta.text:
            yield "text", None, delta.text
        for call in delta.tool_calls:
            yield "call", call, call.arguments

    def _start_block(self, kind: Kind, call: ToolCall | None) -> list[Json]:
        events = []
        if self._blocks:
            self._blocks[-1].complete = True
            events += self._block_ended(self._blocks[-1])
        self._blocks.append(AnswerBlock(len(self._blocks), kind, call))
        return events + self._block_started(self._blocks[-1])


def parsed_arguments(block: AnswerBlock) -> Json:
    """Returns a call's arguments as an object. Of those that were cut off, it returns the part that was written."""
    arguments: Json = loaded_arguments(block.text or "{}")
    return arguments
