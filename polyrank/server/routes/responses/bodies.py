"""The body of a Responses request, and its translation into a chat request."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from polyrank.core.frontend.sizes import check_size
from polyrank.core.request import Request
from polyrank.errors import RequestError
from polyrank.server.fields import Lenient
from polyrank.server.routes.responses.items import NOT_STORED, InputItem
from polyrank.server.routes.responses.tools import (
    ChosenTool,
    ChosenTools,
    CustomTool,
    FunctionTool,
    Namespace,
    offers_of,
)
from polyrank.server.schemas import MOST_MESSAGES, Effort, Items
from polyrank.server.translation import ByType, Conversation, TranslatedBody, text_part
from polyrank.structure.options import MOST_TOOLS

MOST_ITEMS = 4 * MOST_MESSAGES  # a message becomes several items


class TextFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # only an explicit false lets a keyword go unenforced
    definition: dict[str, Any] | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _schema_agrees(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("a schema goes with the type json_schema, and with no other")
        return self


class TextConfig(Lenient):
    format: TextFormat = TextFormat(type="text")


class ReasoningConfig(Lenient):
    """It has no `summary`, which is reported as ignored: a reply has the reasoning itself."""

    effort: Effort | None = None


class ResponsesBody(TranslatedBody):
    refused = Lenient.refused | {"messages", "moderation", "prompt"}
    own_names = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "structured_outputs": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: str | Annotated[Items[InputItem], Field(max_length=MOST_ITEMS)]
    instructions: str | None = None
    tools: Items[Annotated[FunctionTool | CustomTool | Namespace, ByType()]] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Annotated[ChosenTool | ChosenTools, ByType()] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include_reasoning: bool = True
    metadata: dict[str, str] | None = None
    truncation: Literal["disabled", "auto"] = "disabled"  # with either, an input that does not fit is refused
    # Only the values that change nothing are accepted for these.
    include: Items[str] = []
    top_logprobs: int = 0
    background: bool = False
    previous_response_id: Any = None
    conversation_id: Any = Field(None, alias="conversation")

    @field_validator("background", "previous_response_id", "conversation_id")
    @classmethod
    def _needs_no_state(cls, value: Any) -> Any:
        if value:
            raise ValueError(NOT_STORED)
        return value

    @field_validator("include", "top_logprobs")
    @classmethod
    def _needs_no_logprobs(cls, value: list[str] | int) -> list[str] | int:
        if "message.output_text.logprobs" in value if isinstance(value, list) else value:
            raise ValueError("log-probabilities come only from /v1/chat/completions and /v1/completions")
        return value

    def conversation(self) -> Conversation:
        conversation = Conversation()
        if self.instructions:
            conversation.add_content("system", [(text_part(self.instructions), "instructions")], "instructions")
        if isinstance(self.input, str):
            conversation.add_content("user", [(text_part(self.input), "input")], "input")
        else:
            for index, item in enumerate(self.input):
                item.add_to(conversation, f"input.{index}")
        return conversation

    def requests(self, base: str) -> list[Request]:
        for echoed in "metadata", "tools":
            check_size(getattr(self, echoed), echoed)
        messages = self.conversation().messages()
        if len(messages) > MOST_MESSAGES:
            raise RequestError(f"input makes more than {MOST_MESSAGES:,} messages", "input")
        offers = offers_of(self.tools)
        if len(offers) > MOST_TOOLS:
            raise RequestError(f"There are more than {MOST_TOOLS} tools, with those in namespaces", "tools")
        request = self._request(
            base,
            {"max_tokens": min(filter(None, (self.max_tokens, self.max_output_tokens)), default=None)},
            messages=messages,
            tools=[offer.for_chat() for offer in offers],
            tool_choice=self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort or self.reasoning_effort,
            chat_template_kwargs=self.chat_template_kwargs,
            mm_processor_kwargs=self.mm_processor_kwargs,
        )
        return [request]

    def _structures(self) -> list[Any]:
        given = self.text.format
        own: dict[str, list[Any]] = {
            "json_schema": [{"json": given.definition, "strict": given.strict is not False}],
            "json_object": [{"json_object": True}],
        }
        return [*super()._structures(), *own.get(given.type, ())]
