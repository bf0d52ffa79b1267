"""Turns a request's prompt or messages into tokens and media items. The slow parts run on worker threads."""

import asyncio
import contextlib
import hashlib
import itertools
import operator
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from polyrank.cancellation import checkpoint
from polyrank.core.config import EngineConfig
from polyrank.core.frontend.chat_template import MediaPart, TemplateRefusalError, check_characters
from polyrank.core.frontend.masking import Conversation, Mask, Rendering, render_conversation
from polyrank.core.frontend.text_profile import TextProfile
from polyrank.core.frontend.truncation import Truncation
from polyrank.core.request import Request
from polyrank.errors import ConfigError, ContextLengthError, RequestError
from polyrank.fairness import FairExecutor
from polyrank.fairness.pacing import Pacers
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.targets import projector_of, tower_of
from polyrank.models.checkpoint import Checkpoint
from polyrank.multimodal.item import MediaItem, Stage
from polyrank.multimodal.loader import MediaLoader, Requester
from polyrank.multimodal.modality import Processed, share_settings
from polyrank.structure.repairs import Repairs
from polyrank.tenants.scope import Scope

FETCHES_AT_ONCE = 8  # for one request, which may hold that many files of the largest size
_SLICE_CHARACTERS = 1 << 16
_USUAL_TOKEN_CHARACTERS = 4
_TOKENS_OF_A_CUT = 64  # more than cutting a text can add
_MARKER = "\ue000marker\ue000"


def _contains_message(text: str, message: Mapping[str, Any]) -> bool:
    content = message["content"]
    return (content if isinstance(content, str) else content[-1].get("text", "")).strip() in text


def check_tokens(tokens: Sequence[int], field: str, vocabulary: int) -> None:
    """Refuses token ids outside the vocabulary, since the kernels index with them unchecked."""
    for token in min(tokens, default=0), max(tokens, default=0):
        if not 0 <= token < vocabulary:
            raise RequestError(f"{field} has token {token}, outside the model's {vocabulary} tokens", field)


def _too_long(problem: str, field: str, tokens: int, room: int) -> ContextLengthError:
    return ContextLengthError(f"{problem}, but there is room for {room} before the answer", field, tokens, room)


def _check_no_bypass(part: MediaPart, plan: AdapterPlan) -> None:
    """Refuses a precomputed item that would skip a tower or projector which the request's adapters change."""
    kind = part.content["type"]
    name = part.modality.encoder
    stage = part.modality.precomputed.get(kind, Stage.INPUTS)
    for skipped in (tower_of(name), projector_of(name))[:stage]:
        if plan.acting_on(skipped).stack:
            raise RequestError(
                f"The {kind} at {part.path} would skip the {skipped.kind}, which an adapter of this request changes. "
                "Send the image, or an earlier stage of it",
                part.path,
            )


def _without_wrappers(texts: Sequence[str], parts: Sequence[MediaPart]) -> list[str]:
    """Removes the text that the template wrote around a placeholder, where the item's own tokens replace it."""
    texts = list(texts)
    for index, part in enumerate(parts):
        opening, closing = part.modality.wrapper or ("", "")
        if texts[index].endswith(opening) and texts[index + 1].startswith(closing):
            texts[index] = texts[index].removesuffix(opening)
            texts[index + 1] = texts[index + 1].removeprefix(closing)
    return texts


def extra_positions(items: Sequence[MediaItem]) -> int:
    """How many more positions than tokens the items take. M-RoPE may give a video one for each half second."""
    return sum(max(0, -item.positions.shift) for item in items)


@dataclass(frozen=True)
class RenderedPrompt:
    """A tokenised prompt whose media are known but not loaded yet.

    `texts` and `tokens` hold what lies around the media `parts`, so each has one more entry than `parts`.
    """

    request: Request
    text_profile: TextProfile
    longest: int  # the most tokens that the prompt may have
    texts: list[str]
    tokens: list[list[int]]
    parts: list[MediaPart]
    settings: Mapping[str, Mapping[str, Any]]
    system: Sequence[int] = ()  # the tokens of the leading system message, as the prompt should start
    mask: Mask | None = None  # which tokenises the texts, if typed control tokens stay text

    @property
    def modalities(self) -> set[str]:
        return {part.modality.name for part in self.parts}


class PromptBuilder:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, pacers: Pacers | None = None) -> None:
        self._config = config
        self.default_variables = config.default_chat_template_kwargs
        fetcher = None
        if checkpoint.modalities:
            from polyrank.multimodal.fetch import Fetcher  # here, since a text model needs no HTTP client

            fetcher = Fetcher(config.allowed_media_domains, config.allowed_local_media_path)
        self.media = MediaLoader(
            fetcher, int(config.mm_processor_cache_gb * 2**30), int(config.mm_decoding_gb * 2**30), pacers
        )
        self._modalities = checkpoint.modalities
        self._checkpoint = checkpoint
        self._family = checkpoint.family
        if unknown := sorted(config.limit_mm_per_prompt.keys() - {"image", "audio", "video", *self._modalities}):
            raise ConfigError(f"--limit-mm-per-prompt names {unknown[0]!r}, which is no kind of media")

    async def complete(
        self, rendered: RenderedPrompt, plan: AdapterPlan, scope: Scope, workers: FairExecutor
    ) -> tuple[list[int], tuple[MediaItem, ...]]:
        """Loads the media, and returns the whole prompt's tokens and its media items."""
        for part in rendered.parts:
            _check_no_bypass(part, plan)
        loaded = await self._load_all(rendered, scope) if rendered.parts else []
        around = rendered.tokens
        if any(item.lead or item.trail for _, item in loaded):
            trails = ["", *(item.trail for _, item in loaded)]
            leads = [*(item.lead for _, item in loaded), ""]
            texts = list(map("".join, zip(trails, rendered.texts, leads, strict=True)))
            around = await workers.run(
                scope.share,
                self._encode,
                texts,
                rendered.parts,
                rendered.request,
                rendered.text_profile,
                rendered.longest,
                rendered.mask,
            )
        if loaded:
            media_tokens = sum(len(item.tokens) for _, item in loaded)
            request = rendered.request
            around = self._truncated(
                around, rendered.texts, request, rendered.text_profile, rendered.longest, media_tokens
            )
        tokens = list(around[0])
        items = []
        for part, (digest, item), after in zip(rendered.parts, loaded, around[1:], strict=True):
            name = part.modality.name
            positions = replace(item.positions, start=len(tokens))
            variant = self._family.variant(name, rendered.modalities)
            items.append(MediaItem(name, digest, positions, item.data, variant=variant, shares=part.modality.shares))
            tokens += [*item.tokens, *after]
        self._check_length(len(tokens), rendered.longest, rendered.request)
        length = len(tokens) + extra_positions(items)
        if length > rendered.longest:
            problem = f"The prompt's videos last so long that it takes {length:,} positions"
            raise _too_long(problem, "messages", length, rendered.longest)
        if not tokens:
            raise RequestError("The prompt is empty", "prompt")
        return tokens, tuple(items)

    def render(
        self, request: Request, text_profile: TextProfile, longest: int, as_text: bool, scope: bytes
    ) -> RenderedPrompt:
        """Applies the chat template and tokenises, for a prompt of 1 to `longest` tokens. Call on a worker thread.

        With `as_text`, the control tokens that are typed in messages stay text. `scope` is the key of the request's.
        """
        if request.tools:
            text_profile = text_profile.for_tools or text_profile
        shares = share_settings(self._modalities.values(), request.mm_processor_kwargs)
        settings = {name: self._modalities[name].settings(own) for name, own in shares.items()}
        texts: list[str] = []
        parts: list[MediaPart] = []
        mask = None
        if request.messages is not None and request.prompt is None:
            messages, variables, texts, parts, mask = self._apply_template(request, text_profile, as_text, scope)
            request = replace(request, messages=messages, chat_template_kwargs=variables)
            self._check_counts(parts)
            texts = _without_wrappers(texts, parts)
            tokens = self._encode(texts, parts, request, text_profile, longest, mask)
        elif request.messages is not None or request.prompt is None or request.chat_template_kwargs or request.tools:
            raise RequestError("A request has either a prompt, or messages with their tools and chat_template_kwargs")
        elif request.reasoning_effort is not None:
            raise RequestError("reasoning_effort goes with messages, not with a prompt", "reasoning_effort")
        elif isinstance(request.prompt, str):
            check_characters(request.prompt, "prompt")
            tokens = self._encode([request.prompt], parts, request, text_profile, longest, None)
        else:
            tokens = [list(map(operator.index, request.prompt))]
        tokens = self._truncated(tokens, texts, request, text_profile, longest)
        self._check_length(sum(map(len, tokens)), longest, request)
        return RenderedPrompt(
            request=request,
            text_profile=text_profile,
            longest=longest,
            texts=texts,
            tokens=tokens,
            parts=parts,
            settings=settings,
            mask=mask,
        )

    def _apply_template(self, request: Request, text_profile: TextProfile, as_text: bool, scope: bytes) -> Rendering:
        """Renders the request's conversation, rearranged as far as the template needs to show all of it."""
        template = text_profile.template
        style = text_profile.style
        messages = template.read(request.messages or ())
        tools = request.tool_use.tools
        given = {**style.effort_variables(request.reasoning_effort), **request.chat_template_kwargs}
        variables = {**self.default_variables, **given}
        continues = bool(variables.get("continue_final_message"))
        control_tokens = text_profile.control_tokens() if as_text else None

        def conversation(repairs: Repairs, mask: Callable[[Any], Any]) -> Conversation:
            arranged, own_variables = style.conversation(style.history(messages, tools, mask), repairs, continues)
            masked = {name: mask(value) for name, value in given.items()}
            return arranged, {**self.default_variables, **masked, **own_variables}

        *first_choices, last_choice = text_profile.probe.choices(template, style, messages, tools, variables, scope)
        for repairs in first_choices:
            with contextlib.suppress(TemplateRefusalError):
                return render_conversation(template, partial(conversation, repairs), control_tokens)
        return render_conversation(template, partial(conversation, last_choice), control_tokens)

    def with_system(self, rendered: RenderedPrompt) -> RenderedPrompt:
        """Returns the prompt with `system` set to the tokens of its leading system message, if they can be found.

        The message is rendered alone. If the template folds it into the first turn, it is rendered before a user
        message that holds only a marker, and ends at the marker.
        """
        request = rendered.request
        render = rendered.text_profile.template.render
        text = rendered.texts[0] if rendered.texts else ""
        leading = list(itertools.takewhile(lambda message: message.get("role") == "system", request.messages or ()))
        variables = {**request.chat_template_kwargs, "add_generation_prompt": False, "continue_final_message": False}
        if not leading:
            return rendered
        for more in [], [{"role": "user", "content": _MARKER}]:
            with contextlib.suppress(RequestError):
                (head, *after_media), _ = render([*leading, *more], variables)
                head, marked, _ = head.partition(_MARKER)
                if (
                    not after_media
                    and bool(marked) == bool(more)
                    and text.startswith(head)
                    and _contains_message(head, leading[-1])
                ):
                    system = self._encode([head], [], request, rendered.text_profile, rendered.longest, rendered.mask)[
                        0
                    ]
                    return replace(rendered, system=system)
        return rendered

    def _check_counts(self, parts: Sequence[MediaPart]) -> None:
        counts: Counter[str] = Counter()
        for part in parts:
            name = part.modality.name
            if name not in self._checkpoint.usable_modalities:
                problem = f"this model was saved without its {part.modality.encoder} tower"
                raise RequestError(f"The {name} at {part.path} is refused: {problem}", part.path)
            counts[name] += 1
            limit = self._config.media_limit(name)
            if counts[name] > limit:
                problem = f"The {name} at {part.path} is one too many: --limit-mm-per-prompt allows {limit}"
                raise RequestError(problem, part.path)

    def _encode(
        self,
        texts: list[str],
        parts: Sequence[MediaPart],
        request: Request,
        text_profile: TextProfile,
        longest: int,
        mask: Mask | None,
    ) -> list[list[int]]:
        """Tokenises the texts around the media."""
        special = self._adds_special_tokens(texts, request, text_profile)
        truncation = Truncation.of(request, text_profile.codec, longest)
        if truncation:
            texts = truncation.shorten(texts)
        uncut = texts[1:] if truncation else texts
        self._check_length(sum(map(len, uncut)) // text_profile.codec.longest_token, longest, request)
        encode = (mask or text_profile.codec).encode
        self._check_length_by_slices(uncut, encode, longest, request)
        placeholders = [part.modality.placeholder for part in parts]
        return text_profile.codec.encode_around(texts, placeholders, special, encode)

    def _check_length_by_slices(
        self, texts: list[str], encode: Callable[[str, bool], list[int]], longest: int, request: Request
    ) -> None:
        """Refuses a text that is far too long before it is tokenised whole, which cannot be interrupted."""
        if sum(map(len, texts)) <= max(_SLICE_CHARACTERS, _USUAL_TOKEN_CHARACTERS * longest):
            return
        at_least = 0
        for text in texts:
            for start in range(0, len(text), _SLICE_CHARACTERS):
                checkpoint()
                tokens = encode(text[start : start + _SLICE_CHARACTERS], False)
                at_least += max(0, len(tokens) - _TOKENS_OF_A_CUT)
                self._check_length(at_least, longest, request)

    def _adds_special_tokens(self, texts: list[str], request: Request, text_profile: TextProfile) -> bool:
        """Returns whether the tokenizer adds its start token, which it does where transformers would have it do so.

        A text model's template writes the start token itself, while a multimodal processor's may leave it out.
        """
        if request.messages is None:
            return isinstance(request.prompt, str) and request.add_special_tokens is not False
        if request.add_special_tokens is not None:
            return request.add_special_tokens
        start = text_profile.start_token
        return bool(self._modalities) and not (start and texts[0].startswith(start))

    def _truncated(
        self,
        around: list[list[int]],
        texts: list[str],
        request: Request,
        text_profile: TextProfile,
        longest: int,
        media_tokens: int = 0,
    ) -> list[list[int]]:
        truncation = Truncation.of(request, text_profile.codec, longest)
        if not truncation:
            return around
        return truncation.cut(around, self._adds_special_tokens(texts, request, text_profile), media_tokens)

    @staticmethod
    def _check_length(at_least: int, longest: int, request: Request) -> None:
        if at_least > longest:
            field = "prompt" if request.messages is None else "messages"
            raise _too_long(f"The prompt has at least {at_least} tokens", field, at_least, longest)

    async def _load_all(self, rendered: RenderedPrompt, scope: Scope) -> list[tuple[bytes, Processed]]:
        """Fetches several items at once, but processes them in order, since a cache key covers the items before."""
        loaded = []
        length = 0
        prefix = hashlib.sha256(scope.public_key or b"")
        unfetched = iter(rendered.parts)
        fetches: deque[asyncio.Task[Any]] = deque()
        try:
            for part, before in zip(rendered.parts, rendered.tokens, strict=False):
                for later in itertools.islice(unfetched, FETCHES_AT_ONCE - len(fetches)):
                    fetches.append(self.media.fetch(later.modality, later.content))
                prefix.update(repr(before).encode())
                requester = Requester(scope.share, scope.owner, scope.key, scope.public_key and prefix.digest())
                settings = part.modality.item_settings(part.content, rendered.settings[part.modality.name])
                digest, item = await self._load(part, fetches[0], settings, requester)
                fetches.popleft()
                loaded.append((digest, item))
                prefix.update(digest)
                length += len(item.tokens)
                if length > rendered.longest:
                    problem = f"The {part.modality.name} at {part.path} brings the prompt's media to {length:,} tokens"
                    raise _too_long(problem, part.path, length, rendered.longest)
        finally:
            for fetch in fetches:
                fetch.cancel()
            await asyncio.gather(*fetches, return_exceptions=True)  # the first item's error is the one to report
        return loaded

    async def _load(
        self, part: MediaPart, fetch: asyncio.Task[Any], settings: Mapping[str, Any], requester: Requester
    ) -> tuple[bytes, Processed]:
        try:
            return await self.media.load(part.modality, part.content["type"], await fetch, settings, requester)
        except RequestError as error:
            raise RequestError(f"The {part.modality.name} at {part.path} was refused: {error}", part.path) from error
