"""The decoder of the native families: an embedding, layers of blocks on a residual stream, and a last norm."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.block import Layer, Sublayer
from polyrank.layers.cache_spec import CacheSpec
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm, norm_buffers, norms_for
from polyrank.layers.workspace import Buffer, Workspace
from polyrank.lora.targets import HEAD
from polyrank.models.dialect import Dialect
from polyrank.models.layer_loader import LayerLoader, head_size_of
from polyrank.models.placement import WHOLE, Placement
from polyrank.models.rope import build_rope
from polyrank.models.vocabulary import VocabularySpec, load_vocabulary
from polyrank.models.weights import Weights


class Decoder:
    """A `Model` whose forward pass is only kernel calls, so that it can be captured.

    It loads this rank's shard of the tensors under `path`, for sequences of up to `length` tokens.
    """

    capturable = True
    scratch_row_bytes = 0

    def __init__(
        self,
        config: Any,
        dialect: Dialect,
        weights: Weights,
        *,
        path: str,
        tied: bool,
        length: int,
        added_tokens: int = 0,
        placement: Placement = WHOLE,
        build_layer: Callable[[LayerLoader], Layer] = LayerLoader.layer_from_dialect,
    ) -> None:
        self.kernels: Kernels = weights.kernels
        self.placement = placement
        self.all_reduce: Callable[[Tensor], None] | None = None
        self.rope = build_rope(config, dialect, head_size_of(config), length, self.kernels.device)
        self.rope_switch = self.rope.switch

        hidden = config.hidden_size
        self.residual = Buffer("residual", hidden, torch.float32)
        self.hidden_states = Buffer("hidden states", hidden, self.kernels.activation_dtype)
        # A block's output. The kernel of the next norm adds it to the residual.
        self._delta = Buffer("delta", hidden, self.kernels.activation_dtype)
        self._local_tokens = Buffer("local tokens", 1, torch.int32)
        self._rotations = [
            Buffer(f"rotation {index}", table.shape[1], torch.float32) for index, table in enumerate(self.rope.tables)
        ]

        self.layers: list[Layer] = []
        for index in placement.layers(config.num_hidden_layers):
            loader = LayerLoader(
                config=config,
                dialect=dialect,
                weights=weights,
                placement=placement,
                path=f"{path}.layers.{index}",
                index=index,
                rotation=self._rotations[self.rope.table_of_layer[index]],
            )
            self.layers.append(build_layer(loader))
        self.cache_specs = self._cache_specs()
        if placement.last:
            self._last_norm = weights.norm(f"{path}.norm", hidden, config.rms_norm_eps, dialect.norm_offset, HEAD)
        else:  # only the sum with the residual is wanted of that kernel, so any norm will do
            self._last_norm = self.layers[-1][-1].norm

        # Rounded to the weights' type, as transformers rounds it.
        scale = float(torch.tensor(hidden**0.5).to(self.kernels.dtype)) if dialect.scaled else 1.0
        spec = VocabularySpec(
            embedding_path=f"{path}.embed_tokens",
            tokens=config.vocab_size,
            width=hidden,
            tied=tied,
            embedding_scale=scale,
        )
        self.vocabulary = load_vocabulary(spec, weights, added_tokens, placement)

    def buffers(self) -> Sequence[Buffer]:
        own = [self.residual, self.hidden_states, self._delta, self._local_tokens, *self._rotations]
        of_blocks = [buffer for sublayer in self._sublayers() for buffer in sublayer.block.buffers()]
        return own + norm_buffers(self.residual.width) + of_blocks

    def linears(self) -> Sequence[Linear]:
        return [linear for sublayer in self._sublayers() for linear in sublayer.block.linears()]

    def abridged(self) -> "Decoder":
        abridged = copy.copy(self)
        abridged.layers = self.layers[:1]
        abridged.cache_specs = abridged._cache_specs()
        return abridged

    def forward(self, batch: Batch, work: Workspace, caches: Sequence[LayerCache]) -> None:
        self._embed(batch, work)
        self._look_up_rotations(batch, work)
        delta = work[self._delta]
        hidden_states = work[self.hidden_states]
        unused_caches = iter(caches)
        levels = max((item.embeddings.shape[1] // self.residual.width for item in batch.media), default=0)
        previous = None
        for index, layer in enumerate(self.layers):
            for sublayer in layer:
                self._add_and_normalise(batch, work, previous, sublayer.norm)
                cache = next(unused_caches) if sublayer.block.cache else None
                sublayer.block(delta, hidden_states, batch, work, cache)
                self._all_reduce(delta)
                previous = sublayer
            if index + 1 < levels:
                self.kernels.graph_break(partial(self._add_media_level, batch, work, index + 1))
        self._add_and_normalise(batch, work, previous, self._last_norm)

    def _sublayers(self) -> list[Sublayer]:
        return [sublayer for layer in self.layers for sublayer in layer]

    def _cache_specs(self) -> Sequence[CacheSpec]:
        return [sublayer.block.cache for sublayer in self._sublayers() if sublayer.block.cache]

    def _embed(self, batch: Batch, work: Workspace) -> None:
        """Fills the residual. A later pipeline stage has received it instead."""
        embedding = self.vocabulary.embedding
        if embedding is None:
            return
        tokens = batch.tokens
        if self.placement.tp_size > 1:
            tokens = work[self._local_tokens].view(-1)
            self.kernels.graph_break(partial(self._localise, tokens, batch.tokens))
        embedding(work[self.residual], tokens, batch.embedding_head_lora)
        self._all_reduce(work[self.residual])
        if batch.media:
            self.kernels.graph_break(partial(self._place_media, batch, work))

    def _localise(self, out: Tensor, tokens: Tensor) -> None:
        """Turns token ids into rows of this rank's shard of the embedding."""
        own = self.vocabulary.tokens
        torch.sub(tokens, own.start, out=out)
        out.masked_fill_((out < 0) | (out >= len(own)), len(own))

    def _place_media(self, batch: Batch, work: Workspace) -> None:
        for rows, embeddings in batch.media:
            work[self.residual][rows] = embeddings[:, : self.residual.width].float()

    def _add_media_level(self, batch: Batch, work: Workspace, level: int) -> None:
        """DeepStack: a tower also feeds the layers after the first."""
        for rows, embeddings in batch.media:
            levels = embeddings.split(self.residual.width, dim=1)
            if level < len(levels):
                work[self.residual].index_add_(0, rows, levels[level].float())

    def _look_up_rotations(self, batch: Batch, work: Workspace) -> None:
        for buffer, table in zip(self._rotations, self.rope.tables, strict=True):
            self.kernels.gather(work[buffer], table, batch.positions)
        if batch.grids:
            self.kernels.graph_break(partial(self._look_up_grid_rotations, batch, work))

    def _look_up_grid_rotations(self, batch: Batch, work: Workspace) -> None:
        """M-RoPE: each frequency of an image's token follows its time, line or column."""
        assert self.rope.axes is not None
        for first_row, positions in batch.grids:
            rotations = self.rope.tables[0].gather(0, positions[:, self.rope.axes])
            work[self._rotations[0]][first_row : first_row + len(positions)] = rotations

    def _add_and_normalise(self, batch: Batch, work: Workspace, previous: Sublayer | None, norm: AdaptedNorm) -> None:
        """Adds the previous sublayer's output to the residual, and leaves the normalised sum in the hidden states."""
        delta = work[self._delta] if previous else None
        norms = [norm, previous.output_norm] if previous and previous.output_norm else [norm]
        self.kernels.add_norm(work[self.hidden_states], work[self.residual], delta, *norms_for(batch, work, norms))

    def _all_reduce(self, partial_sums: Tensor) -> None:
        if self.all_reduce:
            self.kernels.graph_break(partial(self.all_reduce, partial_sums))
