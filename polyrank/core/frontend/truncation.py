"""Cuts a prompt down to `truncate_prompt_tokens`. Media and the tokens that the tokenizer adds are never cut."""

from dataclasses import dataclass

from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.request import Request
from polyrank.errors import RequestError

_SPARE_TOKENS = 16  # a cut through a text changes how the text next to it is tokenised


@dataclass(frozen=True)
class Truncation:
    """How one prompt is cut. Its methods take the texts or tokens that lie around the media."""

    limit: int
    left: bool
    codec: Tokenizer

    @classmethod
    def of(cls, request: Request, codec: Tokenizer, room: int) -> "Truncation | None":
        limit = request.truncate_prompt_tokens
        if limit is None:
            return None
        if request.truncation_side == "right" and request.messages is not None:
            raise RequestError("Messages end where the answer starts, so only their left can be cut", "truncation_side")
        # One more than the room, so that a prompt which is still too long is refused.
        return cls(room if limit == -1 else min(limit, room + 1), request.truncation_side == "left", codec)

    def shorten(self, texts: list[str]) -> list[str]:
        """Drops the text that cannot be kept however it is tokenised, which bounds the work of tokenising."""
        most = (self.limit + _SPARE_TOKENS) * self.codec.longest_token
        return [texts[0][-most:] if self.left else texts[0][:most], *texts[1:]]

    def cut(self, around: list[list[int]], added_special_tokens: bool, media_tokens: int = 0) -> list[list[int]]:
        excess = sum(map(len, around)) + media_tokens - self.limit
        if excess <= 0:
            return around
        first = around[0]
        before, after = self.codec.special_counts() if added_special_tokens else (0, 0)
        spared = min(before if self.left else after, self.limit)
        if excess > len(first) - spared:
            problem = f"truncate_prompt_tokens would cut into the prompt's media, with {self.limit:,} tokens to keep"
            raise RequestError(problem, "truncate_prompt_tokens")
        start = spared if self.left else len(first) - spared - excess
        return [first[:start] + first[start + excess :], *around[1:]]
