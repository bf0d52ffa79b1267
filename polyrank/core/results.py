"""The results that a caller gets back, whole or as streamed deltas."""

from dataclasses import dataclass, field, replace
from typing import Literal

from polyrank.core.scheduler.output import Token
from polyrank.lora.registration import Registration
from polyrank.structure.reader import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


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

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]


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

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def add(self, delta: Delta) -> None:
        choice = self.choices[delta.index]
        choice.text += delta.text
        choice.tokens += delta.tokens
        choice.offsets += delta.offsets
        choice.reasoning += delta.reasoning
        for call in delta.tool_calls:
            if call.id:
                choice.tool_calls.append(replace(call))
            else:
                choice.tool_calls[call.index].arguments += call.arguments
        choice.finish_reason = delta.finish_reason
