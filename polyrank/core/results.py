"""The results that a caller gets back, whole or as streamed deltas."""

import asyncio
from dataclasses import dataclass, field, replace
from typing import Literal

from polyrank.core.scheduler.output import Token
from polyrank.lora.registration import Registration
from polyrank.structure.reader import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclass
class Choice:
    """One of a request's `n` answers. A stop token is among its tokens, but not in its text."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token starts in the whole answer's text
    finish_reason: FinishReason | None = None
    reasoning: str = ""  # neither this nor the tool calls are part of `text`
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning_tokens: int = 0  # the whole answer's tokens up to the latest that added to its reasoning
    stop_string: str | None = None  # the one of `stop` that ended the answer

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def extend(self, delta: "Choice") -> None:
        """Appends what the choice has gained since."""
        self.text += delta.text
        self.tokens += delta.tokens
        self.offsets += delta.offsets
        self.reasoning += delta.reasoning
        for call in delta.tool_calls:
            if self.tool_calls and self.tool_calls[-1].index == call.index:
                self.tool_calls[-1].arguments += call.arguments
            else:
                self.tool_calls.append(replace(call))
        self.reasoning_tokens = delta.reasoning_tokens or self.reasoning_tokens
        self.stop_string = delta.stop_string
        self.finish_reason = delta.finish_reason


class Delta(Choice):
    """What a choice has gained since its last delta."""


@dataclass
class Result:
    prompt_token_ids: list[int]
    adapters: tuple[Registration, ...]  # the adapter versions that produced the answer
    choices: list[Choice]
    cached_tokens: int = 0  # prompt tokens whose KV was reused
    prompt_logprobs: list[Token] = field(default_factory=list)  # if asked for: of all the prompt's tokens but the first
    started: float | None = None  # when it left the queue, as Unix time; known with the first delta
    pooled: list[float] = field(default_factory=list)  # of a pooling request: the vector that its head gave

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def add(self, delta: Delta) -> None:
        self.choices[delta.index].extend(delta)


class PendingDeltas:
    """The deltas that a reader has yet to take, with those of one choice merged. For use on one event loop.

    A reader that falls behind thus gets fewer, longer deltas, which lets it catch up.
    """

    def __init__(self) -> None:
        self._deltas: dict[tuple[int, int], Delta] = {}  # by prompt and choice
        self._error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._wakeup: asyncio.Future[None] | None = None

    def put(self, prompt: int, delta: Delta) -> None:
        earlier = self._deltas.setdefault((prompt, delta.index), delta)
        if earlier is delta:
            self._wake()
        else:
            earlier.extend(delta)

    def fail(self, error: Exception) -> None:
        """Has `take` raise the error, once the deltas so far are taken."""
        self._error = self._error or error
        self._wake()

    async def take(self) -> dict[tuple[int, int], Delta]:
        """Waits until there are deltas, and returns them all, by prompt and choice."""
        while not self._deltas:
            if self._error:
                raise self._error
            self._wakeup = self._loop.create_future()
            await self._wakeup
        deltas = self._deltas
        self._deltas = {}
        return deltas

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
