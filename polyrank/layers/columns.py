"""Picks columns out of a projection's outputs, where a checkpoint has them in another order than the kernels read."""

from collections.abc import Iterable

import torch
from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.layers.workspace import Buffer, Workspace


class Columns:
    """Copies these columns of a tensor, in this order, to a buffer of its own."""

    def __init__(self, kernels: Kernels, name: str, columns: Iterable[int]) -> None:
        self._kernels = kernels
        self._columns = torch.tensor(list(columns), dtype=torch.int32, device=kernels.device)
        self.buffer = Buffer(name, len(self._columns), kernels.activation_dtype)

    def __call__(self, x: Tensor, work: Workspace) -> Tensor:
        out = work[self.buffer]
        self._kernels.select_columns(out, x, self._columns)
        return out
