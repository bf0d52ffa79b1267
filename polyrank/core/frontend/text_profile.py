"""How the base model, or an adapter with text files of its own, reads and writes."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from pydantic import ValidationError

from polyrank import hub
from polyrank.core.config import EngineConfig
from polyrank.core.frontend.chat_template import ChatTemplate
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.request import SamplingParams
from polyrank.errors import ConfigError, describe
from polyrank.lora import rendering
from polyrank.lora.own_text import SAMPLING_DEFAULTS, TEMPLATE_SECONDS, OwnText, default_template
from polyrank.models.checkpoint import Checkpoint
from polyrank.sandbox import Sandbox
from polyrank.structure.constraint import Grammars
from polyrank.structure.form import THINK, THOUGHT
from polyrank.structure.tools import ToolStyle

_TOKENIZERS = 8  # each takes up to a few hundred megabytes


@dataclass(frozen=True)
class TextProfile:
    codec: Tokenizer
    template: ChatTemplate
    start_token: str | None
    end_tokens: frozenset[int]
    defaults: Mapping[str, Any]
    grammars: Grammars
    tools: ToolStyle
    thinks: bool


def _operator_s_template(setting: str) -> str:
    if "{" in setting:
        return setting
    try:
        with open(setting, encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat-template is neither a template nor a readable file: {error}") from error


def _sampling_defaults(config: EngineConfig, own: Mapping[str, Any]) -> dict[str, Any]:
    if config.generation_config == "vllm":
        own = {}
    elif config.generation_config != "auto":
        if not (file := Path(config.generation_config) / "generation_config.json").is_file():
            raise ConfigError("--generation-config is auto, vllm, or a folder that has a generation_config.json")
        own = {name: value for name, value in hub.read_json(file, ConfigError).items() if name in SAMPLING_DEFAULTS}
    if unknown := config.override_generation_config.keys() - set(SAMPLING_DEFAULTS):
        raise ConfigError(f"--override-generation-config sets {', '.join(SAMPLING_DEFAULTS)}, but not {min(unknown)}")
    given = {name: value for name, value in {**own, **config.override_generation_config}.items() if value is not None}
    try:
        return SamplingParams.model_validate({"temperature": 1.0, **given}).model_dump(exclude_unset=True)
    except ValidationError as error:
        raise ConfigError(f"The generation config has a bad {describe(error)[0]}") from error


class TextProfiles:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, sandbox: Sandbox) -> None:
        self._checkpoint, self._text, self._sandbox, self._config = checkpoint, checkpoint.text, sandbox, config
        self._defaults, template = _sampling_defaults(config, self._text.defaults), config.chat_template
        self._grammars: LRUCache[tuple[Tokenizer, frozenset[int]], Grammars] = LRUCache(_TOKENIZERS)
        self._template = _operator_s_template(template) if template else default_template(self._text.template)
        self._lock, self._grammars_lock = threading.Lock(), threading.Lock()
        self._codecs: LRUCache[str, Tokenizer] = LRUCache(_TOKENIZERS)
        self.base = self._build(
            Tokenizer(self._text.tokenizer.backend_tokenizer.to_str(), self._text.placeholders), OwnText()
        )

    def of(self, own: OwnText, read_tokenizer: Callable[[str], str]) -> TextProfile:
        if not own.tokenizer:
            return self._build(self.base.codec, own)
        with self._lock:
            if own.tokenizer not in self._codecs:
                self._codecs[own.tokenizer] = Tokenizer(read_tokenizer(own.tokenizer), self._text.placeholders)
            return self._build(self._codecs[own.tokenizer], own)

    def _build(self, codec: Tokenizer, own: OwnText) -> TextProfile:
        checkpoint, special = self._checkpoint, self._text.tokenizer.special_tokens_map | own.special_tokens
        render = partial(rendering.render, self._template) if self._template else None
        if own.template:
            render = partial(self._sandbox.call, rendering.render_within_limits, own.template, seconds=TEMPLATE_SECONDS)
        template = ChatTemplate(render, special, list(checkpoint.modalities.values()), checkpoint.family.string_content)
        ends, source = self._text.end_tokens | set(own.end_tokens), own.template or self._template or ""
        parser = self._config.reasoning_parser
        with self._grammars_lock:
            grammars = self._grammars.setdefault((codec, ends), Grammars(codec.describe, ends))
        return TextProfile(
            codec,
            template,
            special.get("bos_token"),
            ends,
            {**self._defaults, **own.defaults},
            grammars,
            ToolStyle(source, self._config.tool_call_parser),
            thinks=THINK in source or THOUGHT in source if parser == "auto" else parser != "none",
        )
