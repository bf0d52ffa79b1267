"""What a block keeps between steps. The memory plan and the KV cache manager work from these alone.

Blocks that hold the very same spec object share one cache.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import FP8, Heads


@dataclass(frozen=True, eq=False)
class _AttentionSpec:
    heads: Heads  # this rank's
    page_shape: tuple[int, ...]  # of one layer's KV for a page of tokens
    dtype: torch.dtype
    scales: Tensor | None = field(default=None, kw_only=True)  # of an FP8 cache: see `Kernels.rotate_and_store`

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class FullAttentionSpec(_AttentionSpec):
    """The KV of all of a sequence's tokens."""

    window: ClassVar[None] = None


@dataclass(frozen=True, eq=False)
class SlidingWindowSpec(_AttentionSpec):
    """The KV of a sequence's last `window` tokens."""

    window: int


@dataclass(frozen=True, eq=False)
class RecurrentSpec:
    """A state of float32 values for each sequence. It cannot be rewound, so prefix caching keeps snapshots of it."""

    size: int


AttentionSpec = FullAttentionSpec | SlidingWindowSpec
CacheSpec = AttentionSpec | RecurrentSpec


def attention_specs(specs: Iterable[CacheSpec]) -> list[AttentionSpec]:
    return [spec for spec in specs if not isinstance(spec, RecurrentSpec)]


def attention_spec(kernels: Kernels, heads: Heads, window: int | None, scales: Tensor | None = None) -> AttentionSpec:
    """`scales` are the checkpoint's, for an FP8 cache. Without them, its scales are 1."""
    page_shape = kernels.kv_page_shape(heads)
    if kernels.kv_dtype == FP8 and scales is None:
        scales = torch.ones(heads.keys, 2, device=kernels.device)
    if window is None:
        return FullAttentionSpec(heads, page_shape, kernels.kv_dtype, scales=scales)
    return SlidingWindowSpec(heads, page_shape, kernels.kv_dtype, window, scales=scales)
