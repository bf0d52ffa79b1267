"""Repeats the Triton back end's calls on the reference back end, and keeps each kernel's worst error."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.base import Kernels
from polyrank.kernels.fp8 import Fp8Weight
from polyrank.kernels.interface import (
    FP8,
    FP8_MAX,
    PAGE_TOKENS,
    ExpertMatrices,
    ExpertsLayer,
    LoraRows,
    PagedRows,
    Weight,
)
from polyrank.kernels.reference import ReferenceKernels, relative_error
from polyrank.kernels.triton import quantised

KERNELS = (
    *("embed", "gather", "linear", "lora", "adapt_embedding", "adapt_head", "scale_logits"),
    *("add_norm", "normalise", "select_columns", "gate", "rotate_and_store", "attention"),
    *("route", "experts", "convolve", "delta_rule", "penalise", "sample"),
)
_BLOCK_VALUES = 1 << 25  # the most values of a weight that are converted to float32 at once


class _Reference(ReferenceKernels):
    """Reads weights as the Triton back end has packed them."""

    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        if isinstance(weight, Fp8Weight):  # both back ends lay it out alike
            super().linear(out, x, weight, bias)
            return
        height = max(1, _BLOCK_VALUES // weight.inputs)
        for first in range(0, weight.outputs, height):
            block = slice(first, first + height)
            if weight.scales is None:
                matrix = weight.data[block].float()
            else:
                matrix = quantised.unpack(weight, block).dequantised()
            out[:, block] = functional.linear(x, matrix, None if bias is None else bias[block])

    def experts(
        self, out: Tensor, x: Tensor, chosen: Tensor, weights: Tensor, layer: ExpertsLayer, rows: LoraRows | None
    ) -> None:
        unpacked = replace(layer, gate_up=self._unpacked(layer.gate_up), down=self._unpacked(layer.down))
        super().experts(out, x, chosen, weights, unpacked, rows)

    def _unpacked(self, matrices: ExpertMatrices) -> ExpertMatrices:
        if matrices.weight.scales is None:
            return matrices
        plain = quantised.unpack(matrices.weight, slice(None))
        return replace(
            matrices, weight=replace(matrices.weight, data=plain.codes, scales=plain.scales, zeros=plain.zeros)
        )


def _copy(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    return argument.to(torch.float32 if argument.is_floating_point() else argument.dtype, copy=True)


def _error(actual: Tensor, expected: Tensor) -> float:
    """Integers, such as the chosen experts, must be equal."""
    if actual.dtype == FP8:  # only what exceeds FP8's own rounding counts
        actual = actual.float()
        expected = expected.clamp(-FP8_MAX, FP8_MAX)
        half_step = (expected.abs() / 16).clamp(min=2**-10)
        expected = actual.clamp(expected - half_step, expected + half_step)
    if expected.is_floating_point():
        return relative_error(actual, expected)
    return 0.0 if torch.equal(actual, expected) else math.inf


def _accept_any_winner(cache: Tensor, expected_cache: Tensor, rows: PagedRows) -> None:
    """Rows whose KV is not wanted all write one slot of the null page, so that page has no single right result."""
    for slot, writers in Counter(rows.slots.tolist()).items():
        if writers > 1:
            expected_cache[slot // PAGE_TOKENS] = cache[slot // PAGE_TOKENS]


@contextmanager
def compared(kernels: Kernels) -> Iterator[dict[str, float]]:
    """Repeats each call in the block on the reference, with copies of its arguments. Yields the errors by kernel."""
    reference = _Reference(kernels.device, kernels.dtype)
    errors: dict[str, float] = {}
    called = set()

    def call_both(name: str, own: Callable[..., None], *arguments: Any) -> None:
        by_identity = {id(argument): _copy(argument) for argument in arguments}  # an output may be an input too
        copies = [by_identity[id(argument)] for argument in arguments]
        own(*arguments)
        getattr(reference, name)(*copies)
        called.add(name)
        if name == "rotate_and_store":
            _accept_any_winner(arguments[1], copies[1], arguments[2])
        for actual, expected in zip(arguments, copies, strict=True):  # a residual or a cache is written too
            if actual is not expected and (expected.any() or _copy(actual).any()):
                errors[name] = max(errors.get(name, 0), _error(actual, expected))

    for name in KERNELS:
        setattr(kernels, name, partial(call_both, name, getattr(kernels, name)))
    try:
        yield errors
    finally:
        for name in KERNELS:
            delattr(kernels, name)
    # A kernel that only ever gave zeros, as the reference did, has not been shown to work.
    errors.update(dict.fromkeys(called - errors.keys(), math.inf))
