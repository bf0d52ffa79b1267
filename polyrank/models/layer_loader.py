"""Makes the blocks of one decoder layer from a checkpoint's tensors. A family composes its layers with it."""

import itertools
from dataclasses import dataclass
from typing import Any

from polyrank.kernels.interface import Heads
from polyrank.layers.attention import Attention
from polyrank.layers.block import Layer, Sublayer
from polyrank.layers.linear import Linear
from polyrank.layers.mlp import GatedMlp
from polyrank.layers.norm import AdaptedNorm
from polyrank.layers.workspace import Buffer
from polyrank.lora.targets import DECODER, Shard
from polyrank.models.dialect import Dialect, gate_of
from polyrank.models.placement import Placement
from polyrank.models.weights import Weights


def head_size_of(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


@dataclass(frozen=True, kw_only=True)
class LayerLoader:
    """Its methods take module names within the layer, and keep only this rank's shard."""

    config: Any  # transformers' for the text model
    dialect: Dialect
    weights: Weights
    placement: Placement
    path: str  # of the layer's module
    index: int
    rotation: Buffer  # where the decoder puts this layer's cosines and sines

    def layer_from_dialect(self) -> Layer:
        """Attention and then a gated MLP, as in Llama, with the dialect's differences."""
        if self.dialect.sandwich:
            return [
                Sublayer(self.norm("input_layernorm"), self.attention(), self.norm("post_attention_layernorm")),
                Sublayer(self.norm("pre_feedforward_layernorm"), self.mlp(), self.norm("post_feedforward_layernorm")),
            ]
        return [
            Sublayer(self.norm("input_layernorm"), self.attention()),
            Sublayer(self.norm("post_attention_layernorm"), self.mlp()),
        ]

    def norm(self, name: str, width: int | None = None, gain: float = 1.0) -> AdaptedNorm:
        return self.weights.norm(
            module=f"{self.path}.{name}",
            width=width or self.config.hidden_size,
            eps=self.config.rms_norm_eps,
            offset=self.dialect.norm_offset,
            part=DECODER,
            gain=gain,
        )

    def attention(self, name: str = "self_attn") -> Attention:
        config = self.config
        size = head_size_of(config)
        query_width = config.num_attention_heads * size
        key_width = config.num_key_value_heads * size
        own_queries = self.placement.columns(config.num_attention_heads, size)
        own_keys = self.placement.columns(config.num_key_value_heads, size)
        names = [f"{name}.{part}_proj" for part in (["qkv"] if self.dialect.fused else "qkv")]
        qkv = self.column_parallel(names, [query_width, key_width, key_width], [own_queries, own_keys, own_keys])
        head_norms = []
        if self.dialect.head_norms:
            # The kernel divides scores by sqrt(size), so any other factor goes into the queries' norm.
            gain = (size / config.query_pre_attn_scalar) ** 0.5 if self.dialect.scaled else 1.0
            head_norms = [self.norm(f"{name}.q_norm", size, gain), self.norm(f"{name}.k_norm", size)]
        return Attention(
            qkv=qkv,
            output=self.row_parallel(f"{name}.o_proj", query_width, own_queries),
            heads=Heads(len(own_queries) // size, len(own_keys) // size, size),
            rotation=self.rotation,
            window=self._window(),
            head_norms=head_norms,
        )

    def mlp(self, name: str = "mlp") -> GatedMlp:
        width = self.config.intermediate_size
        own = self.placement.inner(width)
        names = [f"{name}.{part}_proj" for part in (["gate_up"] if self.dialect.fused else ["gate", "up"])]
        gate_up = self.column_parallel(names, [width, width], [own, own])
        return GatedMlp(gate_up, self.row_parallel(f"{name}.down_proj", width, own), gate_of(self.config))

    def column_parallel(self, names: list[str], widths: list[int], own_outputs: list[range]) -> Linear:
        """Fuses projections of the hidden states. They are one module each, or all in a single one."""
        if len(names) == len(widths):
            return self._linear(names, widths, self.config.hidden_size, [Shard(outputs=(own,)) for own in own_outputs])
        starts = itertools.accumulate(widths, initial=0)
        runs = [range(start + own.start, start + own.stop) for start, own in zip(starts, own_outputs, strict=False)]
        return self._linear(names, [sum(widths)], self.config.hidden_size, [Shard(outputs=tuple(runs))])

    def row_parallel(self, name: str, inputs: int, own_inputs: range) -> Linear:
        """A projection back to the hidden size."""
        return self._linear([name], [self.config.hidden_size], inputs, [Shard(inputs=own_inputs)])

    def _linear(self, names: list[str], widths: list[int], inputs: int, shards: list[Shard]) -> Linear:
        modules = [f"{self.path}.{name}" for name in names]
        return self.weights.linear(modules, widths, inputs, DECODER, cuts=shards if self.placement.tp_size > 1 else ())

    def _window(self) -> int | None:
        layer_types = getattr(self.config, "layer_types", None)
        if not self.dialect.sliding or (layer_types and layer_types[self.index] != "sliding_attention"):
            return None
        return self.config.sliding_window or None
