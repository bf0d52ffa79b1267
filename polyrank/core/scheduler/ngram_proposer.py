"""The n-gram proposer (prompt lookup): drafts what followed the last occurrence of a sequence's latest tokens."""

import sys
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class SpeculativeConfig(BaseModel):
    """The settings of `--speculative-config`, under vLLM's names."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    method: Literal["ngram"] = "ngram"
    num_speculative_tokens: int = Field(4, ge=1, le=64)
    prompt_lookup_max: int = Field(4, ge=1, le=64)
    prompt_lookup_min: int = Field(2, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _bounds_follow_each_other(cls, fields: object) -> object:
        if isinstance(fields, dict) and fields.get("prompt_lookup_max") == 1:
            return {"prompt_lookup_min": 1, **fields}
        return fields

    @model_validator(mode="after")
    def _bounds_agree(self) -> Self:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return self


class NgramProposer:
    """Proposes draft tokens for one sequence. Its tokens are kept as a string, which Python searches at C's speed."""

    def __init__(self, config: SpeculativeConfig) -> None:
        self._config = config
        self._text = ""

    def propose(self, tokens: Sequence[int], most: int) -> list[int]:
        """Returns up to `most` draft tokens. `tokens` only grows from call to call."""
        config = self._config
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        continuation = None
        search_end = len(self._text) - 1
        for size in range(config.prompt_lookup_min, config.prompt_lookup_max + 1):
            found = self._text.rfind(self._text[-size:], 0, search_end)
            if found < 0:
                break
            continuation = found + size
            search_end = continuation  # a longer match ends there or earlier
        if continuation is None:
            return []
        period = len(tokens) - continuation  # a match close to the end is a loop, which is proposed to go on
        return [tokens[continuation + index % period] for index in range(min(most, config.num_speculative_tokens))]
