"""Runs transformers' forward pass over a step's tokens, with our linear layers, experts and paged attention."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import ExpertsLayer
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.cache_spec import CacheSpec, attention_spec
from polyrank.layers.linear import Linear
from polyrank.layers.workspace import Buffer, Workspace
from polyrank.lora.targets import DECODER, Target
from polyrank.models.expert_weights import load_experts
from polyrank.models.general.experts import WatchedRouter
from polyrank.models.general.probe import Behaviour, embedding_scale
from polyrank.models.general.replacements import Replacements
from polyrank.models.general.skeleton import ATTENTION, Skeleton, is_transposed, linear_shape, take_over
from polyrank.models.placement import WHOLE
from polyrank.models.vocabulary import VocabularySpec, load_vocabulary
from polyrank.models.weights import Weights

LIVE_ACTIVATIONS = 8  # the most tensors that a layer is taken to hold at once, each as wide as its widest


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
            attention_spec(
                self.kernels,
                call.heads,
                call.window,
                weights.kv_scales(call.path, call.heads.keys, range(call.heads.keys)),
            )
            for call in behaviour.attention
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
        assert self.vocabulary.embedding
        self._replacements = Replacements(self.vocabulary.embedding)
        self._linears = self._load_linears(skeleton, weights)
        self._experts = self._load_experts(skeleton, weights, behaviour)
        self._module = self._load_the_rest(skeleton, weights)
        widest = max(linear.weight.outputs for linear in self._linears)
        self.scratch_row_bytes = LIVE_ACTIVATIONS * widest * torch.float32.itemsize

    def buffers(self) -> Sequence[Buffer]:
        return [self.residual, self.hidden_states]

    def linears(self) -> Sequence[Linear]:
        return self._linears

    def experts(self) -> Sequence[tuple[ExpertsLayer, int]]:
        return self._experts

    def abridged(self) -> "GeneralModel":
        return self

    def forward(self, batch: Batch, work: Workspace, caches: Sequence[LayerCache]) -> None:
        self.kernels.graph_break(partial(self._run, batch, work, caches))

    def _load_linears(self, skeleton: Skeleton, weights: Weights) -> list[Linear]:
        dtype = self.kernels.activation_dtype
        device = self.kernels.device
        linears = []
        for path, module in skeleton.linears.items():
            outputs, inputs = linear_shape(module)
            linears.append(weights.linear([path], [outputs], inputs, DECODER, transposed=is_transposed(module)))
            take_over(module, partial(self._replacements.apply_linear, linears[-1]), dtype, device)
        take_over(skeleton.embedding, self._replacements.embed, dtype, device)
        take_over(skeleton.head, self._replacements.keep_hidden_states, dtype, device)
        return linears

    def _load_experts(
        self, skeleton: Skeleton, weights: Weights, behaviour: Behaviour
    ) -> list[tuple[ExpertsLayer, int]]:
        experts = []
        for spec, choices in behaviour.experts.items():
            layer = load_experts(spec, weights)
            run = partial(self._replacements.run_experts, layer)
            take_over(skeleton.experts[spec.path], run, self.kernels.activation_dtype, self.kernels.device)
            experts.append((layer, choices))
        for path, module in skeleton.routers.items():
            outputs, inputs = module.weight.shape
            target = weights.add_target(Target(path, DECODER, inputs, outputs))
            module.forward = WatchedRouter(path, module, partial(self._replacements.adapt_router, target))
        return experts

    def _load_the_rest(self, skeleton: Skeleton, weights: Weights) -> Any:
        """Loads the tensors that stay with transformers, and returns its model."""
        others = {}
        for name, empty in skeleton.other_tensors().items():
            value = weights.take(name, *empty.shape)
            dtype = torch.float32 if skeleton.stays_in_float32(name) else self.kernels.activation_dtype
            others[name] = weights.on_device(value, dtype if value.is_floating_point() else value.dtype)
        skeleton.fill(others)
        skeleton.model.to(self.kernels.device)
        skeleton.use_attention(ATTENTION)
        return skeleton.model

    def _run(self, batch: Batch, work: Workspace, caches: Sequence[LayerCache]) -> None:
        tokens = batch.tokens[None].long()
        positions = batch.positions[None].long()
        step = self._replacements.step(batch, work[self.residual], work[self.hidden_states], self.cache_specs, caches)
        with step, torch.inference_mode():
            self._module(input_ids=tokens, position_ids=positions, use_cache=False)
