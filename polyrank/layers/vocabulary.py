"""The embedding and the LM head, with adapters' LoRAs and own rows on both."""

from dataclasses import dataclass

from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import LoraRows, Weight
from polyrank.layers.batch import EmbeddingHeadLora
from polyrank.layers.linear import Linear


@dataclass(frozen=True)
class Embedding:
    """Looks tokens up, and multiplies their rows by `scale`."""

    kernels: Kernels
    weight: Weight
    target: int
    scale: float = 1.0

    def __call__(self, out: Tensor, tokens: Tensor, lora: EmbeddingHeadLora | None) -> None:
        self.kernels.embed(out, self.weight, tokens, self.scale)
        if lora:
            self.kernels.adapt_embedding(out, tokens, lora.rows, self.target, self.weight.outputs, self.scale)


@dataclass(frozen=True)
class Head:
    """Computes logits from hidden states, multiplies them by `scale`, and soft-caps them unless `soft_cap` is 0."""

    linear: Linear
    scale: float = 1.0
    soft_cap: float = 0.0

    def __call__(self, logits: Tensor, states: Tensor, adapters: LoraRows | None) -> None:
        kernels = self.linear.kernels
        self.linear(logits, states, None)
        if adapters:
            kernels.adapt_head(logits, states, adapters, self.linear.first_target)
            self.linear.adapt(logits, states, adapters)
        if self.scale != 1 or self.soft_cap:
            kernels.scale_logits(logits, self.scale, self.soft_cap)


@dataclass(frozen=True)
class Vocabulary:
    """One rank's embedding and head. Only the first pipeline stage has the one, and only the last the other.

    Both have room for tokens that adapters add, whose logits are -inf unless an adapter has rows for them.
    """

    size: int  # of the whole, with that room
    tokens: range  # this tensor-parallel rank's
    rows: int  # of its tables, with their padding
    embedding: Embedding | None
    head: Head | None
