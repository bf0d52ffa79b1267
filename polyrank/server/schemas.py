"""The bodies of inference requests. A field is honoured, cannot change the answer, or is refused."""

import dataclasses
import itertools
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from polyrank.core.request import MAX_LOGPROBS, Request, SamplingParams, Scaled
from polyrank.errors import RequestError, validating_request

MOST_MESSAGES = 4096
_MOST_CHOICES = 1024
_MOST_KEYS = 1024  # of a JSON object; validation describes every bad one, which takes seconds for a million

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # a list full of mistakes is refused at the first

# Clients and gateways send these unasked. With these values they change nothing; with any other they are refused.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "echo": (False,),
    "best_of": (1,),
    "store": (False,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "annotations": ([],),
}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_says_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, value in ("The request", body), *itertools.islice(body.items(), _MOST_KEYS):
            if isinstance(value, dict) and len(value) > _MOST_KEYS:
                raise ValueError(f"{name} has more than {_MOST_KEYS} keys")
        return {name: value for name, value in body.items() if value not in (None, *_NEUTRAL.get(name, ()))}


class Page(Strict):
    limit: int = Field(1000, ge=1, le=10000)
    after: str = ""


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[dict[str, Any]]
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class InferenceBody(Strict, SamplingParams):
    model: str | None = None
    lora_path: str | None = None  # SGLang's name for the adapter
    adapters: Items[Scaled] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    user: str | None = None
    metadata: dict[str, Any] | None = None

    def requests(self, base: str) -> list[Request]:
        raise NotImplementedError

    def _adapter(self, base: str) -> str | None:
        if self.lora_path and self.model not in (None, base, self.lora_path):
            raise RequestError("With lora_path, model must be the base model's name", "lora_path")
        return self.lora_path or self.model

    def _params(self, **changes: Any) -> SamplingParams:
        with validating_request():
            return SamplingParams(**{name: getattr(self, name) for name in SamplingParams.model_fields} | changes)


class CompletionBody(InferenceBody):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]

    def requests(self, base: str) -> list[Request]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if several else [self.prompt]
        if len(prompts) * self.n > _MOST_CHOICES:
            raise RequestError(f"The prompts times n come to more than {_MOST_CHOICES} choices", "prompt")
        params = self._params(max_tokens=self.max_tokens or max(16, self.min_tokens))  # OpenAI's default
        first = Request(adapter=self._adapter(base), adapters=self.adapters, params=params, cache_salt=self.cache_salt)
        return [dataclasses.replace(first, prompt=each) for each in prompts]


class ChatBody(InferenceBody):
    messages: Items[Message] = Field(max_length=MOST_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    mm_processor_kwargs: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _logprobs_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def requests(self, base: str) -> list[Request]:
        params = self._params(
            logprobs=self.top_logprobs if self.logprobs else None,
            max_tokens=min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None),
        )
        request = Request(
            messages=[message.for_template() for message in self.messages],
            adapter=self._adapter(base),
            adapters=self.adapters,
            params=params,
            cache_salt=self.cache_salt,
            mm_processor_kwargs=self.mm_processor_kwargs,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        return [request]
