"""Renders a conversation with the model's chat template, into texts and the media parts between them."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from polyrank.errors import RequestError
from polyrank.multimodal.modality import Modality

# Arguments of transformers' renderer that are not variables of the template.
_RESERVED = frozenset({
    "conversation", "conversations", "messages", "chat_template", "tokenize", "padding", "truncation", "max_length",
    "return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs", "self",
})  # fmt: skip


@dataclass(frozen=True)
class MediaPart:
    modality: Modality
    content: Mapping[str, Any]
    path: str  # where it is in the request


class ChatTemplate:
    def __init__(self, tokenizer: Any, template: str | Mapping[str, str] | None, modalities: Sequence[Modality]):
        self._tokenizer = tokenizer
        self._template = template.get("default") if isinstance(template, Mapping) else template
        self._modalities = {kind: modality for modality in modalities for kind in modality.part_types}
        # A placeholder in a user's text goes through the template in disguise, so that it is not taken for media.
        self._disguises = {modality.placeholder: secrets.token_hex(16) for modality in modalities}
        self._placeholders = re.compile("|".join(map(re.escape, self._disguises)) or "(?!)")

    def render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> tuple[list[str], list[MediaPart]]:
        """There is one more text than there are media parts."""
        if not self._template:
            raise RequestError("This model has no chat template. Use completions, or pass --chat-template", "messages")
        if not messages:
            raise RequestError("messages is empty", "messages")
        if reserved := sorted(variables.keys() & _RESERVED):
            raise RequestError(f"chat_template_kwargs may not set {reserved[0]}", "chat_template_kwargs")
        media: list[MediaPart] = []
        conversation = [
            {**message, "content": self._content(message.get("content"), f"messages.{index}.content", media)}
            for index, message in enumerate(messages)
        ]
        try:
            text = self._tokenizer.apply_chat_template(
                conversation,
                chat_template=self._template,
                tokenize=False,
                **{"add_generation_prompt": True, **variables},
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from error
        if self._placeholders.findall(text) != [part.modality.placeholder for part in media]:
            raise RequestError("The chat template did not place each media item exactly once", "messages")
        texts = self._placeholders.split(text)
        for placeholder, disguise in self._disguises.items():
            texts = [each.replace(disguise, placeholder) for each in texts]
        return texts, media

    def _content(self, content: Any, path: str, media: list[MediaPart]) -> str | list[dict[str, str]]:
        """Templates of text models expect a string; those of multimodal models, a list of parts."""
        if isinstance(content, str):
            content = [{"type": "text", "text": content}]
        if not isinstance(content, Sequence) or not content:
            raise RequestError(f"{path} must be a string or a list of parts", path)
        parts = [self._part(part, f"{path}.{index}", media) for index, part in enumerate(content)]
        return parts if self._modalities else "\n".join(part["text"] for part in parts)

    def _part(self, part: Any, path: str, media: list[MediaPart]) -> dict[str, str]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", *self._modalities):
            known = ", ".join(["text", *self._modalities])
            raise RequestError(f"{path} has type {kind!r}; this model takes: {known}", path)
        # A client's `uuid` is only a hint for caches, and ours key on content.
        if unknown := sorted(name for name in part.keys() - {"type", kind, "uuid"} if part[name] is not None):
            raise RequestError(f"{path}.{unknown[0]}: this field is not supported", path)
        if kind in self._modalities:
            media.append(MediaPart(self._modalities[kind], part, path))
            return {"type": self._modalities[kind].name}
        if not isinstance(part.get("text"), str):
            raise RequestError(f"{path}.text must be a string", path)
        return {"type": "text", "text": self._placeholders.sub(lambda found: self._disguises[found[0]], part["text"])}
