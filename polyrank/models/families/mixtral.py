"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from typing import Any

from polyrank.layers.block import Layer
from polyrank.layers.experts import Router
from polyrank.models.dialect import DIALECTS, Dialect
from polyrank.models.family import Family
from polyrank.models.layer_loader import LayerLoader


class Mixtral(Family):
    renames = (
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"(\.experts\.\d+)\.w1\b", r"\1.gate_proj"),
        (r"(\.experts\.\d+)\.w3\b", r"\1.up_proj"),
        (r"(\.experts\.\d+)\.w2\b", r"\1.down_proj"),
    )

    def dialect(self, text_config: Any) -> Dialect:
        return DIALECTS["mistral"]

    def layer(self, loader: LayerLoader) -> Layer:
        config = loader.config
        router = Router(loader.linear(["mlp.gate"], [config.num_local_experts]), config.num_experts_per_tok)
        experts = loader.experts("mlp.experts", router, config.intermediate_size)
        return loader.pre_norm_layer(loader.attention(), experts)
