"""Text profiles: the tokenizer, chat template and defaults of the base model, or of an adapter with its own."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from pydantic import ValidationError

from polyrank import hub
from polyrank.core.config import EngineConfig
from polyrank.core.engine_core.client import CoreClient
from polyrank.core.frontend.chat_template import ChatTemplate, ContentForm, Render
from polyrank.core.frontend.control_tokens import ControlTokens
from polyrank.core.frontend.template_probe import Findings, SandboxedProbe, TemplateProbe
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.request import SamplingParams
from polyrank.errors import ConfigError, describe
from polyrank.lora import rendering
from polyrank.lora.own_text import SAMPLING_DEFAULTS, TEMPLATE_SECONDS, OwnText, default_template
from polyrank.models.checkpoint import Checkpoint
from polyrank.sandbox import Sandbox
from polyrank.structure.constraint import Grammars
from polyrank.structure.shared_index import SharedIndexGrammars
from polyrank.structure.style import ChatStyle

_TOKENIZERS = 8  # each takes up to a few hundred megabytes
_ANSWER_LENGTH = "max_new_tokens"


@dataclass(frozen=True)
class TextProfile:
    """Everything that turns one model's or adapter's requests into tokens, and its tokens into answers."""

    codec: Tokenizer
    template: ChatTemplate
    probe: TemplateProbe
    start_token: str | None
    end_tokens: frozenset[int]
    defaults: Mapping[str, Any]
    grammars: Grammars
    style: ChatStyle
    control_tokens: Callable[[], ControlTokens]  # finds them when they are first needed
    for_tools: "TextProfile | None" = None  # takes its place if the model has another template for requests with tools


def _read_template_option(setting: str) -> str:
    if "{" in setting:
        return setting
    try:
        with open(setting, encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat-template is neither a template nor a readable file: {error}") from error


def _operators_settings(config: EngineConfig) -> dict[str, Any]:
    """Returns what --generation-config's folder and --override-generation-config say."""
    known = (*SAMPLING_DEFAULTS, _ANSWER_LENGTH)
    fields = {}
    if config.generation_config not in ("auto", "vllm"):
        file = Path(config.generation_config) / "generation_config.json"
        if not file.is_file():
            raise ConfigError("--generation-config is auto, vllm, or a folder that has a generation_config.json")
        fields = {name: value for name, value in hub.read_json(file, ConfigError).items() if name in known}
    if unknown := config.override_generation_config.keys() - set(known):
        raise ConfigError(f"--override-generation-config sets {', '.join(known)}, but not {min(unknown)}")
    return fields | config.override_generation_config


def _sampling_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in settings.items() if value is not None}
    try:
        return SamplingParams.model_validate({"temperature": 1.0, **given}).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise ConfigError(f"The generation config has a bad {describe(error)[0]}") from error


def _answer_length(value: Any) -> int | None:
    if value is None or (type(value) is int and value > 0):
        return value
    raise ConfigError(f"The generation config has a bad {_ANSWER_LENGTH}: it must be a positive integer")


class TextProfiles:
    """Builds text profiles, and caches the tokenizers and grammar compilers that they share."""

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, sandbox: Sandbox, core: CoreClient) -> None:
        self._core = core
        self._checkpoint = checkpoint
        self._text = checkpoint.text
        self._sandbox = sandbox
        self._config = config
        settings = _operators_settings(config)
        self.answer_length = _answer_length(settings.pop(_ANSWER_LENGTH, None))  # for requests that give none
        own = self._text.defaults if config.generation_config == "auto" else {}
        self._defaults = _sampling_defaults({**own, **settings})
        template = config.chat_template
        self._grammars: LRUCache[tuple[Tokenizer, frozenset[int]], Grammars] = LRUCache(_TOKENIZERS)
        self._template = _read_template_option(template) if template else default_template(self._text.template)
        named = self._text.template
        self._tool_template = named.get("tool_use") if isinstance(named, dict) and not template else None
        self._findings = Findings()
        self._lock = threading.Lock()
        self._grammars_lock = threading.Lock()
        self._tokenizers: LRUCache[str, Tokenizer] = LRUCache(_TOKENIZERS)
        self._control_tokens = lru_cache(_TOKENIZERS)(ControlTokens)
        backend = self._text.tokenizer.backend_tokenizer
        # A processor of media encodes with the backend too, and changes its settings. A text model needs no copy.
        tokenizer = Tokenizer(backend.to_str() if checkpoint.modalities else backend, self._text.placeholders)
        self.base = self._build(tokenizer, OwnText(), None)

    def of(self, own: OwnText, read_tokenizer: Callable[[str], str]) -> TextProfile:
        if not own.tokenizer:
            return self._build(self.base.codec, own, self.base)
        with self._lock:
            if own.tokenizer not in self._tokenizers:
                source = read_tokenizer(own.tokenizer)
                self._tokenizers[own.tokenizer] = Tokenizer(source, self._text.placeholders, self.base.codec)
            return self._build(self._tokenizers[own.tokenizer], own, self.base)

    def _grammars_for(self, tokenizer: Tokenizer, ends: frozenset[int], base: TextProfile | None) -> Grammars:
        if base and (tokenizer, ends) == (base.codec, base.end_tokens):
            return base.grammars
        with self._grammars_lock:
            if (tokenizer, ends) not in self._grammars:
                self._grammars[tokenizer, ends] = self._new_grammars(tokenizer, ends, base)
            return self._grammars[tokenizer, ends]

    def _new_grammars(self, tokenizer: Tokenizer, ends: frozenset[int], base: TextProfile | None) -> Grammars:
        own = self._core.grammars(tokenizer.describe, ends)
        if not (base and base.end_tokens and ends >= base.end_tokens) or None in map(tokenizer.spelling, ends):
            return own
        changed = tokenizer.changed_special_tokens(base.codec)
        return own if changed is None else SharedIndexGrammars(base.grammars, own, changed, ends - base.end_tokens)

    def _build(self, tokenizer: Tokenizer, own: OwnText, base: TextProfile | None) -> TextProfile:
        profile = self._with_template(tokenizer, own, base, own.template or self._template or "")
        if own.template or not self._tool_template:
            return profile
        for_tools = self._with_template(tokenizer, own, base, self._tool_template)
        return replace(profile, for_tools=for_tools) if for_tools.style.knows_format else profile

    def _chat_template(
        self, source: str, is_own: bool, special: Mapping[str, Any]
    ) -> tuple[ChatTemplate, TemplateProbe]:
        render: Render = partial(rendering.render, source)
        if is_own:
            render = partial(self._sandbox.call, rendering.render_within_limits, source, seconds=TEMPLATE_SECONDS)

        def new_render() -> Render:
            return SandboxedProbe(self._sandbox, source, TEMPLATE_SECONDS) if is_own else render

        probe = TemplateProbe(
            source, {**special, **self._config.default_chat_template_kwargs}, new_render, self._findings
        )
        modalities = list(self._checkpoint.modalities.values())
        string_content = self._checkpoint.family.string_content
        unclear: list[ContentForm] = ["string", "openai"] if modalities else ["string"]
        setting = "auto" if is_own else self._config.chat_template_content_format
        if setting == "auto":
            forms = partial(probe.content_forms, unclear, "string" if string_content else None, forced=False)
        else:
            forms = partial(probe.content_forms, unclear, setting, forced=True)
        gap = "" if string_content else "\n"
        return ChatTemplate(render if source else None, special, modalities, cache(forms), gap), probe

    def _with_template(self, tokenizer: Tokenizer, own: OwnText, base: TextProfile | None, source: str) -> TextProfile:
        checkpoint = self._checkpoint
        special = self._text.tokenizer.special_tokens_map | own.special_tokens
        template, probe = self._chat_template(source, bool(own.template), special)
        style = ChatStyle(source, self._config.tool_call_parser, self._config.reasoning_parser)
        spelt = [tokenizer.encode(end, add_special_tokens=False) for end in style.ends]
        format_ends = {tokens[0] for tokens in spelt if len(tokens) == 1 and tokens[0] < checkpoint.vocabulary}
        ends = self._text.end_tokens | set(own.end_tokens) | format_ends
        return TextProfile(
            codec=tokenizer,
            template=template,
            probe=probe,
            start_token=special.get("bos_token"),
            end_tokens=ends,
            defaults={**self._defaults, **own.defaults},
            grammars=self._grammars_for(tokenizer, ends, base),
            style=style,
            control_tokens=partial(self._control_tokens, tokenizer, source, ends),
        )
