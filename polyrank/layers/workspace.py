"""The activations' memory. It is allocated once, so that a captured step finds it at the same addresses."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from polyrank.kernels.base import Kernels


class Buffer(NamedTuple):
    """Describes a tensor [rows, width] with a row for each token of a step. Blocks that ask for equal ones share it."""

    name: str
    width: int
    dtype: torch.dtype
    zeroed: bool = False  # at the start, for a kernel that leaves padding rows alone

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize


class Workspace(dict[Buffer, Tensor]):
    """The tensor for each buffer."""

    @classmethod
    def allocate(cls, kernels: Kernels, buffers: Iterable[Buffer], rows: int) -> Self:
        work = cls()
        for buffer in dict.fromkeys(buffers):
            work[buffer] = kernels.empty((rows, buffer.width), buffer.dtype)
            if buffer.zeroed:
                work[buffer].zero_()
        return work

    def first(self, rows: int) -> "Workspace":
        """Views for a step of this many tokens."""
        return Workspace({buffer: tensor[:rows] for buffer, tensor in self.items()})
