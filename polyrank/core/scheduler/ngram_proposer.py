"""Prompt lookup: guesses that a sequence goes on as it did after the last occurrence of its latest tokens."""

import sys
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class SpeculativeConfig(BaseModel):
    """The fields have vLLM's names."""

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
    """For one sequence. Its tokens are kept as a string, which Python searches at the speed of C."""

    def __init__(self, settings: SpeculativeConfig) -> None:
        self._settings = settings
        self._text = ""

    def guess(self, tokens: Sequence[int], most: int) -> list[int]:
        """`tokens` only grows from call to call."""
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        settings, text, follower = self._settings, self._text, None
        end = len(text) - 1
        for size in range(settings.prompt_lookup_min, settings.prompt_lookup_max + 1):
            if (found := text.rfind(text[-size:], 0, end)) < 0:
                break
            follower = end = found + size  # a longer match ends there or earlier
        if follower is None:
            return []
        period = len(tokens) - follower  # a match close to the end is a loop, which is guessed to go on
        return [tokens[follower + at % period] for at in range(min(most, settings.num_speculative_tokens))]
