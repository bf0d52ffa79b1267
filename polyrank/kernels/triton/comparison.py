"""Repeats the Triton back end's calls on the reference back end, and keeps each kernel's worst error."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import Weight
from polyrank.kernels.reference import ReferenceKernels, relative_error
from polyrank.kernels.triton import quantised

KERNELS = "embed gather linear lora adapt_embedding adapt_head add_norm gate rotate_and_store attention".split()
_BLOCK_VALUES = 1 << 25  # the most values of a weight that are converted to float32 at once


class _Reference(ReferenceKernels):
    """Reads weights as the Triton back end has packed them."""

    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        height = max(1, _BLOCK_VALUES // weight.inputs)
        for first in range(0, weight.outputs, height):
            block = slice(first, first + height)
            if weight.scales is None:
                matrix = weight.data[block].float()
            else:
                matrix = quantised.unpack(weight, block).dequantised()
            out[:, block] = functional.linear(x, matrix, None if bias is None else bias[block])


def _float32_copy(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        return argument.to(torch.float32, copy=True)
    return argument


@contextmanager
def compared(kernels: Kernels) -> Iterator[dict[str, float]]:
    """Repeats each call in the block on the reference, with copies of its arguments. Yields the errors by kernel."""
    reference = _Reference(kernels.device, kernels.dtype)
    errors: dict[str, float] = {}
    called = set()

    def call_both(name: str, own: Callable[..., None], *arguments: Any) -> None:
        copies = [_float32_copy(argument) for argument in arguments]
        own(*arguments)
        getattr(reference, name)(*copies)
        called.add(name)
        for actual, expected in zip(arguments, copies, strict=True):  # a residual or a cache is written too
            if actual is not expected and (actual.any() or expected.any()):
                errors[name] = max(errors.get(name, 0), relative_error(actual, expected))

    for name in KERNELS:
        setattr(kernels, name, partial(call_both, name, getattr(kernels, name)))
    try:
        yield errors
    finally:
        for name in KERNELS:
            delattr(kernels, name)
    # A kernel that only ever gave zeros, as the reference did, has not been shown to work.
    errors.update(dict.fromkeys(called - errors.keys(), math.inf))
