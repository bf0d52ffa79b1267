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

    flags: Tensor  # int32 [rows]: 1 for a row of media
    embeddings: Tensor  # [rows, levels * hidden size]; the other rows may hold anything


@dataclass(frozen=True)
class Batch:
    """A step that may hold media has `grid_positions`. If its rank has the towers, it has `media` too."""

    tokens: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]: rows of the RoPE table, which are the positions but for M-RoPE and LongRoPE
    paged: Sequence[PagedRows]  # the attention metadata for each column of the block tables
    adapters: LoraRows | None
    outputs: Tensor  # int32: the rows whose logits are wanted
    embedding_head_lora: EmbeddingHeadLora | None = None
    recurrent: RecurrentRows | None = None  # for a model with recurrent layers
    media: MediaRows | None = None
    # For M-RoPE, int32 [rows, 3]: rows of the RoPE table by time, line and column. Text has its position thrice.
    grid_positions: Tensor | None = None
    token_types: Tensor | None = None  # int64 [rows], for an encoder's pairs of texts; None means all zeros


class LayerKV(NamedTuple):
    """One attention block's part of the KV cache."""

    pages: Tensor  # [pages, *page shape]
    column: int  # of the block tables, and so its index in `Batch.paged`


class LayerState(NamedTuple):
    """One recurrent block's part of each batch slot's state."""

    values: Tensor  # float32 [batch slots, size]


LayerCache = LayerKV | LayerState
