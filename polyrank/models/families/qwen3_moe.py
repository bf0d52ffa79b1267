"""Qwen3-MoE and Qwen3-VL-MoE, and the mixture of experts that the later Qwen families have too."""

from typing import Any, ClassVar

import transformers

from polyrank.layers.block import Block, Layer
from polyrank.layers.experts import Router
from polyrank.models.dialect import Dialect
from polyrank.models.families import qwen3_vl
from polyrank.models.families.qwen_images import QwenImages
from polyrank.models.families.qwen_video import Qwen3Videos
from polyrank.models.family import Family, Plugin
from polyrank.models.layer_loader import LayerLoader


def mlp_or_experts(loader: LayerLoader) -> Block:
    """The layer's experts, with a shared one if the config has its width. Some layers, or all, may be dense."""
    config = loader.config
    count = getattr(config, "num_experts", 0)
    skipped = (loader.index + 1) % getattr(config, "decoder_sparse_step", 1)
    if not count or skipped or loader.index in (getattr(config, "mlp_only_layers", None) or ()):
        return loader.mlp()
    shared = None
    if shared_width := getattr(config, "shared_expert_intermediate_size", 0):
        shared = loader.mlp("mlp.shared_expert", shared_width)
        logits = loader.linear(["mlp.gate", "mlp.shared_expert_gate"], [count, 1])
    else:
        logits = loader.linear(["mlp.gate"], [count])
    # The other types always renormalise, whatever their config.json says.
    renormalise = config.norm_topk_prob if config.model_type in ("qwen3_moe", "qwen3_next") else True
    router = Router(logits, config.num_experts_per_tok, renormalise)
    return loader.experts("mlp.experts", router, config.moe_intermediate_size, shared=shared)


class Qwen3Moe(Family):
    def dialect(self, text_config: Any) -> Dialect:
        return Dialect(sliding=True, head_norms=True)

    def layer(self, loader: LayerLoader) -> Layer:
        return loader.pre_norm_layer(loader.attention(), mlp_or_experts(loader))


class Qwen3VlMoeEncoder(qwen3_vl.Qwen3Encoder):
    def build(self, config: Any) -> Any:
        return transformers.Qwen3VLMoeVisionModel(config)


class Qwen3VlMoe(qwen3_vl.Qwen3):
    plugins: ClassVar = {"image": Plugin(QwenImages, Qwen3VlMoeEncoder), "video": Plugin(Qwen3Videos)}

    def layer(self, loader: LayerLoader) -> Layer:
        return loader.pre_norm_layer(loader.attention(), mlp_or_experts(loader))
