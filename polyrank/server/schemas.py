"""The bodies of inference requests. `fields.py` has the rule for the fields that they do not declare."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, StrictInt, model_validator
from pydantic.json_schema import SkipJsonSchema

from polyrank.core.pooling import PoolingRequest, PoolingResult
from polyrank.core.request import MAX_LOGPROBS, Request, SamplingParams, Scaled
from polyrank.errors import RequestError, validating_request
from polyrank.server.fields import Lenient, Strict
from polyrank.structure import options
from polyrank.structure.options import MOST_TOOLS, ToolChoice

MOST_MESSAGES = 4096
REQUEST_ID = r"^[!-~]{1,128}$"
_MOST_CHOICES = 1024
MOST_PROMPT_LOGPROBS = 1 << 20  # in one reply, where each takes some hundred bytes of memory

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # a list full of mistakes is refused at the first


class Page(Strict):
    limit: int = Field(1000, ge=1, le=10000)
    after: str = ""


class StreamOptions(Lenient):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Function(options.Function, Lenient):
    model_config = Lenient.model_config


class Tool(options.Tool, Lenient):
    model_config = Lenient.model_config
    function: Function


class CalledFunction(Lenient):
    name: str
    arguments: str | dict[str, Any] = ""
    parsed_arguments: Any = Field(None, exclude=True)  # OpenAI's client adds it to a reply


class EarlierCall(Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)
    provider_specific_fields: Any = Field(None, exclude=True)  # LiteLLM adds it to a reply


class ContentPart(Lenient):
    """A part of a message. Its payload is in the field that its type names, and the engine checks both."""

    type: Any = None
    uuid: Any = None  # a hint for caching, which is not needed: the caches key on content
    payload: SkipJsonSchema[Any] = None

    @model_validator(mode="before")
    @classmethod
    def _find_the_payload(cls, body: Any) -> Any:
        if not isinstance(body, dict) or not isinstance(kind := body.get("type"), str):
            return body
        others = {name: value for name, value in body.items() if name != kind}
        return others | {"type": "text" if kind == "refusal" else kind, "payload": body.get(kind)}

    def for_template(self) -> dict[str, Any]:
        return {"type": self.type, str(self.type): self.payload}


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart]
    name: str | None = None
    tool_calls: Items[EarlierCall] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # its earlier name
    refusal: str | None = None
    parsed: Any = None  # OpenAI's client adds it to a reply
    # LiteLLM adds these to a reply. All that they hold of ours is the reasoning again.
    provider_specific_fields: Any = None
    thinking_blocks: Any = None

    @model_validator(mode="before")
    @classmethod
    def _an_answer_needs_no_content(cls, body: Any) -> Any:
        silent = isinstance(body, dict) and body.get("role") == "assistant" and not body.get("content")
        return {**body, "content": body.get("refusal") or ""} if silent else body

    def for_template(self) -> dict[str, Any]:
        optional = {"name": self.name, "tool_call_id": self.tool_call_id}
        optional |= dict.fromkeys(("reasoning", "reasoning_content"), self.reasoning or self.reasoning_content)
        role = "system" if self.role == "developer" else self.role
        content = self.content if isinstance(self.content, str) else [part.for_template() for part in self.content]
        message: dict[str, Any] = {"role": role, "content": content}
        if self.tool_calls:
            message["tool_calls"] = [call.model_dump(exclude_none=True) for call in self.tool_calls]
        return message | {key: value for key, value in optional.items() if value}


class NamedSchema(Lenient):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # only an explicit false lets a keyword go unenforced
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_agrees(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the field json_schema goes with the type json_schema, and with no other")
        return self


def end_user_of(body: Mapping[str, Any]) -> str | None:
    """Returns the end user that a body names, in either of OpenAI's fields or in Anthropic's."""
    metadata = body.get("metadata")
    given = [body.get("user"), body.get("safety_identifier")]
    if isinstance(metadata, dict):
        given.append(metadata.get("user_id"))
    return next((user for user in given if user and isinstance(user, str)), None)


class Selecting(Lenient):
    """The fields that select the base model, an adapter or a stack of adapters."""

    model: str | None = None
    lora_path: str | None = None  # SGLang's name for the adapter
    adapters: Items[Scaled] = []
    add_special_tokens: bool | None = None
    user: str | None = None

    @property
    def end_user(self) -> str | None:
        """Who decides the version of an adapter whose traffic is split."""
        return self.user

    def request(self, base: str, **fields: Any) -> Request:
        if self.lora_path and self.model not in (None, base, self.lora_path):
            raise RequestError("With lora_path, model must be the base model's name", "lora_path")
        adapter = self.lora_path or self.model
        return Request(
            adapter=adapter,
            adapters=self.adapters,
            add_special_tokens=self.add_special_tokens,
            user=self.end_user,
            **fields,
        )


class Templating(Lenient):
    """The settings of the chat template and the media processor, which any request with a conversation may have."""

    mm_processor_kwargs: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Effort | None = None


class Conversing(Templating):
    """The fields that control how chat's messages become a prompt."""

    tools: Items[Tool] = Field([], max_length=MOST_TOOLS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(self, messages: list[Message]) -> dict[str, Any]:
        if self.continue_final_message and self.add_generation_prompt:
            raise RequestError("continue_final_message leaves no place for add_generation_prompt")
        variables = dict(self.chat_template_kwargs)
        if self.continue_final_message or self.add_generation_prompt is False:
            variables |= {"add_generation_prompt": False, "continue_final_message": self.continue_final_message}
        return {
            "messages": [message.for_template() for message in messages],
            "tools": self.tools,
            "mm_processor_kwargs": self.mm_processor_kwargs,
            "chat_template_kwargs": variables,
            "reasoning_effort": self.reasoning_effort,
        }


class TokenizeBody(Selecting, Conversing):
    prompt: str | None = None
    messages: Annotated[Items[Message], Field(max_length=MOST_MESSAGES)] | None = None
    return_token_strs: bool = False


class DetokenizeBody(Selecting):
    tokens: Items[StrictInt]


class PoolingBody(Selecting):
    """A request for embeddings, labels or scores."""

    id_prefix: ClassVar[str]
    request_id: str | None = Field(None, pattern=REQUEST_ID)

    def pooling_request(self, base: str, tenant: str) -> PoolingRequest:
        raise NotImplementedError

    def reply(self, result: PoolingResult) -> dict[str, Any]:
        """Returns the fields of the response that differ between the routes."""
        raise NotImplementedError


class InferenceBody(Selecting, SamplingParams):
    model_config = Lenient.model_config
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str | None = Field(None, max_length=1024)
    priority: int = 0
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    response_format: ResponseFormat = ResponseFormat(type="text")
    # vLLM's earlier names for the fields of structured_outputs.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    # These can stand in for `user`.
    safety_identifier: str | None = None
    metadata: dict[str, Any] | None = None
    # These cannot change the answer.
    request_id: str | None = Field(None, pattern=REQUEST_ID)
    prompt_cache_key: str | None = None
    service_tier: str | None = None

    @property
    def end_user(self) -> str | None:
        return end_user_of({"user": self.user, "safety_identifier": self.safety_identifier, "metadata": self.metadata})

    def requests(self, base: str) -> list[Request]:
        raise NotImplementedError

    def check_prompts(self, lengths: Sequence[int]) -> None:
        """Refuses a request whose reply would be too large for prompts of this many tokens."""

    def naming_own_fields(self) -> AbstractContextManager[None]:
        """Returns a context that rewords the engine's errors, if the protocol has other names for its fields."""
        return nullcontext()

    def _format_structure(self) -> list[Any]:
        """Returns the structured output that `response_format` asks for, if any."""
        if schema := self.response_format.json_schema:
            return [{"json": schema.definition, "strict": schema.strict is not False}]
        return [{"json_object": True}] if self.response_format.type == "json_object" else []

    def _structures(self) -> list[Any]:
        """Returns each structured output that a field asks for."""
        given: list[Any] = [self.structured_outputs] if self.structured_outputs else []
        given += self._format_structure()
        for kind in "json", "regex", "choice", "grammar":
            value = getattr(self, f"guided_{kind}")
            if value is not None:
                given.append({kind: value})
        return given

    def _request(self, base: str, changes: dict[str, Any], **fields: Any) -> Request:
        structure, *others = self._structures() or [None]
        if others:
            raise RequestError("Give only one of response_format, structured_outputs and the other fields for a format")
        own = {name: getattr(self, name) for name in SamplingParams.model_fields}
        with validating_request():
            params = SamplingParams(**own | {"structured_outputs": structure} | changes)
        fields |= self.model_dump(include={"cache_salt", "priority", "truncate_prompt_tokens", "truncation_side"})
        return self.request(base, params=params, **fields)


class RolloutBody(InferenceBody):
    """A request of a protocol that training loops speak, which reports tokens and their log-probabilities."""

    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)  # how many alternatives to give with each token
    return_tokens_as_token_ids: bool = False

    def check_prompts(self, lengths: Sequence[int]) -> None:
        if self.prompt_logprobs is None:
            return
        count = sum(lengths) * (self.prompt_logprobs + 1) * self._copies_of_prompt_logprobs()
        if count > MOST_PROMPT_LOGPROBS:
            raise RequestError(
                f"prompt_logprobs would put {count:,} entries in the reply, and the limit is {MOST_PROMPT_LOGPROBS:,}. "
                "Ask for fewer alternatives, or send fewer prompts at once",
                "prompt_logprobs",
            )

    def _copies_of_prompt_logprobs(self) -> int:
        return 1

    def _request(self, base: str, changes: dict[str, Any], **fields: Any) -> Request:
        if self.prompt_logprobs is not None:
            if self.stream:
                raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
            echoed = (self.logprobs or 0) if fields.get("prompt_logprobs") else 0
            fields |= {"prompt_logprobs": True, "prompt_top_logprobs": max(self.prompt_logprobs, echoed)}
        return super()._request(base, changes, partial_on_abort=True, **fields)


class CompletionBody(RolloutBody):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    echo: bool = False
    max_tokens: int | None = Field(None, ge=0)

    def requests(self, base: str) -> list[Request]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if several else [self.prompt]
        if len(prompts) * self.n > _MOST_CHOICES:
            raise RequestError(f"The prompts times n come to more than {_MOST_CHOICES} choices", "prompt")
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens may be 0 only with echo", "max_tokens")
        first = self._request(
            base,
            {"max_tokens": self.max_tokens or max(16, self.min_tokens)},  # OpenAI's default
            prompt_logprobs=self.echo and self.logprobs is not None,
            prompt_only=self.max_tokens == 0,
            default_max_tokens=self.max_tokens is None,
        )
        return [dataclasses.replace(first, prompt=prompt) for prompt in prompts]

    def _copies_of_prompt_logprobs(self) -> int:
        return self.n


class ChatBody(RolloutBody, Conversing):
    messages: Items[Message] = Field(max_length=MOST_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @model_validator(mode="after")
    def _logprobs_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def requests(self, base: str) -> list[Request]:
        changes = {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "max_tokens": min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None),
        }
        calls: dict[str, Any] = {"tool_choice": self.tool_choice, "parallel_tool_calls": self.parallel_tool_calls}
        return [self._request(base, changes, **self.conversation(self.messages), **calls)]
