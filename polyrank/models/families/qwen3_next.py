"""Qwen3-Next and Qwen3.5's decoder: Gated DeltaNet in most layers, and attention with an output gate in the rest."""

from typing import Any, ClassVar

import torch

from polyrank.errors import ConfigError
from polyrank.kernels.interface import DeltaRule
from polyrank.layers.attention import AttentionVariant
from polyrank.layers.block import Block, Layer
from polyrank.layers.columns import Columns
from polyrank.layers.recurrent import GatedDeltaNet
from polyrank.lora.targets import Shard
from polyrank.models.dialect import Dialect, head_size_of
from polyrank.models.families.qwen3_moe import mlp_or_experts
from polyrank.models.family import Family
from polyrank.models.layer_loader import LayerLoader, fused_runs


class Qwen3Next(Family):
    unused_prefixes: ClassVar[tuple[str, ...]] = ("mtp.",)  # the layer that predicts further tokens

    def dialect(self, text_config: Any) -> Dialect:
        return Dialect(head_norms=True, norm_offset=1.0)

    def check(self, config: Any) -> None:
        super().check(config)
        activation = config.get_text_config().hidden_act
        if activation != "silu":
            raise ConfigError(f"The activation {activation!r} is not supported in Gated DeltaNet")

    def layer(self, loader: LayerLoader) -> Layer:
        is_linear = loader.config.layer_types[loader.index] == "linear_attention"
        mixer = _delta_net(loader) if is_linear else _gated_attention(loader)
        return loader.pre_norm_layer(mixer, mlp_or_experts(loader))


def _ungrouped(groups: int, widths: list[int]) -> list[list[int]]:
    """For outputs that come in groups, each with parts of these widths: the columns of each part, over all groups."""
    parts = torch.arange(groups * sum(widths)).view(groups, -1).split(widths, dim=1)
    return [part.flatten().tolist() for part in parts]


def _gated_attention(loader: LayerLoader) -> Block:
    """Each head has its query and then its gate in `q_proj`."""
    config = loader.config
    kernels = loader.weights.kernels
    size = head_size_of(config)
    key_width = config.num_key_value_heads * size
    own_queries, own_keys = loader.own_heads()
    qkv = loader.column_parallel(
        [f"self_attn.{part}_proj" for part in "qkv"],
        [2 * config.num_attention_heads * size, key_width, key_width],
        [range(2 * own_queries.start, 2 * own_queries.stop), own_keys, own_keys],
    )
    queries, gates = _ungrouped(len(own_queries) // size, [size, size])
    variant = AttentionVariant(
        qkv_columns=Columns(kernels, "selected qkv", [*queries, *range(2 * len(own_queries), qkv.weight.outputs)]),
        gate_columns=Columns(kernels, "attention gates", gates),
    )
    return loader.attention(qkv=qkv, variant=variant)


def _delta_net(loader: LayerLoader) -> Block:
    config = loader.config
    placement = loader.placement
    key_size = config.linear_key_head_dim
    value_size = config.linear_value_head_dim
    heads = config.linear_num_value_heads
    own_heads = placement.columns(heads, 1)
    own_keys = placement.columns(config.linear_num_key_heads, key_size)
    own_values = placement.columns(heads, value_size)
    key_width = config.linear_num_key_heads * key_size
    value_width = heads * value_size
    channels = 2 * key_width + value_width
    own_channels = fused_runs([key_width, key_width, value_width], [own_keys, own_keys, own_values])
    rule = DeltaRule(
        key_heads=len(own_keys) // key_size,
        key_size=key_size,
        value_heads=len(own_heads),
        value_size=value_size,
        decay_rates=-loader.floats("linear_attn.A_log", heads, own=[own_heads]).exp(),
        decay_bias=loader.floats("linear_attn.dt_bias", heads, own=[own_heads]),
    )

    orders = None
    if config.model_type == "qwen3_next":  # it fuses the projections, with their outputs grouped by key head
        own_qkvz = placement.columns(
            config.linear_num_key_heads, (channels + value_width) // config.linear_num_key_heads
        )
        own_gates = range(2 * own_heads.start, 2 * own_heads.stop)
        qkvz = loader.column_parallel(["linear_attn.in_proj_qkvz"], [channels + value_width], [own_qkvz])
        gates = loader.column_parallel(["linear_attn.in_proj_ba"], [2 * heads], [own_gates])
        orders = _orders_by_key_head(loader, rule)
    else:
        shards = [Shard(outputs=own_channels), Shard(outputs=(own_values,))]
        qkvz = loader.linear(["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"], [channels, value_width], shards)
        gates = loader.column_parallel(["linear_attn.in_proj_b", "linear_attn.in_proj_a"], [heads] * 2, [own_heads] * 2)
    taps = config.linear_conv_kernel_dim
    return GatedDeltaNet(
        qkvz=qkvz,
        gates=gates,
        convolution=loader.convolution("linear_attn.conv1d", channels, taps, own_channels, gated=False),
        rule=rule,
        norm=loader.norm("linear_attn.norm", value_size, offset=0),
        output=loader.row_parallel("linear_attn.out_proj", value_width, own_values),
        orders=orders,
    )


def _orders_by_key_head(loader: LayerLoader, rule: DeltaRule) -> tuple[Columns, Columns]:
    kernels = loader.weights.kernels
    group = rule.value_heads // rule.key_heads
    q, k, v, z = _ungrouped(rule.key_heads, [rule.key_size] * 2 + [group * rule.value_size] * 2)
    b, a = _ungrouped(rule.key_heads, [group, group])
    return Columns(kernels, "ordered qkvz", q + k + v + z), Columns(kernels, "ordered gates", b + a)
