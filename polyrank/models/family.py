"""What a family of checkpoints has to say about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from polyrank.models.decoder import Dialect
from polyrank.models.encoder import Encoder
from polyrank.models.weights import Weights
from polyrank.multimodal.modality import Modality

DIALECTS = {
    "llama": Dialect(),
    "mistral": Dialect(sliding=True),
    "qwen2": Dialect(sliding=True),
    "qwen3": Dialect(sliding=True, head_norms=True),
    "phi3": Dialect(sliding=True, fused=True),
}


@dataclass(frozen=True)
class Plugin:
    """One modality of a family: its half in the front end, and its half on the device."""

    modality: Callable[[Any], Modality]  # from the transformers processor
    encoder: Callable[[Any, Weights], Encoder]  # from the transformers config


@dataclass(frozen=True)
class Family:
    """The defaults describe a text model. The decoder's dialect follows from the text config's `model_type`."""

    decoder_path: str = "model"
    plugins: Mapping[str, Plugin] = field(default_factory=dict)
