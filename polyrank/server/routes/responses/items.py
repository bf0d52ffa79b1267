"""The items of a Responses request's `input`. Each adds itself to a conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from polyrank.errors import RequestError
from polyrank.server.fields import Lenient
from polyrank.server.routes.responses.tools import CUSTOM_ARGUMENT, function_name
from polyrank.server.schemas import Items
from polyrank.server.translation import ByType, Conversation, Json, Placed, text_part

NOT_STORED = "Responses are not stored. Send the earlier items in `input`, as most clients do with `store: false`"
ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}  # of the items in a reply


class TextContent(Lenient):
    type: Literal["input_text", "output_text"]
    text: str
    # A reply has these, or OpenAI's client adds them to it.
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None

    def part(self) -> Json:
        return text_part(self.text)


class RefusalContent(Lenient):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> Json:
        return text_part(self.refusal)


class ImageContent(Lenient):
    refused = frozenset({"file_id"})

    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    def part(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url, "detail": self.detail}}


class AudioContent(Lenient):
    type: Literal["input_audio"]
    input_audio: dict[str, Any]

    def part(self) -> Json:
        return {"type": "input_audio", "input_audio": self.input_audio}


Content = Annotated[TextContent | RefusalContent | ImageContent | AudioContent, ByType()]


def _parts(content: str | Sequence[Content], path: str) -> list[Placed]:
    if isinstance(content, str):
        return [(text_part(content), path)]
    return [(piece.part(), f"{path}.{index}") for index, piece in enumerate(content)]


class _Item(Lenient):
    id: str | None = None
    status: str | None = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Content]

    def add_to(self, conversation: Conversation, path: str) -> None:
        role = "system" if self.role == "developer" else self.role
        conversation.add_content(role, _parts(self.content, f"{path}.content"), path)


class ReasoningText(Lenient):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: Items[ReasoningText] = []
    summary: Items[ReasoningText] = []

    def add_to(self, conversation: Conversation, path: str) -> None:
        for piece in self.content or self.summary:
            conversation.add_thought(piece.text, path)


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str
    parsed_arguments: Any = None  # OpenAI's client adds it to a reply

    def add_to(self, conversation: Conversation, path: str) -> None:
        name = function_name(self.name, self.namespace)
        conversation.add_call(self.call_id, name, self.arguments, f"{path}.arguments")


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str

    def add_to(self, conversation: Conversation, path: str) -> None:
        name = function_name(self.name, self.namespace)
        conversation.add_call(self.call_id, name, {CUSTOM_ARGUMENT: self.input}, path)


class CallOutputItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Items[Content]

    def add_to(self, conversation: Conversation, path: str) -> None:
        conversation.add_result(self.call_id, _parts(self.output, f"{path}.output"), path)


class ItemReference(_Item):
    type: Literal["item_reference"]

    def add_to(self, conversation: Conversation, path: str) -> None:
        # Vercel's SDK refers to reasoning in every tool loop. A conversation is whole without it, so it is left out.
        if not (self.id or "").startswith(f"{ID_PREFIXES['reasoning']}_"):
            raise RequestError(f"{path} is an item_reference. {NOT_STORED}", path)


InputItem = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem | ItemReference, ByType("message")
]
