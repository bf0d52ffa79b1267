"""Renders a conversation with the model's chat template, into texts and the media parts between them."""

import re
import secrets
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from polyrank.cancellation import checked
from polyrank.errors import RequestError
from polyrank.lora.rendering import TEMPLATE_ERRORS
from polyrank.multimodal.modality import Modality
from polyrank.sandbox import SandboxError
from polyrank.structure.formats.base import Message, Preamble
from polyrank.structure.repairs import PREAMBLE

Render = Callable[[Sequence[Message], Mapping[str, Any]], str]  # from a conversation and variables
ContentForm = Literal["string", "openai"]  # the second is a list of parts; the names are vLLM's
ContentForms = Mapping[str, Collection[ContentForm]]  # those that a template takes, by role

_LONGEST_CAUSE = 500
_NEAR_CHARACTERS = 128  # from the marker that starts a call to the call's name, at most

# Arguments of transformers' renderer that are not variables of the template.
_RESERVED = frozenset({
    "conversation", "conversations", "messages", "chat_template", "tokenize", "padding", "truncation", "max_length",
    "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "self",
})  # fmt: skip


class TemplateRefusalError(RequestError):
    """The template does not take a conversation as it is."""

    def __init__(self, cause: str) -> None:
        # The template may have written the cause, with half of a surrogate pair in it.
        cause = cause[:_LONGEST_CAUSE].encode(errors="backslashreplace").decode()
        super().__init__(f"The chat template refused these messages: {cause}", "messages")


@dataclass(frozen=True)
class MediaPart:
    modality: Modality
    content: Mapping[str, Any]
    path: str  # where it is in the request


def check_characters(text: str, field: str) -> None:
    """Refuses a prompt that no tokenizer can read."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        problem = f"The prompt has {text[error.start]!a}, which is only half of a surrogate pair"
        raise RequestError(problem, field) from None


class ChatTemplate:
    """Applies a chat template to messages that may hold media.

    A message's content stays a string or a list of parts if `forms` has that form for its role, and otherwise gets the
    other. In a string, `gap` separates neighbouring text parts, and media are their placeholders.
    """

    def __init__(
        self,
        render: Render | None,
        special_tokens: Mapping[str, Any],
        modalities: Sequence[Modality],
        forms: Callable[[], ContentForms],
        gap: str = "\n",
    ) -> None:
        self._render = render
        self._special_tokens = special_tokens
        self._forms = forms
        self._gap = gap
        self._modalities = {
            kind: modality for modality in modalities for kind in (*modality.part_types, *modality.precomputed)
        }
        # A placeholder in a user's text is swapped for a random string while the template runs, so that it is not taken
        # for media.
        self._escapes = {modality.placeholder: secrets.token_hex(16) for modality in modalities}
        self._placeholders = re.compile("|".join(map(re.escape, self._escapes)) or secrets.token_hex(16))

    @property
    def media_markers(self) -> set[re.Pattern[str]]:
        """What a message's text may hold to place its media."""
        return {modality.marker for modality in self._modalities.values() if modality.marker}

    def read(self, messages: Sequence[Message]) -> list[Message]:
        """Checks the messages' content, and makes a `MediaPart` of each media item.

        An item thus keeps its path in the request, however the messages are then rearranged.
        """
        return [
            {key: value for key, value in message.items() if value is not None}
            | {"content": self._read_content(message, f"messages.{index}.content")}
            for index, message in checked(enumerate(messages))
        ]

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], render: Render | None = None
    ) -> tuple[list[str], list[MediaPart]]:
        """Returns the prompt's texts and the media parts between them. There is one more text than parts.

        A probe brings its own `render`, which has other limits.
        """
        if not self._render:
            raise RequestError("This model has no chat template. Use completions, or pass --chat-template", "messages")
        if not messages:
            raise RequestError("messages is empty", "messages")
        if reserved := sorted(variables.keys() & _RESERVED):
            raise RequestError(f"chat_template_kwargs may not set {reserved[0]}", "chat_template_kwargs")
        forms = self._forms()
        media: list[MediaPart] = []
        preambles = _Preambles()
        conversation = [
            preambles.take(self._message(message, forms, media), self._escaped)
            for message in checked(self.read(messages))
        ]
        variables = {**self._special_tokens, "add_generation_prompt": True, **variables}
        try:
            text = preambles.insert((render or self._render)(conversation, variables))
        except (*TEMPLATE_ERRORS, SandboxError) as error:
            raise TemplateRefusalError(str(error)) from error
        check_characters(text, "messages")
        placed = self._placeholders.findall(text)
        if sorted(placed) != sorted(part.modality.placeholder for part in media):
            raise TemplateRefusalError("it did not place each media item exactly once")
        queues = {
            placeholder: deque(part for part in media if part.modality.placeholder == placeholder)
            for placeholder in self._escapes
        }
        texts = self._placeholders.split(text)
        for placeholder, escape in self._escapes.items():
            texts = [segment.replace(escape, placeholder) for segment in texts]
        return texts, [queues[placeholder].popleft() for placeholder in placed]

    def _read_content(self, message: Message, path: str) -> str | list[Any]:
        content = message.get("content")
        if isinstance(content, str):
            return content
        if not content and message.get("role") in ("assistant", "tool"):
            return ""
        if not isinstance(content, Sequence) or not content:
            raise RequestError(f"{path} must be a string or a list of parts", path)
        return [self._read_part(part, f"{path}.{index}") for index, part in checked(enumerate(content))]

    def _read_part(self, part: Any, path: str) -> MediaPart | dict[str, str]:
        if isinstance(part, MediaPart):
            return part
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", *self._modalities):
            known = ", ".join(["text", *self._modalities])
            raise RequestError(f"{path} has type {kind!r}; this model takes: {known}", path)
        # A client's `uuid` is only a caching hint. It is ignored, because the caches here key on content.
        if unknown := sorted(name for name in part.keys() - {"type", kind, "uuid"} if part[name] is not None):
            raise RequestError(f"{path}.{unknown[0]}: this field is not supported", path)
        if kind in self._modalities:
            return MediaPart(self._modalities[kind], part, path)
        if not isinstance(part.get("text"), str):
            raise RequestError(f"{path}.text must be a string", path)
        return {"type": "text", "text": part["text"]}

    def _escaped(self, text: str) -> str:
        return self._placeholders.sub(lambda found: self._escapes[found[0]], text) if self._escapes else text

    def _message(self, message: Message, forms: ContentForms, media: list[MediaPart]) -> Message:
        """Returns a message with its content in a form that the template takes, and adds its items to `media`."""
        content = message["content"]
        taken = forms.get(message.get("role", ""), forms["user"])
        if isinstance(content, str):
            text = self._escaped(content)
            return {**message, "content": text if "string" in taken else [{"type": "text", "text": text}]}
        pieces = [part if isinstance(part, MediaPart) else self._escaped(part["text"]) for part in content]
        media += [piece for piece in pieces if isinstance(piece, MediaPart)]
        if "openai" not in taken:
            return {**message, "content": self._as_string(pieces)}
        parts = [
            {"type": "text", "text": piece} if isinstance(piece, str) else {"type": piece.modality.name}
            for piece in pieces
        ]
        return {**message, "content": parts}

    def _as_string(self, pieces: Sequence[str | MediaPart]) -> str:
        """Joins a message's parts, with a placeholder for each media item.

        Markers in the text, such as <|image_1|>, say where the items go. In a message without items they are plain
        text.
        """
        strings = []
        for before, piece in zip([None, *pieces], pieces, strict=False):
            if isinstance(piece, MediaPart):
                strings.append(piece.modality.placeholder.join(piece.modality.delimiters))
            else:
                strings += [self._gap, piece] if isinstance(before, str) else [piece]
        text = "".join(strings)
        media = [piece for piece in pieces if isinstance(piece, MediaPart)]
        for modality, items in Counter(part.modality for part in media).items():
            if modality.marker and (markers := modality.marker.findall(text)):
                if len(markers) != items:
                    path = media[0].path.rpartition(".")[0]
                    problem = f"{path} has {len(markers)} markers such as {markers[0][:40]}"
                    raise RequestError(f"{problem}, but {items} {modality.name} parts", path)
                text = modality.placeholder.join(modality.marker.split(text.replace(modality.placeholder, "")))
        return text


class _Preambles:
    """Puts the text that came with calls before them in the prompt, where a template has no place for it.

    While the template runs, the name of such a call starts with a tag, by which the call is found afterwards.
    """

    def __init__(self) -> None:
        self._tag = secrets.token_hex(16)
        self._waiting: dict[str, Preamble] = {}

    def take(self, message: Message, escaped: Callable[[str], str]) -> Message:
        first, *others = message.get("tool_calls") or [{}]
        preamble = first.get(PREAMBLE)
        if not isinstance(preamble, Preamble):
            return message
        number = f"{len(self._waiting):08}"
        self._waiting[number] = Preamble(escaped(preamble.text), preamble.marker)
        call = {key: value for key, value in first.items() if key != PREAMBLE}
        call["function"] = {**call["function"], "name": f"{self._tag}{number}{call['function']['name']}"}
        return {**message, "tool_calls": [call, *others]}

    def insert(self, prompt: str) -> str:
        if not self._waiting:
            return prompt
        *pieces, end = re.split(rf"{self._tag}(\d{{8}})", prompt)
        written = []
        for before, number in zip(pieces[::2], pieces[1::2], strict=True):
            if preamble := self._waiting.pop(number, None):  # a template may repeat the name in the call's result
                start = before.rfind(preamble.marker, max(0, len(before) - _NEAR_CHARACTERS))
                if start < 0:
                    raise TemplateRefusalError("it has no place for the text that came with a call")
                before = before[:start] + preamble.text + before[start:]
            written.append(before)
        return "".join([*written, end])
