"""A request for embeddings, labels or scores, and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, field_validator, model_validator

from polyrank.core.request import Scaled
from polyrank.errors import validating_request
from polyrank.lora.registration import Registration
from polyrank.tenants.scope import DEFAULT_TENANT

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Pair = tuple[StrictStr, StrictStr]
Messages = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
PoolingInput = StrictStr | TokenIds | Pair | Messages


class PoolingRequest(BaseModel):
    """Some inputs under one adapter or stack. Each is a text, token ids, a pair of texts, or a chat's messages.

    The task "score" takes only pairs, of a query and a document.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    task: Literal["embed", "classify", "score"]
    inputs: list[PoolingInput] = Field(min_length=1, fail_fast=True)
    adapter: str | None = None
    adapters: Sequence[str | Scaled] = ()
    tenant: str = DEFAULT_TENANT
    user: str | None = None  # as in `Request`
    cache_salt: str | None = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)  # among the tenant's own requests; the lowest goes first
    truncate_prompt_tokens: int | None = None  # a longer input is cut to this; -1 is the model's maximum
    add_special_tokens: bool | None = None  # by default to texts, but not to token ids or messages
    prompt_name: str | None = None  # one of the model's prompts, in place of its default one
    chat_template_kwargs: dict[str, Any] = {}
    dimensions: int | None = Field(None, ge=1)  # of an embedding, to keep
    use_activation: bool = True  # without it, labels and scores are logits
    may_be_tiktoken: bool = False  # token ids may be those of OpenAI's models

    @classmethod
    def checked(cls, task: str, inputs: str | Sequence[Any], adapter: str | None, options: Mapping[str, Any]) -> Self:
        listed = [inputs] if isinstance(inputs, str) else inputs
        with validating_request():
            return cls.model_validate({**options, "task": task, "inputs": listed, "adapter": adapter})

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _is_a_length(cls, tokens: int | None) -> int | None:
        if tokens is not None and tokens < 1 and tokens != -1:
            raise ValueError("it is a positive number, or -1 for the model's maximum")
        return tokens

    @model_validator(mode="after")
    def _suits_the_task(self) -> Self:
        if self.task == "score" and not all(isinstance(pair, tuple) for pair in self.inputs):
            raise ValueError("the inputs to score are pairs of texts")
        if self.dimensions and self.task != "embed":
            raise ValueError("only embeddings have dimensions")
        if not self.use_activation and self.task == "embed":
            raise ValueError("use_activation is for labels and scores")
        return self


class Classification(NamedTuple):
    label: str  # the likeliest
    probs: list[float]  # for each label, in the order of their ids


@dataclass(frozen=True)
class PoolingResult:
    vectors: list[list[float]]  # for each input: its embedding, its labels' probabilities, or its one score
    labels: Sequence[str]  # of a classifier
    adapters: tuple[Registration, ...]  # the adapter versions that produced them
    prompt_tokens: int
    cached_tokens: int

    @property
    def classifications(self) -> list[Classification]:
        return [Classification(self.labels[probs.index(max(probs))], probs) for probs in self.vectors]

    @property
    def scores(self) -> list[float]:
        return [score for (score,) in self.vectors]
