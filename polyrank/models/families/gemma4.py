"""Gemma 4's decoder. Its layers may differ in their heads, share KV, take per-layer inputs, and have experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch.nn import functional

from polyrank.errors import ConfigError
from polyrank.kernels.interface import Norm
from polyrank.layers.attention import Attention, AttentionVariant
from polyrank.layers.batch import Batch
from polyrank.layers.block import Block, Layer, Sublayer
from polyrank.layers.columns import Columns
from polyrank.layers.experts import MlpBesideExperts, Router
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm
from polyrank.layers.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from polyrank.layers.workspace import Buffer, Workspace
from polyrank.lora.targets import DECODER
from polyrank.models import rope
from polyrank.models.decoder import Decoder, OuterLayers
from polyrank.models.dialect import Dialect, gate_of
from polyrank.models.family import Family
from polyrank.models.layer_loader import LayerLoader
from polyrank.models.placement import Placement
from polyrank.models.weights import Weights


def _per_layer_width(config: Any) -> int:
    return int(getattr(config, "hidden_size_per_layer_input", 0) or 0)


class Gemma4Decoder(Decoder):
    """Computes the per-layer inputs after the embedding, if the model has them. Every rank has their whole table."""

    def __init__(self, config: Any, dialect: Dialect, weights: Weights, *, path: str, **options: Any) -> None:
        super().__init__(config, dialect, weights, path=path, **options)
        self._per_layer = self._load_per_layer(config, weights, path) if _per_layer_width(config) else None

    def buffers(self) -> Sequence[Buffer]:
        return [*super().buffers(), *(self._per_layer.buffers() if self._per_layer else ())]

    def linears(self) -> Sequence[Linear]:
        return [*super().linears(), *([self._per_layer.projection] if self._per_layer else ())]

    def _embed(self, batch: Batch, work: Workspace) -> None:
        super()._embed(batch, work)
        if self._per_layer:
            self._per_layer(work[self.residual], batch, work)

    def _load_per_layer(self, config: Any, weights: Weights, path: str) -> PerLayerEmbedding:
        width = _per_layer_width(config)
        all_layers = config.num_hidden_layers * width
        hidden = config.hidden_size
        table = weights.take(f"{path}.embed_tokens_per_layer.weight", config.vocab_size_per_layer_input, all_layers)
        table = functional.pad(table, (0, 0, 0, max(0, self.vocabulary.size - len(table))))
        # The projection is divided by sqrt(hidden) before its norm, which only changes how much that norm's eps counts.
        eps = config.rms_norm_eps * hidden
        return PerLayerEmbedding(
            table=self.kernels.pack(table),
            scale=float(torch.tensor(width**0.5).to(self.kernels.dtype)) * 2**-0.5,
            projection=weights.linear([f"{path}.per_layer_model_projection"], [all_layers], hidden, DECODER),
            norm=weights.norm(f"{path}.per_layer_projection_norm", width, eps, 0, DECODER, gain=2**-0.5),
            pad_token=config.pad_token_id or 0,
        )


class Gemma4Text(Family):
    decoder_class = Gemma4Decoder
    renames: ClassVar[Sequence[tuple[str, str]]] = ((r"^model\.language_model\.", "model."),)
    end_tokens = ("<turn|>",)

    def dialect(self, text_config: Any) -> Dialect:
        return Dialect(sliding=True, scaled=True)

    def check(self, config: Any) -> None:
        config = config.get_text_config()
        gate_of(config)
        rope.check_rope(config)
        if config.use_bidirectional_attention == "all":
            raise ConfigError("The model sets use_bidirectional_attention to 'all', so it does not generate text")

    def check_placement(self, config: Any, placement: Placement) -> None:
        super().check_placement(config, placement)
        if placement.stages > 1 and (_per_layer_width(config) or config.num_kv_shared_layers):
            raise ConfigError("--pipeline-parallel-size is not supported with per-layer inputs or layers that share KV")

    def outer_layers(self, config: Any) -> OuterLayers:
        return OuterLayers(logit_soft_cap=config.final_logit_softcapping or 0.0)

    def layer(self, loader: LayerLoader) -> Layer:
        config = loader.config
        attention = Sublayer(
            loader.norm("input_layernorm"), _attention(loader), loader.norm("post_attention_layernorm")
        )
        has_experts = getattr(config, "enable_moe_block", False)
        feed_forward = Sublayer(
            loader.norm("pre_feedforward_layernorm"),
            _mlp_beside_experts(loader) if has_experts else loader.mlp(width=_mlp_width(loader)),
            loader.norm("post_feedforward_layernorm"),
            sharded=not has_experts,
        )
        layer = [attention, feed_forward]
        if _per_layer_width(config):
            output_norm = loader.norm("post_per_layer_input_norm")
            unread_norm = replace(output_norm, target=None)
            layer.append(Sublayer(unread_norm, _per_layer_input(loader), output_norm, sharded=False))
        scalar = loader.weights.take(f"{loader.path}.layer_scalar", 1)
        layer[-1] = replace(layer[-1], sum_scale=1.0 if scalar.is_meta else float(scalar))
        return layer


def _shares_kv(loader: LayerLoader) -> bool:
    return bool(loader.index >= loader.config.num_hidden_layers - loader.config.num_kv_shared_layers)


def _mlp_width(loader: LayerLoader) -> int:
    config = loader.config
    return int(config.intermediate_size * (2 if config.use_double_wide_mlp and _shares_kv(loader) else 1))


def _attention(loader: LayerLoader) -> Attention:
    config = loader.config
    kernels = loader.weights.kernels
    size = config.head_dim
    is_global = config.layer_types[loader.index] == "full_attention"
    own_queries, own_keys = loader.own_heads()
    queries = range(len(own_queries))
    keys = range(len(own_queries), len(own_queries) + len(own_keys))
    query_norm = loader.norm("self_attn.q_norm", size, gain=size**0.5)  # it undoes the kernel's scale of the scores
    variant = AttentionVariant(normalise_values=True, causal=is_global)
    if _shares_kv(loader):
        parts = "q"
        key_norm = replace(query_norm, target=None)
        unused = [0] * 2 * len(keys)  # keys and values that go to the null page
        columns = Columns(kernels, "selected qkv", [*queries, *unused])
        variant = replace(variant, qkv_columns=columns, shared_cache=_source_of_kv(loader).cache)
        leftovers = tuple(f"{loader.path}.self_attn.{name}." for name in ("k_proj", "v_proj", "k_norm", "v_norm"))
        loader.weights.discard(lambda name: name.startswith(leftovers))
    else:
        parts = "qk" if is_global and config.attention_k_eq_v else "qkv"
        key_norm = loader.norm("self_attn.k_norm", size)
        if parts == "qk":
            variant = replace(variant, qkv_columns=Columns(kernels, "selected qkv", [*queries, *keys, *keys]))
    qkv = loader.column_parallel(
        [f"self_attn.{part}_proj" for part in parts],
        [(config.num_attention_heads if part == "q" else config.num_key_value_heads) * size for part in parts],
        [own_queries if part == "q" else own_keys for part in parts],
    )
    return loader.attention(qkv=qkv, head_norms=[query_norm, key_norm], variant=variant)


def _source_of_kv(loader: LayerLoader) -> Attention:
    """The attention of the last earlier layer of the same type. That has the KV, or shares it itself."""
    layer_types = loader.config.layer_types
    for index in reversed(range(loader.index)):
        block = loader.earlier_layers[index][0].block
        if layer_types[index] == layer_types[loader.index] and isinstance(block, Attention):
            return block
    raise ConfigError(f"Layer {loader.index} is to share the KV of an earlier layer of its type, but there is none")


def _mlp_beside_experts(loader: LayerLoader) -> Block:
    config = loader.config
    hidden = config.hidden_size
    router = Router(
        loader.linear(["router.proj"], [config.num_experts]),
        config.top_k_experts,
        expert_scales=loader.floats("router.per_expert_scale", config.num_experts),
    )
    router_norm = Norm(loader.floats("router.scale", hidden) * hidden**-0.5, config.rms_norm_eps)
    return MlpBesideExperts(
        mlp=loader.mlp(width=_mlp_width(loader)),
        mlp_norm=loader.norm("post_feedforward_layernorm_1"),
        experts=loader.experts("experts", router, config.moe_intermediate_size),
        router_input_norm=AdaptedNorm(loader.weights.kernels, router_norm, target=None),
        experts_input_norm=loader.norm("pre_feedforward_layernorm_2"),
        experts_norm=loader.norm("post_feedforward_layernorm_2"),
        residual=loader.residual,
        all_reduce=loader.all_reduce,
    )


def _per_layer_input(loader: LayerLoader) -> Block:
    config = loader.config
    width = _per_layer_width(config)
    return PerLayerInput(
        gate=loader.linear(["per_layer_input_gate"], [width]),
        output=loader.linear(["per_layer_projection"], [config.hidden_size], inputs=width),
        activation=gate_of(config),
        residual=loader.residual,
        index=loader.index,
        layers=config.num_hidden_layers,
    )
