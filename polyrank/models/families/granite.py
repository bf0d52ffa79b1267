"""Granite and GraniteMoE: Llama with multipliers on the embedding, the scores, the blocks' outputs and the logits."""

from functools import partial
from typing import Any

import torch

from polyrank.layers.block import Block, Layer
from polyrank.layers.experts import Router
from polyrank.models.decoder import OuterLayers
from polyrank.models.dialect import Dialect, head_size_of
from polyrank.models.family import Family
from polyrank.models.layer_loader import LayerLoader


class Granite(Family):
    def dialect(self, text_config: Any) -> Dialect:
        return Dialect()

    def outer_layers(self, config: Any) -> OuterLayers:
        query_scale = config.attention_multiplier * head_size_of(config) ** 0.5  # the kernel divides by that root
        return OuterLayers(
            embedding_scale=config.embedding_multiplier,
            query_scales=partial(torch.full_like, fill_value=query_scale, dtype=torch.float32),
            logit_scale=1 / config.logits_scaling,
        )

    def layer(self, loader: LayerLoader) -> Layer:
        return loader.pre_norm_layer(loader.attention(), self.mlp(loader), loader.config.residual_multiplier)

    def mlp(self, loader: LayerLoader) -> Block:
        return loader.mlp()


class GraniteMoe(Granite):
    renames = (
        (r"\.block_sparse_moe\.input_linear\.weight$", ".block_sparse_moe.experts.gate_up_proj"),
        (r"\.block_sparse_moe\.output_linear\.weight$", ".block_sparse_moe.experts.down_proj"),
        (r"\.block_sparse_moe\.router\.layer\b", ".block_sparse_moe.router"),
    )

    def mlp(self, loader: LayerLoader) -> Block:
        config = loader.config
        logits = loader.linear(["block_sparse_moe.router"], [config.num_local_experts])
        router = Router(logits, config.num_experts_per_tok)
        return loader.experts("block_sparse_moe.experts", router, config.intermediate_size)
