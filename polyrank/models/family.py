"""What a family of checkpoints has to say about itself."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
import transformers

from polyrank.errors import ConfigError
from polyrank.layers.block import Layer
from polyrank.lora.decoder_paths import in_decoder
from polyrank.lora.layout import Layout
from polyrank.lora.peft.base import Base, Readers
from polyrank.lora.weights import LoraWeights
from polyrank.models import rope
from polyrank.models.decoder import Decoder, OuterLayers
from polyrank.models.deferred_imports import deferring_validators, import_models_package
from polyrank.models.dialect import DIALECTS, Dialect, check_decoder
from polyrank.models.encoder import Encoder
from polyrank.models.layer_loader import LayerLoader
from polyrank.models.model import Model
from polyrank.models.placement import Placement
from polyrank.models.quantization.experts import is_fused_experts
from polyrank.models.weights import Weights
from polyrank.multimodal.modality import Modality

import_models_package()

# Takes a function from token ids to the right logits. Says how the loaded model differs, or returns None.
Comparison = Callable[[Callable[[torch.Tensor], torch.Tensor]], str | None]


_LARGE_MATRIX = re.compile(r"(_proj|\.in_proj_(qkvz?|z)|\.w[123])\.weight$")


class Files(Protocol):
    """The files of a checkpoint."""

    def fetch(self, patterns: Sequence[str]) -> Path: ...

    def base(self) -> Base: ...


@dataclass(frozen=True)
class Plugin:
    """One modality of a family: its half in the front end, and its half on the device."""

    modality: Callable[[Any, Any], Modality]  # from transformers' processor and config
    encoder: Callable[[Any, Weights], Encoder] | None = None  # from the config; None if the modality `shares` one


class Family:
    """Describes the checkpoints of one `model_type`. This is a text model like Llama; subclasses say what differs."""

    description: ClassVar[str] = "a native family"  # for the log
    decoder_path: ClassVar[str] = "model"
    decoder_class: ClassVar[type[Decoder]] = Decoder
    unused_prefixes: ClassVar[tuple[str, ...]] = ()  # of tensors that its checkpoints hold and transformers ignores
    plugins: ClassVar[Mapping[str, Plugin]] = {}
    # By modality: where its tower's tensors are, and then any others that are of no use without the tower.
    tower_paths: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    # Patterns and replacements that turn the paths in checkpoints and adapters into those of today's transformers.
    renames: ClassVar[Sequence[tuple[str, str]]] = ()
    string_content: ClassVar[bool] = False  # a message is one string, placeholders included, if the template allows
    end_tokens: ClassVar[Sequence[str]] = ()  # that end a turn even where the configs do not say so

    def rename(self, path: str) -> str:
        for pattern, replacement in self.renames:
            path = re.sub(pattern, replacement, path)
        return in_decoder(path, self.decoder_path) if self.decoder_path else path

    def table_paths(self) -> tuple[str, str] | None:
        """The modules of the embedding and the LM head, or None if the model has no head."""
        return f"{self.decoder_path}.embed_tokens", "lm_head"

    def missing_towers(self, names: Collection[str]) -> list[str]:
        """The modalities whose towers have none of these tensors."""
        paths = self.tower_paths.items()
        return [modality for modality, (tower, *_) in paths if not any(name.startswith(tower) for name in names)]

    def config(self, folder: Path) -> Any:
        with deferring_validators():
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def tokenizer(self, folder: Path) -> Any:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def processor(self, folder: Path) -> Any:
        from transformers import AutoProcessor  # here, since it takes seconds to import and text models need none

        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    def plugins_for(self, config: Any) -> Mapping[str, Plugin]:
        """Those of `plugins` whose towers this checkpoint has."""
        return self.plugins

    def dialect(self, text_config: Any) -> Dialect | None:
        return DIALECTS.get(text_config.model_type)

    def check(self, config: Any) -> None:
        """Raises a `ConfigError` if the model cannot be served. `config` is the whole checkpoint's."""
        text_config = config.get_text_config()
        if not self.dialect(text_config):
            raise ConfigError(f"The text model type {text_config.model_type!r} is not supported")
        check_decoder(text_config)
        rope.check_rope(text_config)

    def with_tied_tensors(self, readers: Readers) -> Readers:
        """Adds the tensors that a checkpoint leaves out because they equal others. A tied head needs no mention."""
        return readers

    def longest_sequence(self, config: Any) -> int:
        """The model's context length. Here and below, `config` is the text model's."""
        return rope.longest_sequence(config)

    def check_placement(self, config: Any, placement: Placement) -> None:
        """Raises a `ConfigError` if the model cannot be sharded in this way."""
        placement.check(config)

    def is_quantised_at_load(self, name: str) -> bool:
        """Whether --quantization applies to this tensor."""
        is_large = is_fused_experts(name) or bool(_LARGE_MATRIX.search(name))
        return is_large and name.startswith(f"{self.decoder_path}.layers.")

    def has_transposed_experts(self, config: Any, name: str, shape: torch.Size) -> bool:
        """Whether the checkpoint has this tensor of all a layer's experts as [experts, inputs, outputs]."""
        return bool(shape[2 if name.endswith("gate_up_proj") else 1] != config.hidden_size)

    def outer_layers(self, config: Any) -> OuterLayers:
        """What the decoder does before its first layer and after its last."""
        return OuterLayers()

    def load_model(
        self, config: Any, weights: Weights, *, tied: bool, length: int, added_tokens: int, placement: Placement
    ) -> Model:
        """Loads one rank's shard of the language model."""
        dialect = self.dialect(config)
        assert dialect
        weights.discard(lambda name: name.startswith(self.unused_prefixes))
        return self.decoder_class(
            config,
            dialect,
            weights,
            path=self.decoder_path,
            tied=tied,
            length=length,
            added_tokens=added_tokens,
            placement=placement,
            build_layer=self.layer,
            outer=self.outer_layers(config),
        )

    def check_loaded(self, files: Files, dtype: torch.dtype, compare: Comparison) -> None:
        """May hold the loaded model against an oracle, and raise a `ConfigError`. A native family has tests instead."""

    def layer(self, loader: LayerLoader) -> Layer:
        """Composes one decoder layer from blocks."""
        return loader.layer_from_dialect()

    def built_in_adapters(self, weights: Weights, layout: Layout, files: Files) -> dict[str, LoraWeights]:
        """The adapters that are part of the checkpoint, by modality."""
        return {}

    def adapted_modalities(self, present: Collection[str]) -> Sequence[str]:
        """The modalities whose adapters act on a request that has these kinds of media."""
        return sorted(present)

    def variant(self, modality: str, present: Collection[str]) -> str:
        """Which projector an item takes in such a request."""
        return ""
