"""Runs transformers' forward pass over a step's tokens, with our linear layers, embedding and paged attention in it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import NO_WINDOW
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.cache_spec import CacheSpec, attention_spec
from polyrank.layers.linear import Linear
from polyrank.layers.workspace import Buffer, Workspace
from polyrank.lora.targets import DECODER
from polyrank.models.general.probe import Behaviour, embedding_scale
from polyrank.models.general.skeleton import ATTENTION, Skeleton, attending_with, is_transposed, linear_shape, take_over
from polyrank.models.placement import WHOLE
from polyrank.models.vocabulary import VocabularySpec, load_vocabulary
from polyrank.models.weights import Weights

_LIVE_ACTIVATIONS = 8  # the most tensors that a layer is taken to hold at once, each as wide as its widest


class _ReachedHead(Exception):
    """Ends transformers' forward pass, since the runner computes only the logits that it needs."""


class GeneralModel:
    """A `Model` to which a whole step is one sequence of tokens, with their positions given.

    Everything but attention works token by token, so only attention and the adapters need to know whose a token is.
    """

    capturable = False  # transformers' code may allocate, and read values on the host
    rope_switch: int | None = None
    placement = WHOLE
    all_reduce: Callable[[Tensor], None] | None = None

    def __init__(self, config: Any, behaviour: Behaviour, weights: Weights, tied: bool, added_tokens: int) -> None:
        self.kernels: Kernels = weights.kernels
        self.cache_specs: Sequence[CacheSpec] = [
            attention_spec(self.kernels, call.heads, call.window) for call in behaviour.attention
        ]
        skeleton = Skeleton(config)
        spec = VocabularySpec(
            embedding_path=skeleton.embedding_path,
            head_path=skeleton.head_path,
            tokens=skeleton.embedding.num_embeddings,
            width=skeleton.embedding.embedding_dim,
            tied=tied,
            embedding_scale=embedding_scale(skeleton.embedding, self.kernels.dtype),
            logit_scale=behaviour.logit_scale,
            logit_soft_cap=behaviour.logit_soft_cap,
        )
        self.vocabulary = load_vocabulary(spec, weights, added_tokens, WHOLE)
        self.residual = Buffer("residual", spec.width, torch.float32)
        self.hidden_states = Buffer("hidden states", spec.width, self.kernels.activation_dtype)
        self._linears = self._load(skeleton, weights)
        self._module = skeleton.model
        widest = max(linear.weight.outputs for linear in self._linears)
        self.scratch_row_bytes = _LIVE_ACTIVATIONS * widest * torch.float32.itemsize

        # The step that is being computed. transformers hands our layers nothing but their inputs.
        self._batch: Batch
        self._work: Workspace
        self._unused_caches: Iterator[tuple[CacheSpec, LayerCache]]

    def buffers(self) -> Sequence[Buffer]:
        return [self.residual, self.hidden_states]

    def linears(self) -> Sequence[Linear]:
        return self._linears

    def abridged(self) -> "GeneralModel":
        return self

    def forward(self, batch: Batch, work: Workspace, caches: Sequence[LayerCache]) -> None:
        self.kernels.graph_break(partial(self._run, batch, work, caches))

    def _load(self, skeleton: Skeleton, weights: Weights) -> list[Linear]:
        dtype = self.kernels.activation_dtype
        device = self.kernels.device
        linears = []
        for path, module in skeleton.linears.items():
            outputs, inputs = linear_shape(module)
            linears.append(weights.linear([path], [outputs], inputs, DECODER, transposed=is_transposed(module)))
            take_over(module, partial(self._apply_linear, linears[-1]), dtype, device)
        take_over(skeleton.embedding, self._embed, dtype, device)
        take_over(skeleton.head, self._keep_hidden_states, dtype, device)
        others = {}
        for name, empty in skeleton.other_tensors().items():
            value = weights.take(name, *empty.shape)
            others[name] = weights.on_device(value, dtype if value.is_floating_point() else value.dtype)
        skeleton.fill(others)
        skeleton.model.to(device)
        skeleton.use_attention(ATTENTION)
        return linears

    def _run(self, batch: Batch, work: Workspace, caches: Sequence[LayerCache]) -> None:
        self._batch = batch
        self._work = work
        self._unused_caches = zip(self.cache_specs, caches, strict=True)
        tokens = batch.tokens[None].long()
        positions = batch.positions[None].long()
        try:
            with attending_with(self._attend), torch.inference_mode(), suppress(_ReachedHead):
                self._module(input_ids=tokens, position_ids=positions, use_cache=False)
        finally:
            del self._batch, self._work, self._unused_caches

    def _embed(self, ids: Tensor) -> Tensor:
        assert self.vocabulary.embedding
        out = self._work[self.residual]
        self.vocabulary.embedding(out, self._batch.tokens, self._batch.embedding_head_lora)
        return out.to(self.kernels.activation_dtype, copy=True).view(*ids.shape, -1)

    def _apply_linear(self, linear: Linear, x: Tensor) -> Tensor:
        out = x.new_empty(*x.shape[:-1], linear.weight.outputs)
        linear(out.view(-1, linear.weight.outputs), x.contiguous().view(-1, linear.weight.inputs), self._batch.adapters)
        return out

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None = None,
        scaling: float | None = None,
        softcap: float | None = None,
        **_: Any,
    ) -> Tensor:
        """Takes [1, heads, tokens, size], already rotated, and returns [1, tokens, heads, size]."""
        spec, cache = next(self._unused_caches)
        heads = spec.heads
        rows = query.shape[2]
        qkv = torch.cat([query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
        if scaling is not None and scaling != heads.size**-0.5:  # the kernel divides scores by sqrt(size)
            qkv[:, : heads.queries] *= scaling * heads.size**0.5
        qkv = qkv.to(self.kernels.activation_dtype).reshape(rows, -1)
        out = qkv.new_zeros(rows, heads.queries * heads.size)
        paged = self._batch.paged[cache.column]
        no_rotation = qkv.new_empty(rows, 0, dtype=torch.float32)
        self.kernels.rotate_and_store(qkv, cache.pages, paged, heads, no_rotation, ())
        self.kernels.attention(out, qkv, cache.pages, paged, heads, spec.window or NO_WINDOW, float(softcap or 0))
        return out.view(1, rows, heads.queries, heads.size)

    def _keep_hidden_states(self, x: Tensor) -> Tensor:
        self._work[self.hidden_states].copy_(x.reshape(-1, x.shape[-1]))
        raise _ReachedHead
