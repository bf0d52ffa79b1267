"""LFM2: gated short convolutions in most layers, and attention in the rest."""

from typing import Any

from polyrank.kernels.interface import round_up
from polyrank.layers.block import Block, Layer, Sublayer
from polyrank.layers.recurrent import ShortConvolution
from polyrank.models.decoder import OuterLayers
from polyrank.models.dialect import Dialect, head_size_of
from polyrank.models.family import Family
from polyrank.models.layer_loader import LayerLoader


class Lfm2(Family):
    def dialect(self, text_config: Any) -> Dialect:
        return Dialect()

    def outer_layers(self, config: Any) -> OuterLayers:
        return OuterLayers(last_norm="embedding_norm")

    def layer(self, loader: LayerLoader) -> Layer:
        mixer = _convolution(loader) if loader.config.layer_types[loader.index] == "conv" else _attention(loader)
        mlp = loader.mlp("feed_forward", _mlp_width(loader.config), parts=("w1", "w3", "w2"))
        return [Sublayer(loader.norm("operator_norm"), mixer), Sublayer(loader.norm("ffn_norm"), mlp)]


def _attention(loader: LayerLoader) -> Block:
    size = head_size_of(loader.config)
    head_norms = [loader.norm(f"self_attn.{part}_layernorm", size) for part in "qk"]
    return loader.attention(output="out_proj", head_norms=head_norms)


def _convolution(loader: LayerLoader) -> Block:
    channels = loader.config.hidden_size
    own = loader.placement.inner(channels)
    return ShortConvolution(
        loader.column_parallel(["conv.in_proj"], [channels] * 3, [own] * 3),
        loader.convolution("conv.conv", channels, loader.config.conv_L_cache, [own], gated=True),
        loader.row_parallel("conv.out_proj", channels, own),
    )


def _mlp_width(config: Any) -> int:
    width: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return width
    width = 2 * width // 3
    if config.block_ffn_dim_multiplier is None:
        return width
    return round_up(int(config.block_ffn_dim_multiplier * width), config.block_multiple_of)
