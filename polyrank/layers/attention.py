"""Self-attention with RoPE on the paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from polyrank.kernels.interface import NO_WINDOW, SIGMOID, Heads
from polyrank.layers.batch import Batch, LayerCache, LayerKV
from polyrank.layers.block import Block
from polyrank.layers.cache_spec import AttentionSpec, attention_spec
from polyrank.layers.columns import Columns
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm, norm_buffers, norms_for
from polyrank.layers.workspace import Buffer, Workspace

_NULL_SLOTS = Buffer("null slots", 1, torch.int32, zeroed=True)  # never written, and slot 0 is in the null page


@dataclass(frozen=True, kw_only=True)
class AttentionVariant:
    """The ways in which attention differs from Llama's."""

    qkv_columns: Columns | None = None  # if the projection's outputs are not simply queries, keys and values
    gate_columns: Columns | None = None  # their sigmoids multiply the result, before the output projection
    query_scales: Buffer | None = None  # where the decoder puts a factor for each row's queries
    normalise_values: bool = False
    sinks: Tensor | None = None
    causal: bool = False  # even among an image's tokens
    shared_cache: AttentionSpec | None = None  # an earlier layer's, which this one reads and does not write


PLAIN = AttentionVariant()


class Attention(Block):
    """`head_norms` is empty, or holds the norms of each query head and of each key head.

    The decoder fills the buffer `rotation` with each row's cosines and sines before its first layer.
    """

    cache: AttentionSpec

    def __init__(
        self,
        qkv: Linear,
        output: Linear,
        heads: Heads,
        rotation: Buffer,
        window: int | None = None,
        head_norms: Sequence[AdaptedNorm] = (),
        variant: AttentionVariant = PLAIN,
        kv_scales: Tensor | None = None,
    ) -> None:
        self._kernels = qkv.kernels
        self._qkv = qkv
        self._output = output
        self._rotation = rotation
        self._head_norms = head_norms
        self._variant = variant
        self._projected = Buffer("qkv", qkv.weight.outputs, self._kernels.activation_dtype)
        self._attended = Buffer("attended", output.weight.inputs, self._kernels.activation_dtype, zeroed=True)
        self.cache = variant.shared_cache or attention_spec(self._kernels, heads, window, kv_scales)

    def buffers(self) -> Sequence[Buffer]:
        selected = [columns.buffer for columns in (self._variant.qkv_columns, self._variant.gate_columns) if columns]
        return [self._projected, self._attended, _NULL_SLOTS, *selected, *norm_buffers(self.cache.heads.size)]

    def linears(self) -> Sequence[Linear]:
        return [self._qkv, self._output]

    def __call__(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace, cache: LayerCache | None) -> None:
        assert isinstance(cache, LayerKV)
        kernels = self._kernels
        variant = self._variant
        heads = self.cache.heads
        projected = work[self._projected]
        self._qkv(projected, x, batch.adapters)
        qkv = variant.qkv_columns(projected, work) if variant.qkv_columns else projected

        paged = batch.paged[cache.column]
        written = replace(paged, slots=work[_NULL_SLOTS].view(-1)) if variant.shared_cache else paged
        rotation = work[self._rotation]
        norms = norms_for(batch, work, self._head_norms)
        scales = work[variant.query_scales] if variant.query_scales else None
        kernels.rotate_and_store(
            qkv, cache.pages, written, heads, rotation, norms, variant.normalise_values, scales, self.cache.scales
        )

        attended = work[self._attended]
        window = self.cache.window or NO_WINDOW
        kernels.attention(
            attended, qkv, cache.pages, paged, heads, window, 0.0, variant.sinks, variant.causal, self.cache.scales
        )
        if variant.gate_columns:
            kernels.gate(attended, variant.gate_columns(projected, work), attended, SIGMOID)
        self._output(out, attended, batch.adapters)
