"""The interface of attention, the MLP and whatever else a decoder layer is composed of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import ExpertsLayer
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.cache_spec import CacheSpec
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm
from polyrank.layers.workspace import Buffer, Workspace


class Block(ABC):
    """Maps normalised hidden states to what is added to the residual stream.

    A call may be recorded and replayed, so it does nothing but call kernels on the workspace's tensors. Any torch
    operation goes inside `Kernels.graph_break`. With tensor parallelism, the decoder sums the ranks' outputs.
    """

    cache: CacheSpec | None = None  # what it keeps between steps

    @abstractmethod
    def buffers(self) -> Sequence[Buffer]:
        """Its working memory, which holds nothing between two calls."""

    @abstractmethod
    def linears(self) -> Sequence[Linear]:
        """Its linear layers, whose kernels are compiled at start."""

    def experts(self) -> Sequence[tuple[ExpertsLayer, int]]:
        """Its experts, and how many of them a row chooses. Their kernels need scratch memory of their own."""
        return ()

    @abstractmethod
    def __call__(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace, cache: LayerCache | None) -> None: ...


@dataclass(frozen=True)
class Sublayer:
    """residual = sum_scale · (residual + output_scale · output_norm(block(norm(residual))))"""

    norm: AdaptedNorm
    block: Block
    output_norm: AdaptedNorm | None = None
    output_scale: float = 1.0
    sum_scale: float = 1.0
    sharded: bool = True  # False if each tensor-parallel rank has the block's whole output, so none is to be summed


Layer = Sequence[Sublayer]


class AllReduce:
    """Sums a tensor over the tensor-parallel ranks, once the runner has set `collective`."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.collective: Callable[[Tensor], None] | None = None

    def __call__(self, partial_sums: Tensor) -> None:
        if self.collective:
            self._kernels.graph_break(partial(self.collective, partial_sums))
