"""The arithmetic of `--quantization w8a8`: int8 weights times int8 activations, with exact integer sums.

Each output channel and each row of activations has one scale, so a matmul's inner loop has only integers. That alone
would be too coarse, because a few activations are far larger than the rest. So both operands are first rotated: each
run of 64 inputs gets fixed signs and a Hadamard transform. The rotation is orthogonal, so it leaves the product
unchanged, but it spreads a large value over its whole run.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.interface import Weight, round_up

ROTATION = 64  # mirrors cpu/csrc/w8a8.h
_LARGEST_CODE = 127
_SMALLEST_SCALE = 2.0**-120
_CHUNK_VALUES = 1 << 18  # of a matrix, quantised at a time, so that the temporaries stay in the processor's cache


@cache
def _rotation() -> Tensor:
    """The signs are those for which a run of equal values is spread evenly too."""
    indices = range(ROTATION)
    sign_bits = [(row & row >> 1 & 0b010101).bit_count() for row in indices]
    entries = [[(-1) ** (sign_bits[row] + (row & column).bit_count()) for column in indices] for row in indices]
    return torch.tensor(entries, device="cpu") / math.sqrt(ROTATION)


def rotated(rows: Tensor) -> Tensor:
    """Returns the rows in float32, padded with zeros to whole runs, and rotated."""
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % ROTATION))
    runs: Tensor = padded.unflatten(1, (-1, ROTATION))
    return (runs @ _rotation().to(rows.device)).flatten(1)


def _rounded(values: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    scales = (peaks / _LARGEST_CODE).clamp(min=_SMALLEST_SCALE)
    return (values / scales).round_(), scales


def quantised_weight(matrix: Tensor) -> Weight:
    """Returns the rotated matrix as int8 [outputs, padded inputs], with scales [outputs, 1].

    The sum of each pair of neighbouring codes is within ±128. Processors without VNNI add the products of such a pair
    in 16 bits, and this keeps that sum exact.
    """
    outputs, inputs = matrix.shape
    codes = matrix.new_empty((outputs, round_up(inputs, ROTATION)), dtype=torch.int8)
    scales = matrix.new_empty((outputs, 1), dtype=torch.float32)
    chunk_rows = outputs if matrix.is_meta else max(1, _CHUNK_VALUES // inputs)
    for first in range(0, outputs, chunk_rows):
        chunk = slice(first, first + chunk_rows)
        values = rotated(matrix[chunk])
        pairs = values[:, 0::2] + values[:, 1::2]
        peaks = torch.maximum(values.abs().amax(1, keepdim=True), pairs.abs().amax(1, keepdim=True))
        codes[chunk], scales[chunk] = _rounded(values, peaks)
    return Weight(codes, outputs, inputs, scales, w8a8=True)


def product(x: Tensor, weight: Weight) -> Tensor:
    """Returns x Wᵀ in float32, for a matrix from `quantised_weight`."""
    assert weight.scales is not None
    values = rotated(x)
    codes, scales = _rounded(values, values.abs().amax(1, keepdim=True))
    return (codes @ weight.data.float().T) * (scales * weight.scales.T)


def restored_rows(weight: Weight, outputs: Tensor) -> Tensor:
    """Returns some rows of a matrix from `quantised_weight`, dequantised and rotated back."""
    assert weight.scales is not None
    runs: Tensor = (weight.data[outputs] * weight.scales[outputs]).unflatten(1, (-1, ROTATION))
    return (runs @ _rotation().to(runs.device).T).flatten(1)[:, : weight.inputs]
