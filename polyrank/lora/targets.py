"""The places in a base model on which an adapter may act."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Part(NamedTuple):
    """A piece of the model whose outputs are cached apart."""

    kind: str
    modality: str = ""

    def __str__(self) -> str:
        return f"{self.modality} {self.kind}".strip()


DECODER = Part("decoder")
ALORA = Part("gated")  # the decoder, from an activated LoRA's trigger on
HEAD = Part("head")  # and the last norm: they change no KV


def tower_of(modality: str) -> Part:
    return Part("tower", modality)


def projector_of(modality: str) -> Part:
    return Part("projector", modality)


class Shard(NamedTuple):
    """What one rank holds of a layer's inputs and outputs. None is all."""

    inputs: range | None = None
    outputs: tuple[range, ...] | None = None


UNSHARDED = Shard()


@dataclass(frozen=True)
class Target:
    """A target's place in the model's list of them is its column in the device's slot table.

    An embedding is a linear layer on one-hot inputs, and a decoder's norm is one with no inputs.
    """

    module: str  # its path in the transformers model, which PEFT's tensor names repeat
    part: Part
    inputs: int
    outputs: int
    patch: tuple[int, ...] = ()  # for a convolution whose patches do not overlap, their size; `inputs` includes it
    kind: Literal["linear", "embedding", "head", "norm"] = "linear"
    factor: float = 1.0  # folded into a norm's weights
    shard: Shard = UNSHARDED  # `inputs` and `outputs` are the sizes after it

    @property
    def tokens(self) -> range | None:
        """Of an embedding or a head that is cut."""
        if self.kind == "embedding":
            return self.shard.inputs
        return self.shard.outputs[0] if self.kind == "head" and self.shard.outputs else None

    @property
    def region(self) -> str:
        return self.kind if self.kind == "embedding" else str(self.part)
