"""The places in a base model on which an adapter may act."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Part(NamedTuple):
    """A section of the model whose outputs are cached separately, such as the decoder or the image tower."""

    kind: str
    modality: str = ""

    def __str__(self) -> str:
        return f"{self.modality} {self.kind}".strip()


DECODER = Part("decoder")
ALORA = Part("gated")  # the decoder, from an aLoRA's invocation tokens on; "gated" is stored in manifests
HEAD = Part("head")  # the head and the final norm, which do not affect the KV cache
CLASSIFIER = Part("classifier")  # the layers of a head for sequence classification that an adapter brings whole


def tower_of(modality: str) -> Part:
    return Part("tower", modality)


def projector_of(modality: str) -> Part:
    return Part("projector", modality)


class Shard(NamedTuple):
    """The inputs and outputs of a layer that one rank holds. None means all of them."""

    inputs: range | None = None
    outputs: tuple[range, ...] | None = None


UNSHARDED = Shard()


@dataclass(frozen=True)
class Target:
    """A module that an adapter may change. Its index among the model's targets is its column in the slot table.

    An embedding is treated as a linear layer on one-hot inputs, and a decoder's norm as one with no inputs. One
    projection of all a layer's experts is one target, with the sizes of one expert. Its path is the parameter's.
    """

    module: str  # its path in the transformers model, which PEFT's tensor names repeat
    part: Part
    inputs: int
    outputs: int
    patch: tuple[int, ...] = ()  # for a convolution whose patches do not overlap, their size; `inputs` includes it
    kind: Literal["linear", "embedding", "head", "norm", "experts"] = "linear"
    factor: float = 1.0  # folded into a norm's weights
    shard: Shard = UNSHARDED  # `inputs` and `outputs` are the sizes after sharding
    transposed: bool = False  # the checkpoint has its weight as [inputs, outputs]
    experts: int = 0
    interleaved: bool = False  # the checkpoint has gate and up in alternate outputs; `ModuleWeights` never does

    @property
    def tokens(self) -> range | None:
        """The tokens that this rank holds of a sharded embedding or head, and otherwise None."""
        if self.kind == "embedding":
            return self.shard.inputs
        return self.shard.outputs[0] if self.kind == "head" and self.shard.outputs else None

    @property
    def region(self) -> str:
        return self.kind if self.kind == "embedding" else str(self.part)
