"""Makes the blocks of one decoder layer from a checkpoint's tensors. A family composes its layers with it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from polyrank.kernels.interface import Convolution, Gate, Heads
from polyrank.layers.attention import PLAIN, Attention, AttentionVariant
from polyrank.layers.block import AllReduce, Block, Layer, Sublayer
from polyrank.layers.experts import MixtureOfExperts, Router
from polyrank.layers.linear import Linear
from polyrank.layers.mlp import GatedMlp
from polyrank.layers.norm import AdaptedNorm
from polyrank.layers.workspace import Buffer
from polyrank.lora.sharding import rows_of
from polyrank.lora.targets import DECODER, Shard
from polyrank.models.dialect import Dialect, gate_of, head_size_of, norm_eps_of
from polyrank.models.expert_weights import ExpertsSpec, load_experts
from polyrank.models.placement import Placement
from polyrank.models.weights import Weights


def fused_runs(widths: Sequence[int], own_outputs: Sequence[range]) -> tuple[range, ...]:
    """A rank's outputs of a module that holds several projections, one after another, given its outputs of each."""
    starts = itertools.accumulate(widths, initial=0)
    return tuple(range(start + own.start, start + own.stop) for start, own in zip(starts, own_outputs, strict=False))


@dataclass(frozen=True, kw_only=True)
class LayerLoader:
    """Its methods take module names within the layer, and keep only this rank's shard."""

    config: Any  # transformers' for the text model, with this layer's own settings
    dialect: Dialect
    weights: Weights
    placement: Placement
    path: str  # of the layer's module
    index: int
    earlier_layers: Sequence[Layer]  # this rank's
    rotation: Buffer  # where the decoder puts this layer's cosines and sines
    query_scales: Buffer | None  # where it puts a factor for each row's queries
    residual: Buffer
    all_reduce: AllReduce

    def layer_from_dialect(self) -> Layer:
        """Attention and then a gated MLP, as in Llama, with the dialect's differences."""
        if self.dialect.sandwich:
            return [
                Sublayer(self.norm("input_layernorm"), self.attention(), self.norm("post_attention_layernorm")),
                Sublayer(self.norm("pre_feedforward_layernorm"), self.mlp(), self.norm("post_feedforward_layernorm")),
            ]
        return self.pre_norm_layer(self.attention(), self.mlp())

    def pre_norm_layer(self, mixer: Block, mlp: Block, output_scale: float = 1.0) -> Layer:
        """Two blocks, each after its norm, with Llama's names for those."""
        return [
            Sublayer(self.norm("input_layernorm"), mixer, output_scale=output_scale),
            Sublayer(self.norm("post_attention_layernorm"), mlp, output_scale=output_scale),
        ]

    def norm(self, name: str, width: int | None = None, gain: float = 1.0, offset: float | None = None) -> AdaptedNorm:
        return self.weights.norm(
            module=f"{self.path}.{name}",
            width=width or self.config.hidden_size,
            eps=norm_eps_of(self.config),
            offset=self.dialect.norm_offset if offset is None else offset,
            part=DECODER,
            gain=gain,
        )

    def floats(self, name: str, *shape: int, own: Sequence[range] = ()) -> Tensor:
        """A small parameter, in float32 on the device. With `own`, only those runs of its first dimension."""
        values = self.weights.take(f"{self.path}.{name}", *shape)
        if own:
            values = rows_of(values.reshape(len(values), -1), own).view(-1, *shape[1:])
        return self.weights.on_device(values, torch.float32)

    def own_heads(self) -> tuple[range, range]:
        """This rank's columns of the queries, and of the keys or the values."""
        size = head_size_of(self.config)
        own_queries = self.placement.columns(self.config.num_attention_heads, size)
        return own_queries, self.placement.columns(self.config.num_key_value_heads, size)

    def attention(
        self,
        name: str = "self_attn",
        *,
        qkv: Linear | None = None,
        output: str = "o_proj",
        head_norms: Sequence[AdaptedNorm] = (),
        variant: AttentionVariant = PLAIN,
    ) -> Attention:
        """`qkv` and `head_norms` are loaded as the dialect says, unless they are given."""
        config = self.config
        size = head_size_of(config)
        query_width = config.num_attention_heads * size
        key_width = config.num_key_value_heads * size
        own_queries, own_keys = self.own_heads()
        if qkv is None:
            names = [f"{name}.{part}_proj" for part in (["qkv"] if self.dialect.fused else "qkv")]
            qkv = self.column_parallel(names, [query_width, key_width, key_width], [own_queries, own_keys, own_keys])
        if self.dialect.head_norms and not head_norms:
            # The kernel divides scores by sqrt(size), so any other factor goes into the queries' norm.
            gain = (size / config.query_pre_attn_scalar) ** 0.5 if self.dialect.scaled else 1.0
            head_norms = [self.norm(f"{name}.q_norm", size, gain), self.norm(f"{name}.k_norm", size)]
        own_key_heads = range(own_keys.start // size, own_keys.stop // size)
        return Attention(
            qkv=qkv,
            output=self.row_parallel(f"{name}.{output}", query_width, own_queries),
            heads=Heads(len(own_queries) // size, len(own_keys) // size, size),
            rotation=self.rotation,
            window=self._window(),
            head_norms=head_norms,
            variant=replace(variant, query_scales=self.query_scales),
            kv_scales=self.weights.kv_scales(f"{self.path}.{name}", config.num_key_value_heads, own_key_heads),
        )

    def mlp(
        self,
        name: str = "mlp",
        width: int | None = None,
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> GatedMlp:
        width = width or self.config.intermediate_size
        own = self.placement.inner(width)
        gate, up, down = (f"{name}.{part}" for part in parts)
        names = [f"{name}.gate_up_proj"] if self.dialect.fused else [gate, up]
        gate_up = self.column_parallel(names, [width, width], [own, own])
        return GatedMlp(gate_up, self.row_parallel(down, width, own), gate_of(self.config))

    def experts(
        self,
        name: str,
        router: Router,
        width: int,
        *,
        shared: GatedMlp | None = None,
        activation: Gate | None = None,
        transposed: bool = False,
        interleaved: bool = False,
    ) -> MixtureOfExperts:
        spec = ExpertsSpec(
            path=f"{self.path}.{name}",
            count=router.linear.widths[0],
            hidden=self.config.hidden_size,
            inner=width,
            activation=activation or gate_of(self.config),
            transposed=transposed,
            interleaved=interleaved,
        )
        return MixtureOfExperts(router, load_experts(spec, self.weights, self.placement.inner(width)), shared)

    def convolution(self, name: str, channels: int, taps: int, own: Sequence[range], gated: bool) -> Convolution:
        weight = self.floats(f"{name}.weight", channels, 1, taps, own=own)
        bias = self.floats(f"{name}.bias", channels, own=own) if f"{self.path}.{name}.bias" in self.weights else None
        return Convolution(weight[:, 0].T.contiguous(), bias, gated)

    def column_parallel(self, names: list[str], widths: list[int], own_outputs: list[range]) -> Linear:
        """Fuses projections of the hidden states. They are one module each, or all in a single one."""
        if len(names) == len(widths):
            return self.linear(names, widths, [Shard(outputs=(own,)) for own in own_outputs])
        return self.linear(names, [sum(widths)], [Shard(outputs=fused_runs(widths, own_outputs))])

    def row_parallel(self, name: str, inputs: int, own_inputs: range) -> Linear:
        """A projection back to the hidden size."""
        return self.linear([name], [self.config.hidden_size], [Shard(inputs=own_inputs)], inputs)

    def linear(self, names: list[str], widths: list[int], shards: Sequence[Shard] = (), inputs: int = 0) -> Linear:
        """Fuses modules with the same inputs, by default the hidden states. Without `shards`, every rank has it all."""
        modules = [f"{self.path}.{name}" for name in names]
        cuts = shards if self.placement.tp_size > 1 else ()
        return self.weights.linear(modules, widths, inputs or self.config.hidden_size, DECODER, cuts=cuts)

    def _window(self) -> int | None:
        layer_types = getattr(self.config, "layer_types", None)
        if not self.dialect.sliding or (layer_types and layer_types[self.index] != "sliding_attention"):
            return None
        return self.config.sliding_window or None
