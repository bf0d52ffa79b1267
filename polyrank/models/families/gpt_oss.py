"""gpt-oss: attention with sinks, a window on every other layer, and experts with biases and a capped activation."""

from typing import Any

import torch

from polyrank.kernels.interface import Gate
from polyrank.layers.attention import AttentionVariant
from polyrank.layers.block import Layer
from polyrank.layers.experts import Router
from polyrank.models.dialect import Dialect
from polyrank.models.family import Family
from polyrank.models.layer_loader import LayerLoader


class GptOss(Family):
    end_tokens = ("<|return|>", "<|call|>")

    def dialect(self, text_config: Any) -> Dialect:
        return Dialect(sliding=True)

    def has_transposed_experts(self, config: Any, name: str, shape: torch.Size) -> bool:
        return True

    def layer(self, loader: LayerLoader) -> Layer:
        config = loader.config
        heads = config.num_attention_heads
        sinks = loader.floats("self_attn.sinks", heads, own=[loader.placement.columns(heads, 1)])
        router = Router(loader.linear(["mlp.router"], [config.num_local_experts]), config.num_experts_per_tok)
        activation = Gate(
            linear=getattr(config, "swiglu_alpha", 1.702), cubic=0, limit=getattr(config, "swiglu_limit", 7), offset=1
        )
        experts = loader.experts(
            "mlp.experts", router, config.intermediate_size, activation=activation, transposed=True, interleaved=True
        )
        return loader.pre_norm_layer(loader.attention(variant=AttentionVariant(sinks=sinks)), experts)
