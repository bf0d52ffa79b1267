"""What a family of checkpoints has to say about itself."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from polyrank.layers.block import Layer
from polyrank.lora.layout import Layout
from polyrank.lora.peft.base import Base
from polyrank.lora.weights import LoraWeights
from polyrank.models.dialect import DIALECTS, Dialect
from polyrank.models.encoder import Encoder
from polyrank.models.layer_loader import LayerLoader
from polyrank.models.weights import Weights
from polyrank.multimodal.modality import Modality


class Files(Protocol):
    """Of a checkpoint."""

    def fetch(self, patterns: Sequence[str]) -> Path: ...

    def base(self) -> Base: ...


@dataclass(frozen=True)
class Plugin:
    """One modality of a family: its half in the front end, and its half on the device."""

    modality: Callable[[Any, Any], Modality]  # from transformers' processor and config
    encoder: Callable[[Any, Weights], Encoder]  # from the config


class Family:
    """As it stands, this is a text model that transformers can open. Subclasses say what differs."""

    decoder_path: ClassVar[str] = "model"
    plugins: ClassVar[Mapping[str, Plugin]] = {}
    # Patterns and replacements that turn the paths in checkpoints and adapters into those of today's transformers.
    renames: ClassVar[Sequence[tuple[str, str]]] = ()
    string_content: ClassVar[bool] = False  # its chat template takes a message as a string, placeholders included
    end_tokens: ClassVar[Sequence[str]] = ()  # that end a turn even where the configs do not say so

    def rename(self, path: str) -> str:
        for pattern, replacement in self.renames:
            path = re.sub(pattern, replacement, path)
        return path

    def config(self, folder: Path) -> Any:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def tokenizer(self, folder: Path) -> Any:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def processor(self, folder: Path) -> Any:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    def dialect(self, text_config: Any) -> Dialect | None:
        return DIALECTS.get(text_config.model_type)

    def layer(self, loader: LayerLoader) -> Layer:
        """Composes one decoder layer from blocks."""
        return loader.layer_from_dialect()

    def built_in_adapters(self, weights: Weights, layout: Layout, files: Files) -> dict[str, LoraWeights]:
        """By modality: adapters that are part of the checkpoint."""
        return {}

    def adapted_modalities(self, present: Collection[str]) -> Sequence[str]:
        """Whose adapters act on a request that has these kinds of media."""
        return sorted(present)

    def variant(self, modality: str, present: Collection[str]) -> str:
        """Which projector an item takes in such a request."""
        return ""
