"""A step's inputs as they are on the device. A row is a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from polyrank.kernels.interface import LoraRows, PagedRows, RecurrentRows


@dataclass(frozen=True)
class EmbeddingHeadLora:
    """The adapters of a step in which one of them acts on the embedding, the head or a norm."""

    rows: LoraRows  # for all rows
    outputs: LoraRows  # for those whose logits are wanted
    zeros: Tensor  # int32 [rows]


class MediaRows(NamedTuple):
    """Embeddings that replace those of tokens. Any further levels of them are added after the first layers."""

    rows: Tensor  # int64
    embeddings: Tensor  # [rows, levels * hidden size]


class GridRows(NamedTuple):
    """For M-RoPE: where an image's tokens are in its grid."""

    first_row: int
    positions: Tensor  # int64 [rows, 3]: time, line and column


@dataclass(frozen=True)
class Batch:
    """Only a step that is not captured has `media` or `grids`."""

    tokens: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]: rows of the RoPE table, which are the positions but for M-RoPE and LongRoPE
    paged: Sequence[PagedRows]  # the attention metadata for each column of the block tables
    adapters: LoraRows | None
    outputs: Tensor  # int32: the rows whose logits are wanted
    embedding_head_lora: EmbeddingHeadLora | None = None
    recurrent: RecurrentRows | None = None  # for a model with recurrent layers
    media: Sequence[MediaRows] = ()
    grids: Sequence[GridRows] = ()
    token_types: Tensor | None = None  # int64 [rows], for an encoder's pairs of texts; None means all zeros


class LayerKV(NamedTuple):
    """One attention block's part of the KV cache."""

    pages: Tensor  # [pages, *page shape]
    column: int  # of the block tables, and so its index in `Batch.paged`


class LayerState(NamedTuple):
    """One recurrent block's part of each batch slot's state."""

    values: Tensor  # float32 [batch slots, size]


LayerCache = LayerKV | LayerState
