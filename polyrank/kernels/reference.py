"""The back end that has only the default torch bodies: the definition that the others are tested against."""

import math

import torch
from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.kernels.fp8 import Fp8Weight
from polyrank.kernels.interface import Weight


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Returns the largest difference divided by the largest expected value.

    It is infinite for a NaN, and if only zeros are expected: a device that computes nothing must not pass for right.
    """
    difference = float((actual.float() - expected).abs().max())
    largest = float(expected.abs().max())
    if not (largest > 0 and math.isfinite(difference)):
        return math.inf
    return difference / largest


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, torch.float32)

    def pack(self, weight: Tensor) -> Weight:
        # Converted to float32 once: torch's 16-bit matmuls are very slow on most CPUs.
        return Weight(weight.to(self.dtype).to(self.device, torch.float32, copy=True), *weight.shape)

    def with_fp8_activations(self, weight: Weight) -> Weight:
        return Fp8Weight(weight.data, weight.outputs, weight.inputs, weight.scales, group=weight.group)
