"""The decoder of the native families: an embedding, layers of blocks on a residual stream, and a last norm."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import ExpertsLayer
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.block import AllReduce, Layer, Sublayer
from polyrank.layers.cache_spec import CacheSpec
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm, norm_buffers, norms_for
from polyrank.layers.workspace import Buffer, Workspace
from polyrank.lora.targets import HEAD
from polyrank.models.dialect import Dialect, layer_config, norm_eps_of
from polyrank.models.layer_loader import LayerLoader
from polyrank.models.placement import WHOLE, Placement
from polyrank.models.rope import build_rope
from polyrank.models.vocabulary import VocabularySpec, load_vocabulary
from polyrank.models.weights import Weights


@dataclass(frozen=True, kw_only=True)
class OuterLayers:
    """What a decoder does outside its layers, where that differs from Llama."""

    last_norm: str = "norm"
    embedding_scale: float = 1.0
    query_scales: Callable[[Tensor], Tensor] | None = None  # from positions to factors on their queries
    logit_scale: float = 1.0
    logit_soft_cap: float = 0.0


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
        outer: OuterLayers | None = None,
    ) -> None:
        outer = outer or OuterLayers()
        self.kernels: Kernels = weights.kernels
        self.placement = placement
        self._all_reduce = AllReduce(self.kernels)
        self.rope = build_rope(config, dialect, length, self.kernels.device)
        self.rope_switch = self.rope.switch

        hidden = config.hidden_size
        self.residual = Buffer("residual", hidden, torch.float32)
        self.hidden_states = Buffer("hidden states", hidden, self.kernels.activation_dtype)
        # A block's output. The kernel of the next norm adds it to the residual.
        self._delta = Buffer("delta", hidden, self.kernels.activation_dtype)
        self._local_tokens = Buffer("local tokens", 1, torch.int32)
        self._rotations = [
            Buffer(f"rotation {index}", len(frequencies.angles), torch.float32)
            for index, frequencies in enumerate(self.rope.frequencies)
        ]

        self._query_scales = Buffer("query scales", 1, torch.float32)
        self._query_scale_table = None
        if outer.query_scales:
            self._query_scale_table = outer.query_scales(torch.arange(length)[:, None]).to(self.kernels.device)

        self.layers: list[Layer] = []
        for index in placement.layers(config.num_hidden_layers):
            loader = LayerLoader(
                config=layer_config(config, index),
                dialect=dialect,
                weights=weights,
                placement=placement,
                path=f"{path}.layers.{index}",
                index=index,
                rotation=self._rotations[self.rope.table_of_layer[index]],
                earlier_layers=self.layers,
                query_scales=self._query_scales if outer.query_scales else None,
                residual=self.residual,
                all_reduce=self._all_reduce,
            )
            self.layers.append(build_layer(loader))
        self.cache_specs = self._cache_specs()
        if placement.last:
            module = f"{path}.{outer.last_norm}"
            self._last_norm = weights.norm(module, hidden, norm_eps_of(config), dialect.norm_offset, HEAD)
        else:  # only the sum with the residual is wanted of that kernel, so any norm will do
            self._last_norm = self.layers[-1][-1].norm

        # Rounded to the weights' type, as transformers rounds it.
        scale = float(torch.tensor(hidden**0.5).to(self.kernels.dtype)) if dialect.scaled else outer.embedding_scale
        spec = VocabularySpec(
            embedding_path=f"{path}.embed_tokens",
            tokens=config.vocab_size,
            width=hidden,
            tied=tied,
            embedding_scale=scale,
            logit_scale=outer.logit_scale,
            logit_soft_cap=outer.logit_soft_cap,
        )
        self.vocabulary = load_vocabulary(spec, weights, added_tokens, placement)

    @property
    def all_reduce(self) -> Callable[[Tensor], None] | None:
        return self._all_reduce.collective

    @all_reduce.setter
    def all_reduce(self, collective: Callable[[Tensor], None] | None) -> None:
        self._all_reduce.collective = collective

    def buffers(self) -> Sequence[Buffer]:
        own = [self.residual, self.hidden_states, self._delta, self._local_tokens, self._query_scales, *self._rotations]
        of_blocks = [buffer for sublayer in self._sublayers() for buffer in sublayer.block.buffers()]
        return own + norm_buffers(self.residual.width) + of_blocks

    def linears(self) -> Sequence[Linear]:
        return [linear for sublayer in self._sublayers() for linear in sublayer.block.linears()]

    def experts(self) -> Sequence[tuple[ExpertsLayer, int]]:
        return [experts for sublayer in self._sublayers() for experts in sublayer.block.experts()]

    def abridged(self) -> "Decoder":
        first_of_each_kind: dict[tuple[object, ...], Layer] = {}
        for layer in self.layers:
            kind = tuple((type(sublayer.block), *sublayer.block.buffers()) for sublayer in layer)
            first_of_each_kind.setdefault(kind, layer)
        abridged = copy.copy(self)
        abridged.layers = list(first_of_each_kind.values())
        abridged.cache_specs = abridged._cache_specs()
        return abridged

    def forward(self, batch: Batch, work: Workspace, caches: Sequence[LayerCache]) -> None:
        self._embed(batch, work)
        self._look_up_rotations(batch, work)
        delta = work[self._delta]
        hidden_states = work[self.hidden_states]
        cache_of = dict(zip(self.cache_specs, caches, strict=True))
        levels = batch.media.embeddings.shape[1] // self.residual.width if batch.media else 0
        previous = None
        for index, layer in enumerate(self.layers):
            for sublayer in layer:
                self._add_and_normalise(batch, work, previous, sublayer.norm)
                spec = sublayer.block.cache
                sublayer.block(delta, hidden_states, batch, work, cache_of[spec] if spec else None)
                if sublayer.sharded:
                    self._all_reduce(delta)
                previous = sublayer
            if index + 1 < levels:
                self.kernels.graph_break(partial(self._add_media_level, batch, work, index + 1))
        self._add_and_normalise(batch, work, previous, self._last_norm)

    def _sublayers(self) -> list[Sublayer]:
        return [sublayer for layer in self.layers for sublayer in layer]

    def _cache_specs(self) -> Sequence[CacheSpec]:
        return list(dict.fromkeys(sublayer.block.cache for sublayer in self._sublayers() if sublayer.block.cache))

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
        assert batch.media
        residual = work[self.residual]
        embeddings = batch.media.embeddings[:, : self.residual.width]
        residual.copy_(torch.where(batch.media.flags[:, None] != 0, embeddings, residual))

    def _add_media_level(self, batch: Batch, work: Workspace, level: int) -> None:
        """DeepStack: a tower also feeds the layers after the first."""
        assert batch.media
        embeddings = batch.media.embeddings.split(self.residual.width, dim=1)[level]
        work[self.residual].add_(embeddings.masked_fill(batch.media.flags[:, None] == 0, 0))

    def _look_up_rotations(self, batch: Batch, work: Workspace) -> None:
        for index, buffer in enumerate(self._rotations):
            if self.rope.tables:
                self.kernels.gather(work[buffer], self.rope.tables[index], batch.positions)
            else:
                self.kernels.graph_break(partial(self.rope.frequencies[index].fill, work[buffer], batch.positions))
        if self._query_scale_table is not None:
            self.kernels.gather(work[self._query_scales], self._query_scale_table, batch.positions)
        if batch.grid_positions is not None and self.rope.axes is not None:
            self.kernels.graph_break(partial(self._look_up_grid_rotations, batch, work))

    def _look_up_grid_rotations(self, batch: Batch, work: Workspace) -> None:
        """M-RoPE: each frequency of an image's token follows its time, line or column."""
        assert self.rope.axes is not None
        assert batch.grid_positions is not None
        positions = batch.grid_positions.long().index_select(1, self.rope.axes)
        torch.gather(self.rope.tables[0], 0, positions, out=work[self._rotations[0]])

    def _add_and_normalise(self, batch: Batch, work: Workspace, previous: Sublayer | None, norm: AdaptedNorm) -> None:
        """Adds the previous sublayer's output to the residual, and leaves the normalised sum in the hidden states."""
        out = work[self.hidden_states]
        residual = work[self.residual]
        if previous is None:
            self.kernels.add_norm(out, residual, None, norms_for(batch, work, [norm])[0])
            return
        norms = norms_for(batch, work, [norm, previous.output_norm] if previous.output_norm else [norm])
        delta_norm = norms[1] if previous.output_norm else None
        scales = previous.output_scale, previous.sum_scale
        self.kernels.add_norm(out, residual, work[self._delta], norms[0], delta_norm, *scales)
