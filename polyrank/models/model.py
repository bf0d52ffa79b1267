"""All that the model runner knows of a language model."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import ExpertsLayer
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.cache_spec import CacheSpec
from polyrank.layers.linear import Linear
from polyrank.layers.vocabulary import Vocabulary
from polyrank.layers.workspace import Buffer, Workspace
from polyrank.models.placement import Placement


class Model(Protocol):
    """One rank's shard of a language model. `Decoder` and `GeneralModel` implement it."""

    kernels: Kernels
    placement: Placement
    vocabulary: Vocabulary  # the runner calls its head, on the rows whose logits are wanted
    cache_specs: Sequence[CacheSpec]
    capturable: bool  # its steps can be recorded and replayed
    rope_switch: int | None  # the length beyond which a sequence must be computed again, with other RoPE frequencies
    hidden_states: Buffer  # where `forward` leaves the head's input for every row
    residual: Buffer  # what one pipeline stage sends to the next
    scratch_row_bytes: int  # the most that `forward` allocates for a token, besides its buffers and its kernels' own
    all_reduce: Callable[[Tensor], None] | None  # with tensor parallelism, the runner sets it

    def buffers(self) -> Sequence[Buffer]:
        """The workspace that `forward` needs."""

    def linears(self) -> Sequence[Linear]:
        """Its linear layers, without the head."""

    def experts(self) -> Sequence[tuple[ExpertsLayer, int]]:
        """Each layer's experts, and how many of them a row chooses."""

    def abridged(self) -> "Model":
        """The same model with as few of its layers as call every kernel, for the self-check."""

    def forward(self, batch: Batch, work: Workspace, caches: Sequence[LayerCache]) -> None:
        """Computes a step, under `Kernels.run` or `Kernels.capture`. There is a cache for each of `cache_specs`."""
