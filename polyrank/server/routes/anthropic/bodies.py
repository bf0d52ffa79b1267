"""The bodies of Anthropic's requests, and their translation into chat requests."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from polyrank.core.request import Request
from polyrank.errors import ContextLengthError, RequestError
from polyrank.server.fields import Lenient
from polyrank.server.schemas import MOST_MESSAGES, Effort, Items
from polyrank.server.translation import ByType, Conversation, Json, Placed, TranslatedBody, text_part
from polyrank.structure.options import MOST_TOOLS, NAME_PATTERN

# Claude Code starts its system prompt with such a block. It changes between requests, so no prefix could be reused.
BILLING_HEADER = "x-anthropic-billing-header"


class Cacheable(Lenient):
    cache_control: Any = None  # changes nothing: every prefix is cached


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    parsed_output: Any = None  # Anthropic's client adds it to a reply

    def part(self) -> Json:
        return text_part(self.text)


class Base64Source(Lenient):
    type: Literal["base64"]
    media_type: str = Field(pattern=r"^[\w.+-]+/[\w.+-]+$")
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Lenient):
    type: Literal["url"]
    url: str


class ImageBlock(Cacheable):
    refused = frozenset({"transformations"})

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, ByType()]

    def part(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.source.url}}


class ThinkingBlock(Cacheable):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""  # it is not checked


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextBlock | ImageBlock, ByType()]] = ""
    is_error: bool = False

    def parts(self, path: str) -> list[Placed]:
        parts = _parts(self.content, f"{path}.content")
        return [(text_part("The tool failed."), path), *parts] if self.is_error else parts


def _parts(content: str | Sequence[TextBlock | ImageBlock], path: str) -> list[Placed]:
    if isinstance(content, str):
        return [(text_part(content), path)]
    return [(block.part(), f"{path}.{index}") for index, block in enumerate(content)]


class InputTurn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Annotated[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, ByType()]]

    def add_to(self, conversation: Conversation, path: str) -> None:
        if isinstance(self.content, str):
            conversation.add_content(self.role, _parts(self.content, path), path)
            return
        # Results go first, since a template expects them right after their calls.
        for index, block in sorted(enumerate(self.content), key=lambda entry: entry[1].type != "tool_result"):
            place = f"{path}.{index}"
            if isinstance(block, TextBlock | ImageBlock):
                conversation.add_content(self.role, [(block.part(), place)], path)
            elif self.role != ("user" if isinstance(block, ToolResultBlock) else "assistant"):
                raise RequestError(f"A {block.type} block cannot be in a message of the role {self.role} ({place})")
            elif isinstance(block, ToolResultBlock):
                conversation.add_result(block.tool_use_id, block.parts(place), place)
            elif isinstance(block, ToolUseBlock):
                conversation.add_call(block.id, block.name, block.input, place)
            else:
                conversation.add_thought(block.thinking, place)


class ClientTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str = Field(pattern=NAME_PATTERN)
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] = []
    strict: bool | None = None
    eager_input_streaming: bool = True  # changes nothing: arguments are always streamed as they are written

    def for_chat(self) -> Json:
        description = self.description
        if self.input_examples:
            examples = f"Examples of its input: {json.dumps(self.input_examples, ensure_ascii=False)}"
            description = f"{description}\n{examples}" if description else examples
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


class ToolPolicy(Lenient):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = Field(None, pattern=NAME_PATTERN)
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _name_agrees(self) -> Self:
        if (self.type == "tool") != bool(self.name):
            raise ValueError("a name goes with the type tool, and with no other")
        return self

    def for_chat(self) -> str | Json:
        if self.name:
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(Lenient):
    """It has no `budget_tokens`. That is only a target, which no template takes, so it is reported as ignored."""

    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Lenient):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(TranslatedBody, Cacheable):
    model_config = Lenient.model_config
    refused = Lenient.refused | {"compaction", "container", "mcp_servers", "thread"}
    own_names = {"structured_outputs": "output_config.format", "reasoning_effort": "output_config.effort"}

    messages: Items[InputTurn] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: str | Items[Annotated[TextBlock, ByType()]] = ""
    tools: Items[Annotated[ClientTool, ByType("custom")]] = Field([], max_length=MOST_TOOLS)
    tool_choice: ToolPolicy = ToolPolicy(type="auto")
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the earlier place of output_config.format
    stop_sequences: Items[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)

    @property
    def shows_thinking(self) -> bool:
        return self.thinking.type != "disabled" and self.thinking.display != "omitted"

    def conversation(self) -> Conversation:
        conversation = Conversation()
        system = _parts(self.system, "system")
        if shown := [(part, path) for part, path in system if part["text"] and not is_billing_header(part["text"])]:
            conversation.add_content("system", shown, "system")
        for index, turn in enumerate(self.messages):
            turn.add_to(conversation, f"messages.{index}.content")
        return conversation

    def requests(self, base: str) -> list[Request]:
        messages = self.conversation().messages()
        variables: Json = {"enable_thinking": self.thinking.type != "disabled"}
        # A last message from the assistant is the start of the answer.
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            if messages[-1]["content"]:
                variables |= {"add_generation_prompt": False, "continue_final_message": True}
            elif "reasoning" not in messages[-1]:
                messages.pop()
        if len(messages) > MOST_MESSAGES:
            raise RequestError(f"With one for each tool result, there are over {MOST_MESSAGES:,} messages", "messages")
        request = self._request(
            base,
            {"stop": self.stop + self.stop_sequences},
            messages=messages,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort or self.reasoning_effort,
            chat_template_kwargs=variables | self.chat_template_kwargs,
            mm_processor_kwargs=self.mm_processor_kwargs,
            fit_max_tokens=True,
        )
        return [request]

    @contextmanager
    def naming_own_fields(self) -> Iterator[None]:
        try:
            with super().naming_own_fields():
                yield
        except ContextLengthError as error:  # Anthropic's errors have no code, so its clients look for these words
            figures = f": {error.tokens} tokens > {error.room} maximum" if error.tokens else ""
            error.args = (f"prompt is too long{figures}. {error}",)
            raise

    def _structures(self) -> list[Any]:
        formats = filter(None, (self.output_config.format, self.output_format))
        return [*super()._structures(), *({"json": given.definition} for given in formats)]


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)


def is_billing_header(text: object) -> bool:
    return isinstance(text, str) and text.startswith(BILLING_HEADER) and "\n" not in text.rstrip()
