"""Lays matrices out in the panels that csrc/panel.h and csrc/w8a8.h read."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.interface import Quantised, Weight

_FORMATS = {torch.int8: 1, torch.float8_e4m3fn: 2, torch.uint8: 3}
_MXFP4 = 4
_W8A8 = 5
_W8A8_VNNI = 6
_STRIP = 32
_ROW_OFFSET = 128


def format_of(weight: Weight, vnni: bool) -> int:
    if weight.w8a8:
        return _W8A8_VNNI if vnni else _W8A8
    return _MXFP4 if weight.is_mxfp4 else _FORMATS.get(weight.data.dtype, 0)


def format_of_codes(weight: Quantised) -> int:
    return _MXFP4 if weight.scales.dtype == torch.uint8 else _FORMATS[weight.codes.dtype]


def in_whole_panels(matrices: Sequence[Tensor], panel: int) -> list[Tensor]:
    """Returns the same rows in runs, of which only the last may end within a panel. Only that one is a copy."""
    runs = []
    for index, matrix in enumerate(matrices):
        whole = len(matrix) // panel * panel
        if whole:
            runs.append(matrix[:whole])
        if whole < len(matrix):
            return [*runs, torch.cat([matrix[whole:], *matrices[index + 1 :]])]
    return runs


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


def w8a8_panels(weight: Weight, panel: int) -> Tensor:
    """Returns the matrix as int32 [panels, 2 + inputs / 4, panel]: scales, the sums' excess, then codes in fours."""
    assert weight.scales is not None
    excess = _ROW_OFFSET * weight.data.sum(1, keepdim=True, dtype=torch.int32)
    words = torch.cat([weight.scales.view(torch.int32), excess, weight.data.view(torch.int32)], dim=1)
    padded = functional.pad(words, (0, 0, 0, -weight.outputs % panel))
    return padded.reshape(-1, panel, padded.shape[1]).transpose(1, 2)
