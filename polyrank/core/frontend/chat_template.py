"""Renders a conversation with the model's chat template, into texts and the media parts between them."""

import re
import secrets
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from polyrank.errors import RequestError
from polyrank.multimodal.modality import Modality
from polyrank.sandbox import SandboxError
from polyrank.structure.formats.base import plain_text

Render = Callable[[Sequence[Mapping[str, Any]], Mapping[str, Any]], str]  # from a conversation and variables

# Arguments of transformers' renderer that are not variables of the template.
_RESERVED = frozenset({
    "conversation", "conversations", "messages", "chat_template", "tokenize", "padding", "truncation", "max_length",
    "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "self",
})  # fmt: skip


def checks_for_strings(source: str) -> bool:
    """Returns whether a template asks if a message's content is a string, and so takes strings as well as parts."""
    return bool(re.search(r"""content['"\])]{0,3} is (not )?string""", source))


@dataclass(frozen=True)
class MediaPart:
    modality: Modality
    content: Mapping[str, Any]
    path: str  # where it is in the request


class ChatTemplate:
    """Applies a chat template to messages that may hold media.

    A multimodal template gets a message's content as a list of parts. With `takes_strings`, content that is a string
    stays one, and the text of a system message or a tool result becomes one. With `string_content`, all content is one
    string, with the placeholders in it.
    """

    def __init__(
        self,
        render: Render | None,
        special_tokens: Mapping[str, Any],
        modalities: Sequence[Modality],
        string_content: bool,
        takes_strings: bool,
    ) -> None:
        self._render = render
        self._special_tokens = special_tokens
        self._string_content = string_content
        self._takes_strings = takes_strings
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

    def render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> tuple[list[str], list[MediaPart]]:
        """Returns the prompt's texts and the media parts between them. There is one more text than parts."""
        if not self._render:
            raise RequestError("This model has no chat template. Use completions, or pass --chat-template", "messages")
        if not messages:
            raise RequestError("messages is empty", "messages")
        if reserved := sorted(variables.keys() & _RESERVED):
            raise RequestError(f"chat_template_kwargs may not set {reserved[0]}", "chat_template_kwargs")
        media: list[MediaPart] = []
        conversation = [self._message(message, f"messages.{index}", media) for index, message in enumerate(messages)]
        try:
            text = self._render(conversation, {**self._special_tokens, "add_generation_prompt": True, **variables})
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, SandboxError) as error:
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from error
        placed = self._placeholders.findall(text)
        if sorted(placed) != sorted(part.modality.placeholder for part in media):
            raise RequestError("The chat template did not place each media item exactly once", "messages")
        queues = {
            placeholder: deque(part for part in media if part.modality.placeholder == placeholder)
            for placeholder in self._escapes
        }
        texts = self._placeholders.split(text)
        for placeholder, escape in self._escapes.items():
            texts = [segment.replace(escape, placeholder) for segment in texts]
        return texts, [queues[placeholder].popleft() for placeholder in placed]

    def _message(self, message: Mapping[str, Any], path: str, media: list[MediaPart]) -> dict[str, Any]:
        given = message.get("content")
        content = self._content(given, f"{path}.content", media)
        # Gemma 4's templates take a list for content even if its text is empty. Some of theirs and of Mistral's print a
        # system message's list, or a tool result's, as Python does.
        if self._takes_strings and (isinstance(given, str) or message.get("role") in ("system", "tool")):
            text = plain_text(content)
            content = content if text is None else text
        return {**message, "content": content}

    def _content(self, content: Any, path: str, media: list[MediaPart]) -> str | list[dict[str, str]]:
        """Converts a message's content: to a string for a text model, or to a list of parts for a multimodal one."""
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        if not isinstance(content, Sequence) or not content:
            raise RequestError(f"{path} must be a string or a list of parts", path)
        earlier = len(media)
        parts = [self._part(part, f"{path}.{index}", media) for index, part in enumerate(content)]
        if self._string_content:
            return self._flatten(parts, [part.modality for part in media[earlier:]], path)
        return parts if self._modalities else "\n".join(part["text"] for part in parts)

    @staticmethod
    def _flatten(parts: list[dict[str, str]], media: list[Modality], path: str) -> str:
        """Joins a message's parts into one string, with a placeholder for each media item.

        Markers in the text, such as <|image_1|>, say where the items go. In a message without items they are plain
        text.
        """
        placeholders = iter(modality.placeholder for modality in media)
        text = "".join(part["text"] if part["type"] == "text" else next(placeholders) for part in parts)
        for modality, items in Counter(media).items():
            if modality.marker and (markers := modality.marker.findall(text)):
                if len(markers) != items:
                    problem = f"{path} has {len(markers)} markers such as {markers[0][:40]}"
                    raise RequestError(f"{problem}, but {items} {modality.name} parts", path)
                text = modality.placeholder.join(modality.marker.split(text.replace(modality.placeholder, "")))
        return text

    def _part(self, part: Any, path: str, media: list[MediaPart]) -> dict[str, str]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", *self._modalities):
            known = ", ".join(["text", *self._modalities])
            raise RequestError(f"{path} has type {kind!r}; this model takes: {known}", path)
        # A client's `uuid` is only a caching hint. It is ignored, because the caches here key on content.
        if unknown := sorted(name for name in part.keys() - {"type", kind, "uuid"} if part[name] is not None):
            raise RequestError(f"{path}.{unknown[0]}: this field is not supported", path)
        if kind in self._modalities:
            media.append(MediaPart(self._modalities[kind], part, path))
            return {"type": self._modalities[kind].name}
        if not isinstance(part.get("text"), str):
            raise RequestError(f"{path}.text must be a string", path)
        return {"type": "text", "text": self._placeholders.sub(lambda found: self._escapes[found[0]], part["text"])}
