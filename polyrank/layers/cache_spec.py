"""What a block keeps between steps. The memory plan and the KV cache manager work from these alone."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import Heads


@dataclass(frozen=True)
class _AttentionSpec:
    heads: Heads  # this rank's
    page_shape: tuple[int, ...]  # of one layer's KV for a page of tokens
    dtype: torch.dtype

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * self.dtype.itemsize


@dataclass(frozen=True)
class FullAttentionSpec(_AttentionSpec):
    """The KV of all of a sequence's tokens."""

    window: ClassVar[None] = None


@dataclass(frozen=True)
class SlidingWindowSpec(_AttentionSpec):
    """The KV of a sequence's last `window` tokens."""

    window: int


CacheSpec = FullAttentionSpec | SlidingWindowSpec


def attention_spec(kernels: Kernels, heads: Heads, window: int | None) -> CacheSpec:
    page_shape = kernels.kv_page_shape(heads)
    if window is None:
        return FullAttentionSpec(heads, page_shape, kernels.dtype)
    return SlidingWindowSpec(heads, page_shape, kernels.dtype, window)
