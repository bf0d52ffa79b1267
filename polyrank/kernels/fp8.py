"""The arithmetic of `--fp8-activations`: FP8 weights times activations that are rounded to FP8 in each step.

Each output channel and each row of activations has one scale, so a row's result does not depend on the other rows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from polyrank.kernels.interface import FP8, Weight

_ALIGN = 16  # torch's FP8 matmul needs both sizes of the weights to be multiples of this
EXPONENT_BITS = 0x7F800000
LEAST_PEAK = 2.0**-100
PEAK_CODE = 128.0  # a row's largest value is scaled to at least this, and less than twice this


@dataclass(frozen=True)
class Fp8Weight(Weight):
    """A matrix whose inputs are rounded to FP8. Its `data` is [outputs, inputs] and its `scales` are [outputs, 1]."""


def can_take_fp8_activations(weight: Weight) -> bool:
    is_aligned = weight.outputs % _ALIGN == 0 and weight.inputs % _ALIGN == 0
    return weight.data.dtype == FP8 and weight.group >= weight.inputs and is_aligned


def rounded_rows(x: Tensor) -> Tensor:
    """Returns x as it is after scaling each row by a power of two and rounding it to FP8, in float32."""
    peaks = x.float().abs().amax(1, keepdim=True)
    powers = (peaks.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    scales = powers.clamp(min=LEAST_PEAK) / PEAK_CODE
    return (x / scales).to(FP8).float() * scales
