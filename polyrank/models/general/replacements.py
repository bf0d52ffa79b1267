"""What runs in place of transformers' embedding, linear layers, experts, attention and LM head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from polyrank.kernels.interface import NO_WINDOW, ExpertsLayer
from polyrank.layers.batch import Batch, LayerCache, LayerKV
from polyrank.layers.cache_spec import AttentionSpec, CacheSpec
from polyrank.layers.linear import Linear
from polyrank.layers.vocabulary import Embedding
from polyrank.models.general.skeleton import attending_with


class _ReachedHead(Exception):
    """Ends transformers' forward pass, since the runner computes only the logits that it needs."""


class Replacements:
    """Holds the step that is being computed, since transformers hands these layers nothing but their inputs.

    It does not refer to the model that calls it. A cycle would keep device memory until a garbage collection.
    """

    def __init__(self, embedding: Embedding) -> None:
        self._embedding = embedding
        self._kernels = embedding.kernels

    @contextmanager
    def step(
        self,
        batch: Batch,
        embedded: Tensor,
        hidden_states: Tensor,
        specs: Sequence[CacheSpec],
        caches: Sequence[LayerCache],
    ) -> Iterator[None]:
        """Surrounds one forward pass, which ends at the head and leaves its input in `hidden_states`."""
        self._batch = batch
        self._embedded = embedded
        self._hidden_states = hidden_states
        self._unused_caches = zip(specs, caches, strict=True)
        try:
            with attending_with(self._attend), suppress(_ReachedHead):
                yield
        finally:
            del self._batch, self._embedded, self._hidden_states, self._unused_caches

    def embed(self, ids: Tensor) -> Tensor:
        out = self._embedded
        self._embedding(out, self._batch.tokens, self._batch.embedding_head_lora)
        return out.to(self._kernels.activation_dtype, copy=True).view(*ids.shape, -1)

    def apply_linear(self, linear: Linear, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], linear.weight.outputs)
        linear(out.view(-1, linear.weight.outputs), x.contiguous().view(-1, linear.weight.inputs), self._batch.adapters)
        return out

    def run_experts(self, layer: ExpertsLayer, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = x.to(self._kernels.activation_dtype).contiguous()
        out = torch.empty_like(x)
        chosen = top_k_index.to(torch.int32).contiguous()
        self._kernels.experts(out, x, chosen, top_k_weights.float().contiguous(), layer, self._batch.adapters)
        return out

    def adapt_router(self, target: int, x: Tensor, matrix: Tensor, logits: Tensor) -> Tensor:
        """Adds only what the adapters change, so that the logits keep the precision in which the router made them."""
        if self._batch.adapters is None:
            return logits
        dtype = self._kernels.activation_dtype
        experts = logits.shape[-1]
        rounded = logits.reshape(-1, experts).to(dtype)
        adapted = rounded.clone()
        inputs = x.reshape(len(adapted), -1).to(dtype).contiguous()
        self._kernels.lora(adapted, inputs, self._batch.adapters, target, (experts,))
        return logits + (adapted.to(logits.dtype) - rounded.to(logits.dtype)).view_as(logits)

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """Takes [1, heads, tokens, size], already rotated, and returns [1, tokens, heads, size]. `s_aux` is sinks."""
        spec, cache = next(self._unused_caches)
        assert isinstance(spec, AttentionSpec)
        assert isinstance(cache, LayerKV)
        heads = spec.heads
        rows = query.shape[2]
        qkv = torch.cat([query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
        if scaling is not None and scaling != heads.size**-0.5:  # the kernel divides scores by sqrt(size)
            qkv[:, : heads.queries] *= scaling * heads.size**0.5
        qkv = qkv.to(self._kernels.activation_dtype).reshape(rows, -1)
        out = qkv.new_zeros(rows, heads.queries * heads.size)
        paged = self._batch.paged[cache.column]
        no_rotation = qkv.new_empty(rows, 0, dtype=torch.float32)
        self._kernels.rotate_and_store(qkv, cache.pages, paged, heads, no_rotation, (), False, None, spec.scales)
        window = spec.window or NO_WINDOW
        sinks = None if s_aux is None else s_aux.float()
        self._kernels.attention(
            out, qkv, cache.pages, paged, heads, window, float(softcap or 0), sinks, False, spec.scales
        )
        return out.view(1, rows, heads.queries, heads.size)

    def keep_hidden_states(self, x: Tensor) -> Tensor:
        self._hidden_states.copy_(x.reshape(-1, x.shape[-1]))
        raise _ReachedHead
