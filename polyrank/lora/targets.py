"""The linear layers of a base model on which an adapter may act."""

from dataclasses import dataclass
from typing import NamedTuple


class Part(NamedTuple):
    """A piece of the model whose outputs are cached apart."""

    kind: str
    modality: str = ""


DECODER = Part("decoder")


def tower_of(modality: str) -> Part:
    return Part("tower", modality)


def projector_of(modality: str) -> Part:
    return Part("projector", modality)


@dataclass(frozen=True)
class Target:
    """A target's place in the model's list of them is its column in the device's slot table."""

    module: str  # its path in the transformers model, which PEFT's tensor names repeat
    part: Part
    inputs: int
    outputs: int
    patch: tuple[int, ...] = ()  # for a convolution whose patches do not overlap, their size; `inputs` includes it
