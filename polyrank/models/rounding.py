"""Quantises a matrix symmetrically, by rounding each weight to the nearest quantised value."""

import torch
from torch import Tensor

from polyrank.kernels.interface import Quantised

# By the value of --quantization: the quantised type, its largest value, and how many inputs share a scale (None for
# all).
ROUNDINGS: dict[str, tuple[torch.dtype, int, int | None]] = {
    "int8": (torch.int8, 127, 128),
    "fp8": (torch.float8_e4m3fn, 448, None),
}


def rounded(matrix: Tensor, dtype: torch.dtype, largest: int, group: int | None) -> Quantised:
    inputs = matrix.shape[1]
    group = min(group or inputs, inputs)
    groups = torch.nn.functional.pad(matrix.float(), (0, -inputs % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(2) / largest
    scales = scales.where(scales != 0, 1)
    codes = (groups / scales[..., None]).flatten(1)[:, :inputs]
    return Quantised((codes if dtype.is_floating_point else codes.round_()).to(dtype).contiguous(), scales, None, group)
