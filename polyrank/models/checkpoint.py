"""Opens a model by hub id or folder: its settings first, and its weights only once they are known to be of use."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from polyrank import hub
from polyrank.errors import ConfigError
from polyrank.kernels.interface import Kernels
from polyrank.lora.targets import Target
from polyrank.models import idefics3
from polyrank.models.decoder import Decoder
from polyrank.models.encoder import Encoder
from polyrank.models.family import DIALECTS, Family
from polyrank.models.rope import check_rope, longest_sequence
from polyrank.models.weights import Weights, fetch_weights

FAMILIES = {**dict.fromkeys(DIALECTS, Family()), "idefics3": idefics3.FAMILY}

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    encoders: Mapping[str, Encoder]
    targets: tuple[Target, ...]


def _family_of(fields: Mapping[str, Any]) -> Family:
    kind, architectures = fields.get("model_type"), fields.get("architectures") or []
    generates = all(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in architectures)
    if kind not in FAMILIES or not generates:
        raise ConfigError(
            f"The architecture {', '.join(architectures) or kind} (model type {kind!r}) is not supported. "
            f"Polyrank serves generative models of these types: {', '.join(FAMILIES)}"
        )
    if quantisation := fields.get("quantization_config"):
        raise ConfigError(f"Quantised checkpoints ({quantisation.get('quant_method')}) are not supported")
    return FAMILIES[kind]


class Checkpoint:
    def __init__(self, source: str, revision: str | None = None, tokenizer: str | None = None) -> None:
        self._source, self._revision = source, revision
        config = hub.fetch(source, revision, ["config.json"], ConfigError) / "config.json"
        self._family = _family_of(hub.read_json(config, ConfigError))
        self._folder = hub.fetch(source, revision, _SMALL_FILES, ConfigError)
        try:
            self._load_settings(hub.fetch(tokenizer, None, _SMALL_FILES, ConfigError) if tokenizer else None)
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(f"The config, tokenizer or processor of {source} cannot be loaded: {error}") from error
        if self._text.model_type not in DIALECTS:
            raise ConfigError(f"The text model type {self._text.model_type!r} is not supported")
        if self._text.hidden_act != "silu":
            raise ConfigError(f"The activation {self._text.hidden_act!r} is not supported")
        check_rope(self._text)

    def _load_settings(self, tokenizer: Path | None) -> None:
        self._config = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        self._text = self._config.get_text_config()
        generation = self._folder / "generation_config.json"
        self.generation = hub.read_json(generation, ConfigError) if generation.is_file() else {}
        processor = None
        if self._family.plugins:
            processor = AutoProcessor.from_pretrained(self._folder, trust_remote_code=False)
        if processor and not tokenizer:
            self.tokenizer = processor.tokenizer
        else:
            self.tokenizer = AutoTokenizer.from_pretrained(tokenizer or self._folder, trust_remote_code=False)
        self.chat_template = (processor and processor.chat_template) or self.tokenizer.chat_template
        self.modalities = {name: plugin.modality(processor) for name, plugin in self._family.plugins.items()}

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self._config.dtype or self._text.dtype or torch.float32
        return dtype

    @property
    def vocabulary(self) -> int:
        return int(self._text.vocab_size)

    @property
    def longest_sequence(self) -> int:
        return longest_sequence(self._text)

    @property
    def end_tokens(self) -> frozenset[int]:
        """Those that transformers stops on, and the tokenizer's own, which chat fine-tunes often set alone."""
        tokens = self.generation.get("eos_token_id", self._text.eos_token_id)
        listed = tokens if isinstance(tokens, list) else [tokens]
        return frozenset(token for token in [*listed, self.tokenizer.eos_token_id] if token in range(self.vocabulary))

    def load(self, kernels: Kernels, length: int) -> Model:
        """Download the weights and put them on the device, for sequences of up to `length` tokens."""
        weights = Weights(fetch_weights(self._source, self._revision, self._folder), kernels)
        tied = getattr(self._config, "tie_word_embeddings", False)
        dialect = DIALECTS[self._text.model_type]
        decoder = Decoder(self._text, dialect, weights, self._family.decoder_path, tied, length)
        encoders = {name: plugin.encoder(self._config, weights) for name, plugin in self._family.plugins.items()}
        weights.finish()
        return Model(decoder, encoders, tuple(weights.targets))
