"""Lays matrices out in the panels that csrc/panel.h reads."""

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.interface import Quantised, Weight

_FORMATS = {torch.int8: 1, torch.float8_e4m3fn: 2, torch.uint8: 3}
_MXFP4 = 4
_STRIP = 32


def format_of(weight: Weight) -> int:
    return _MXFP4 if weight.is_mxfp4 else _FORMATS.get(weight.data.dtype, 0)


def panels(matrix: Tensor, panel: int, paired: bool) -> Tensor:
    """Returns the matrix as [panels, inputs, panel, 1], or if `paired` as [panels, inputs / 2, panel, 2]."""
    outputs, inputs = matrix.shape
    pair = 2 if paired else 1
    if inputs % _STRIP or outputs % panel:
        matrix = functional.pad(matrix, (0, -inputs % _STRIP, 0, -outputs % panel))
    return matrix.reshape(-1, panel, matrix.shape[1] // pair, pair).transpose(1, 2)


def quantised_panels(weight: Quantised, panel: int, paired: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the quantised weights, their scales and their zero points, each laid out in panels."""

    def by_group(factors: Tensor) -> Tensor:
        padded = functional.pad(factors, (0, 0, 0, -len(factors) % panel))
        return padded.reshape(-1, panel, factors.shape[1]).transpose(1, 2)

    codes = panels(weight.codes.view(torch.uint8), panel, paired)
    if weight.codes.dtype != torch.uint8:
        return codes.view(weight.codes.dtype), by_group(weight.scales), None
    low, high = codes.reshape(-1, 2, panel).unbind(1)
    return low | high << 4, by_group(weight.scales), None if weight.zeros is None else by_group(weight.zeros)
