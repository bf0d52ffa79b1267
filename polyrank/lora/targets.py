"""The linear layers of a base model on which an adapter may act."""

import enum
from dataclasses import dataclass


class Part(enum.StrEnum):
    TOWER = "tower"
    PROJECTOR = "projector"
    DECODER = "decoder"


@dataclass(frozen=True)
class Target:
    """A target's place in the model's list of them is its column in the device's slot table."""

    module: str  # its path in the transformers model, which PEFT's tensor names repeat
    part: Part
    inputs: int
    outputs: int
