"""The ways in which decoders differ from Llama's."""

from dataclasses import dataclass
from typing import Any

from polyrank.errors import ConfigError
from polyrank.kernels.interface import GELU_TANH, SILU, Gate

_GATES = {"silu": SILU, "gelu_pytorch_tanh": GELU_TANH}
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


@dataclass(frozen=True)
class Dialect:
    """How a decoder differs from Llama's. Biases need no field: they are found in the checkpoint."""

    fused: bool = False  # it stores qkv_proj and gate_up_proj, and adapters target those
    head_norms: bool = False  # queries and keys are normalised per head before they rotate
    sliding: bool = False  # it obeys `sliding_window`, on the layers that `layer_types` names or else on all
    sandwich: bool = False  # each block's output is normalised too, before it joins the residual
    norm_offset: float = 0.0  # added to the stored weights of every norm
    # Embeddings are scaled by sqrt(hidden), and attention scores by `query_pre_attn_scalar`. This needs `head_norms`.
    scaled: bool = False
    mrope_section: tuple[int, int, int] | None = None  # M-RoPE: the default counts of time, row and column frequencies
    mrope_interleaved: bool = False


DIALECTS = {
    "llama": Dialect(),
    "mistral": Dialect(sliding=True),
    "qwen2": Dialect(sliding=True),
    "qwen3": Dialect(sliding=True, head_norms=True),
    "phi3": Dialect(sliding=True, fused=True),
    "gemma3_text": Dialect(sliding=True, head_norms=True, sandwich=True, norm_offset=1.0, scaled=True),
}


def layer_config(config: Any, index: int) -> Any:
    """The config with one layer's own settings, for a model whose layers differ in shape."""
    return config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config


def head_size_of(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def norm_eps_of(config: Any) -> float:
    return float(config.rms_norm_eps if hasattr(config, "rms_norm_eps") else config.norm_eps)


def gate_of(config: Any) -> Gate:
    name = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", "silu")
    if name not in _GATES:
        raise ConfigError(f"The activation {name!r} is not supported")
    return _GATES[name]


def check_decoder(config: Any) -> None:
    gate_of(config)
    for name in _UNSUPPORTED:
        if getattr(config, name, None):
            raise ConfigError(f"The model sets {name}, which is not supported")
