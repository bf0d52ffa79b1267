"""The request that a caller submits, and its sampling parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator, model_validator

from polyrank.errors import RequestError, validating_request
from polyrank.structure.options import StructuredOutputs, ToolUse
from polyrank.tenants.scope import DEFAULT_TENANT

MAX_LOGPROBS = 20


class SamplingParams(BaseModel):
    """Where a field may be None, None means the model's own default, from its generation_config.json."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)  # by default, as many as fit
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1)  # 0 and -1 keep all
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)  # how many alternatives to give with each token's own
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64, fail_fast=True)
    stop_token_ids: list[NonNegativeInt] = Field([], max_length=1024, fail_fast=True)
    include_stop_str_in_output: bool = False  # the stop string, or the stop token's text, ends the answer
    ignore_eos: bool = False
    allowed_token_ids: list[NonNegativeInt] | None = Field(None, min_length=1, max_length=1 << 19, fail_fast=True)
    bad_words: list[Annotated[str, Field(max_length=128, pattern=r"\S")]] = Field([], max_length=256, fail_fast=True)
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # if they are shown, and the tokenizer's decoder puts spaces there
    structured_outputs: StructuredOutputs | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is above max_tokens")
        return self

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty not in (None, 1))


class Scaled(BaseModel):
    """One adapter of a stack."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str
    scale: float = Field(1.0, ge=-100, le=100)


@dataclass(frozen=True, kw_only=True)
class Request:
    """One request to generate. Give either `prompt` (text or token ids) or `messages` (in OpenAI's form).

    `adapters` is a stack in place of `adapter`: each is a name, or `{"name": ..., "scale": ...}`. `tools`,
    `tool_choice`, `parallel_tool_calls` and `reasoning_effort` are OpenAI's.
    """

    prompt: str | Sequence[int] | None = None
    messages: Sequence[Mapping[str, Any]] | None = None
    adapter: str | None = None
    adapters: Sequence[str | Mapping[str, Any] | Scaled] = ()
    params: SamplingParams = field(default_factory=SamplingParams)
    tenant: str = DEFAULT_TENANT
    user: str | None = None  # keeps an end user on one version of an adapter whose traffic is split
    cache_salt: str | None = None
    priority: int = 0  # among the tenant's own requests; the lowest goes first
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Any] = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None  # by default, unless the chat template writes them
    prompt_logprobs: bool = False  # report the prompt's tokens too, with `params.logprobs` alternatives
    prompt_top_logprobs: int | None = None  # another number of alternatives for those
    truncate_prompt_tokens: int | None = None  # cut the prompt to this many tokens, or with -1 to as many as fit
    truncation_side: Literal["left", "right"] = "left"  # the end that is cut
    partial_on_abort: bool = False  # if a pause aborts it, finish with the reason "abort" rather than fail
    prompt_only: bool = False  # generate nothing
    fit_max_tokens: bool = False  # lower a `max_tokens` that the context has no room for, rather than refuse it
    default_max_tokens: bool = False  # `max_tokens` is only a route's default, and gives way to the operator's

    def __post_init__(self) -> None:
        if not isinstance(self.priority, int) or not -(2**63) <= self.priority < 2**63:
            raise RequestError("priority must be a signed integer of 64 bits", "priority")
        limit = self.truncate_prompt_tokens
        if limit is not None and not (isinstance(limit, int) and (limit > 0 or limit == -1)):
            raise RequestError("truncate_prompt_tokens must be a positive integer, or -1", "truncate_prompt_tokens")
        if self.truncation_side not in ("left", "right"):
            raise RequestError("truncation_side must be left or right", "truncation_side")
        if self.prompt_top_logprobs not in (None, *range(MAX_LOGPROBS + 1)):
            raise RequestError(f"prompt_top_logprobs must be from 0 to {MAX_LOGPROBS}", "prompt_top_logprobs")

    @property
    def tool_use(self) -> ToolUse:
        with validating_request():
            return ToolUse.model_validate({name: getattr(self, name) for name in ToolUse.model_fields})

    @property
    def stack(self) -> list[Scaled]:
        with validating_request():
            return [
                Scaled.model_validate({"name": entry} if isinstance(entry, str) else entry) for entry in self.adapters
            ]
