"""How the base model, or an adapter with text files of its own, reads and writes."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from cachetools import LRUCache

from polyrank.core.chat import ChatTemplate
from polyrank.core.text import Codec
from polyrank.errors import ConfigError
from polyrank.lora import rendering
from polyrank.lora.own_text import TEMPLATE_SECONDS, OwnText, default_template
from polyrank.models.checkpoint import Checkpoint
from polyrank.sandbox import Sandbox

_TOKENIZERS = 8  # each takes up to a few hundred megabytes


@dataclass(frozen=True)
class Language:
    codec: Codec
    template: ChatTemplate
    start_token: str | None
    end_tokens: frozenset[int]
    defaults: Mapping[str, Any]


def _operator_s_template(setting: str) -> str:
    if "{" in setting:
        return setting
    try:
        with open(setting, encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat-template is neither a template nor a readable file: {error}") from error


class Languages:
    def __init__(self, checkpoint: Checkpoint, template: str | None, sandbox: Sandbox) -> None:
        self._checkpoint, self._text, self._sandbox = checkpoint, checkpoint.text, sandbox
        self._template = _operator_s_template(template) if template else default_template(self._text.template)
        self._lock = threading.Lock()
        self._codecs: LRUCache[str, Codec] = LRUCache(_TOKENIZERS)
        self.base = self._build(
            Codec(self._text.tokenizer.backend_tokenizer.to_str(), self._text.placeholders), OwnText()
        )

    def of(self, own: OwnText, read_tokenizer: Callable[[str], str]) -> Language:
        if not own.tokenizer:
            return self._build(self.base.codec, own)
        with self._lock:
            if own.tokenizer not in self._codecs:
                self._codecs[own.tokenizer] = Codec(read_tokenizer(own.tokenizer), self._text.placeholders)
            return self._build(self._codecs[own.tokenizer], own)

    def _build(self, codec: Codec, own: OwnText) -> Language:
        checkpoint, special = self._checkpoint, self._text.tokenizer.special_tokens_map | own.special_tokens
        render = partial(rendering.render, self._template) if self._template else None
        if own.template:
            render = partial(self._sandbox.call, rendering.render_within_limits, own.template, seconds=TEMPLATE_SECONDS)
        template = ChatTemplate(render, special, list(checkpoint.modalities.values()), checkpoint.family.string_content)
        defaults = {"temperature": 1.0, **self._text.defaults, **own.defaults}
        return Language(
            codec, template, special.get("bos_token"), self._text.end_tokens | set(own.end_tokens), defaults
        )
