"""From a request's prompt or messages to tokens and media items. The slow parts run on worker threads."""

import asyncio
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from polyrank.core.chat import ChatTemplate, MediaPart
from polyrank.core.config import EngineConfig
from polyrank.core.request import Request
from polyrank.core.text import Codec
from polyrank.errors import ConfigError, RequestError
from polyrank.models.checkpoint import Checkpoint
from polyrank.multimodal.fetch import Fetcher
from polyrank.multimodal.item import MediaItem, Positions
from polyrank.multimodal.loader import MediaLoader
from polyrank.multimodal.modality import Processed
from polyrank.tenants.scope import Scope

_USUAL_MEDIA_LIMIT = 16


def _chat_template(setting: str) -> str:
    if "{" in setting:
        return setting
    try:
        with open(setting, encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat-template is neither a template nor a readable file: {error}") from error


class PromptBuilder:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        modalities = list(checkpoint.modalities.values())
        template = _chat_template(config.chat_template) if config.chat_template else checkpoint.chat_template
        self.codec = Codec(checkpoint.tokenizer, {modality.placeholder for modality in modalities})
        self._template = ChatTemplate(checkpoint.tokenizer, template, modalities)
        self._config = config
        self._vocabulary = checkpoint.vocabulary
        fetcher = Fetcher(config.allowed_media_domains, config.allowed_local_media_path)
        self.media = MediaLoader(fetcher, int(config.mm_processor_cache_gb * 2**30))
        self._modalities = modalities
        if unknown := sorted(config.limit_mm_per_prompt.keys() - {"image", "audio", "video"}):
            raise ConfigError(f"--limit-mm-per-prompt names {unknown[0]!r}, which is no kind of media")
        try:
            self._settings({})
        except RequestError as error:
            raise ConfigError(str(error)) from error

    async def build(self, request: Request, scope: Scope, longest: int) -> tuple[list[int], tuple[MediaItem, ...]]:
        """A prompt of 1 to `longest` tokens."""
        settings = self._settings(request.mm_processor_kwargs)
        texts, parts = await asyncio.to_thread(self._tokenise, request, longest)
        for name, count in Counter(part.modality.name for part in parts).items():
            if count > (limit := self._config.limit_mm_per_prompt.get(name, _USUAL_MEDIA_LIMIT)):
                raise RequestError(f"The request has {count} {name}s; --limit-mm-per-prompt allows {limit}", "messages")
        tokens, items = texts[0], []
        for part, text in zip(parts, texts[1:], strict=True):
            digest, processed = await self._load(part, settings[part.modality.name], scope)
            items.append(MediaItem(part.modality.name, digest, Positions(len(tokens), processed.mask), processed.data))
            tokens += [*processed.tokens, *text]
            self._check_length(len(tokens), longest, request)
        if not tokens:
            raise RequestError("The prompt is empty", "prompt")
        return tokens, tuple(items)

    def check_tokens(self, tokens: Sequence[int], field: str) -> None:
        """Kernels index with these unchecked."""
        for token in min(tokens, default=0), max(tokens, default=0):
            if not 0 <= token < self._vocabulary:
                raise RequestError(f"{field} has token {token}, outside the model's {self._vocabulary} tokens", field)

    def _settings(self, overrides: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        overrides = {**self._config.mm_processor_kwargs, **overrides}
        if overrides and not self._modalities:
            raise RequestError("mm_processor_kwargs is set, but this model takes only text", "mm_processor_kwargs")
        return {modality.name: modality.settings(overrides) for modality in self._modalities}

    def _tokenise(self, request: Request, longest: int) -> tuple[list[list[int]], list[MediaPart]]:
        parts: list[MediaPart] = []
        if request.messages is not None and request.prompt is None:
            texts, parts = self._template.render(request.messages, request.chat_template_kwargs)
            tokens = self._encode(texts, request, longest)
        elif request.messages is not None or request.prompt is None or request.chat_template_kwargs:
            raise RequestError("A request has either a prompt, or messages and their chat_template_kwargs")
        elif isinstance(request.prompt, str):
            tokens = self._encode([request.prompt], request, longest)
        else:
            tokens = [list(map(operator.index, request.prompt))]
        self._check_length(sum(map(len, tokens)), longest, request)
        for each in tokens:
            self.check_tokens(each, "prompt")
        return tokens, parts

    def _encode(self, texts: list[str], request: Request, longest: int) -> list[list[int]]:
        self._check_length(sum(map(len, texts)) // self.codec.longest_token, longest, request)
        return [self.codec.encode(text, add_special_tokens=request.messages is None) for text in texts]

    @staticmethod
    def _check_length(at_least: int, longest: int, request: Request) -> None:
        if at_least > longest:
            raise RequestError(
                f"The prompt has at least {at_least} tokens, but the model's maximum context length "
                f"(--max-model-len) leaves room for {longest} before the answer",
                "prompt" if request.messages is None else "messages",
            )

    async def _load(self, part: MediaPart, settings: Mapping[str, Any], scope: Scope) -> tuple[bytes, Processed]:
        try:
            return await self.media.load(part.modality, part.content, settings, scope.key)
        except RequestError as error:
            raise RequestError(f"The {part.modality.name} at {part.path} was refused: {error}", part.path) from error
