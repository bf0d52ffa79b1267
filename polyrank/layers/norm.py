"""RMSNorm whose weights an adapter may replace."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import Norm
from polyrank.layers.batch import Batch
from polyrank.layers.workspace import Buffer, Workspace


@dataclass(frozen=True)
class AdaptedNorm:
    """A norm's weights. An adapter's own are stored as a shift of the base model's."""

    kernels: Kernels
    base: Norm
    target: int | None  # None for weights that are no module's, and so no adapter's


def norm_buffers(width: int) -> list[Buffer]:
    """Room for each row's own weights, for the two norms that one kernel call may apply."""
    return [Buffer(f"norm weights {index}", width, torch.float32) for index in range(2)]


def norms_for(batch: Batch, work: Workspace, norms: Sequence[AdaptedNorm]) -> list[Norm]:
    """The kernel arguments for up to two norms. They have a row of weights for each token if any adapter may differ."""
    lora = batch.embedding_head_lora
    if lora is None or not norms:
        return [norm.base for norm in norms]
    width = len(norms[0].base.weight)
    by_row = []
    for norm, buffer in zip(norms, norm_buffers(width), strict=False):
        weights = work[buffer]
        norm.kernels.gather(weights, norm.base.weight[None], lora.zeros)
        if norm.target is not None:
            norm.kernels.lora(weights, None, lora.rows, norm.target, [width])
        by_row.append(Norm(weights, norm.base.eps))
    return by_row
