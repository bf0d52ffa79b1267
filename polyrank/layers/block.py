"""The interface of attention, the MLP and whatever else a decoder layer is composed of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.cache_spec import CacheSpec
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm
from polyrank.layers.workspace import Buffer, Workspace


class Block(Protocol):
    """Maps normalised hidden states to what is added to the residual stream.

    A call may be recorded and replayed, so it does nothing but call kernels on the workspace's tensors. Any torch
    operation goes inside `Kernels.graph_break`. With tensor parallelism, the decoder sums the ranks' outputs.
    """

    @property
    def cache(self) -> CacheSpec | None:
        """What it keeps between steps."""

    def buffers(self) -> Sequence[Buffer]:
        """Its working memory, which holds nothing between two calls."""

    def linears(self) -> Sequence[Linear]:
        """Its linear layers, whose kernels are compiled at start."""

    def __call__(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace, cache: LayerCache | None) -> None: ...


@dataclass(frozen=True)
class Sublayer:
    """residual += output_norm(block(norm(residual)))"""

    norm: AdaptedNorm
    block: Block
    output_norm: AdaptedNorm | None = None


Layer = Sequence[Sublayer]
