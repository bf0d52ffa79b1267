"""What a caller gets back."""

from dataclasses import dataclass, field
from typing import Literal

from polyrank.core.step import Token
from polyrank.lora.registration import Registration

FinishReason = Literal["stop", "length"]


@dataclass
class Choice:
    """One of a request's `n` answers. A stop token is among its tokens, but not in its text."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # where each token starts in the whole answer's text
    finish_reason: FinishReason | None = None

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]


class Delta(Choice):
    """What a choice has gained since its last delta."""


@dataclass
class Result:
    prompt_token_ids: list[int]
    adapters: tuple[Registration, ...]  # those that answered
    choices: list[Choice]
    cached_tokens: int = 0  # prompt tokens whose KV was reused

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
        choice.finish_reason = delta.finish_reason
