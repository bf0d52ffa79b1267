"""From a request's prompt or messages to tokens and media items. The slow parts run on worker threads."""

import asyncio
import contextlib
import hashlib
import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polyrank.core.config import EngineConfig
from polyrank.core.frontend.chat_template import MediaPart
from polyrank.core.frontend.text_profile import TextProfile
from polyrank.core.request import Request
from polyrank.errors import ConfigError, RequestError
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.targets import projector_of, tower_of
from polyrank.models.checkpoint import Checkpoint
from polyrank.multimodal.fetch import Fetcher
from polyrank.multimodal.item import MediaItem, Stage
from polyrank.multimodal.loader import MediaLoader, Requester
from polyrank.multimodal.modality import Processed, share_settings
from polyrank.tenants.scope import Scope

_MARKER = "\ue000marker\ue000"


def _holds(text: str, message: Mapping[str, Any]) -> bool:
    content = message["content"]
    return (content if isinstance(content, str) else content[-1].get("text", "")).strip() in text


def check_tokens(tokens: Sequence[int], field: str, vocabulary: int) -> None:
    """Kernels index with these unchecked."""
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocabulary:
            raise RequestError(f"{field} has token {token}, outside the model's {vocabulary} tokens", field)


def _check_no_bypass(part: MediaPart, plan: AdapterPlan) -> None:
    kind, name = part.content["type"], part.modality.name
    stage = part.modality.precomputed.get(kind, Stage.INPUTS)
    for skipped in (tower_of(name), projector_of(name))[:stage]:
        if plan.acting_on(skipped).stack:
            raise RequestError(
                f"The {kind} at {part.path} would skip the {skipped.kind}, which an adapter of this request changes. "
                "Send the picture, or an earlier stage of it",
                part.path,
            )


@dataclass(frozen=True)
class RenderedPrompt:
    """A prompt whose media are known but not loaded. There is one more text, and list of tokens, than parts."""

    request: Request
    language: TextProfile
    longest: int
    texts: list[str]
    tokens: list[list[int]]
    parts: list[MediaPart]
    settings: Mapping[str, Mapping[str, Any]]
    system: Sequence[int] = ()  # the tokens of the leading system message, as the prompt should start

    @property
    def modalities(self) -> set[str]:
        return {part.modality.name for part in self.parts}


class PromptBuilder:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        fetcher = Fetcher(config.allowed_media_domains, config.allowed_local_media_path)
        self.media = MediaLoader(fetcher, int(config.mm_processor_cache_gb * 2**30))
        self._modalities, self._family = checkpoint.modalities, checkpoint.family
        if unknown := sorted(config.limit_mm_per_prompt.keys() - {"image", "audio", "video", *self._modalities}):
            raise ConfigError(f"--limit-mm-per-prompt names {unknown[0]!r}, which is no kind of media")

    async def complete(
        self, draft: RenderedPrompt, plan: AdapterPlan, scope: Scope
    ) -> tuple[list[int], tuple[MediaItem, ...]]:
        for part in draft.parts:
            _check_no_bypass(part, plan)
        loaded, length, prefix = [], 0, hashlib.sha256(scope.public_key or b"")
        for part, before in zip(draft.parts, draft.tokens, strict=False):
            prefix.update(repr(before).encode())
            requester = Requester(scope.share, scope.owner, scope.key, scope.public_key and prefix.digest())
            loaded.append(await self._load(part, draft.settings[part.modality.name], requester))
            prefix.update(loaded[-1][0])
            length += len(loaded[-1][1].tokens)
            if length > draft.longest:
                raise RequestError(
                    f"The {part.modality.name} at {part.path} brings the prompt's media to {length:,} tokens, but the "
                    f"model's maximum context length (--max-model-len) leaves room for {draft.longest:,}",
                    part.path,
                )
        around = draft.tokens
        if any(item.lead or item.trail for _, item in loaded):
            trails, leads = ["", *(item.trail for _, item in loaded)], [*(item.lead for _, item in loaded), ""]
            texts = list(map("".join, zip(trails, draft.texts, leads, strict=True)))
            around = await asyncio.to_thread(
                self._encode, texts, draft.parts, draft.request, draft.language, draft.longest
            )
        tokens, items = list(around[0]), []
        for part, (digest, item), after in zip(draft.parts, loaded, around[1:], strict=True):
            name, positions = part.modality.name, replace(item.positions, start=len(tokens))
            items.append(MediaItem(name, digest, positions, item.data, self._family.variant(name, draft.modalities)))
            tokens += [*item.tokens, *after]
        self._check_length(len(tokens), draft.longest, draft.request)
        if not tokens:
            raise RequestError("The prompt is empty", "prompt")
        return tokens, tuple(items)

    def draft(self, request: Request, language: TextProfile, longest: int) -> RenderedPrompt:
        """For a prompt of 1 to `longest` tokens. Call it on a worker thread."""
        shares = share_settings(self._modalities.values(), request.mm_processor_kwargs)
        settings = {name: self._modalities[name].settings(own) for name, own in shares.items()}
        texts: list[str] = []
        parts: list[MediaPart] = []
        if request.messages is not None and request.prompt is None:
            messages, variables = language.tools.conversation(request.messages, request.tool_use.tools)
            variables = {**self._config.default_chat_template_kwargs, **request.chat_template_kwargs, **variables}
            request = replace(request, messages=messages, chat_template_kwargs=variables)
            texts, parts = language.template.render(messages, variables)
            self._check_counts(parts)
            tokens = self._encode(texts, parts, request, language, longest)
        elif request.messages is not None or request.prompt is None or request.chat_template_kwargs or request.tools:
            raise RequestError("A request has either a prompt, or messages with their tools and chat_template_kwargs")
        elif isinstance(request.prompt, str):
            tokens = self._encode([request.prompt], parts, request, language, longest)
        else:
            tokens = [list(map(operator.index, request.prompt))]
        self._check_length(sum(map(len, tokens)), longest, request)
        return RenderedPrompt(request, language, longest, texts, tokens, parts, settings)

    def with_system(self, draft: RenderedPrompt) -> RenderedPrompt:
        """Finds where the leading system message ends: by rendering it alone, or where a template folds it into the
        first turn, by rendering it before a marker."""
        request, render, text = draft.request, draft.language.template.render, draft.texts[0] if draft.texts else ""
        leading = list(itertools.takewhile(lambda message: message.get("role") == "system", request.messages or ()))
        variables = {**request.chat_template_kwargs, "add_generation_prompt": False, "continue_final_message": False}
        for more in ([], [{"role": "user", "content": _MARKER}]) if leading else ():
            with contextlib.suppress(RequestError):
                (head, *after_media), _ = render([*leading, *more], variables)
                head, marked, _ = head.partition(_MARKER)
                if (
                    not after_media
                    and bool(marked) == bool(more)
                    and text.startswith(head)
                    and _holds(head, leading[-1])
                ):
                    return replace(draft, system=self._encode([head], [], request, draft.language, draft.longest)[0])
        return draft

    def _check_counts(self, parts: Sequence[MediaPart]) -> None:
        counts: Counter[str] = Counter()
        for part in parts:
            counts[name := part.modality.name] += 1
            if counts[name] > (limit := self._config.media_limit(name)):
                problem = f"The {name} at {part.path} is one too many: --limit-mm-per-prompt allows {limit}"
                raise RequestError(problem, part.path)

    def _encode(
        self, texts: list[str], parts: Sequence[MediaPart], request: Request, language: TextProfile, longest: int
    ) -> list[list[int]]:
        """As in transformers, a text model's template writes the start token, and a processor's may leave it out."""
        self._check_length(sum(map(len, texts)) // language.codec.longest_token, longest, request)
        started = not self._modalities or (language.start_token and texts[0].startswith(language.start_token))
        placeholders = [part.modality.placeholder for part in parts]
        special = request.add_special_tokens
        special = request.messages is None or not started if special is None else special
        return language.codec.encode_around(texts, placeholders, add_special_tokens=special)

    @staticmethod
    def _check_length(at_least: int, longest: int, request: Request) -> None:
        if at_least > longest:
            raise RequestError(
                f"The prompt has at least {at_least} tokens, but the model's maximum context length "
                f"(--max-model-len) leaves room for {longest} before the answer",
                "prompt" if request.messages is None else "messages",
            )

    async def _load(
        self, part: MediaPart, settings: Mapping[str, Any], requester: Requester
    ) -> tuple[bytes, Processed]:
        try:
            return await self.media.load(part.modality, part.content, settings, requester)
        except RequestError as error:
            raise RequestError(f"The {part.modality.name} at {part.path} was refused: {error}", part.path) from error
