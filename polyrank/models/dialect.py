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


def gate_of(config: Any) -> Gate:
    name = getattr(config, "hidden_activation", None) or config.hidden_act
    if name not in _GATES:
        raise ConfigError(f"The activation {name!r} is not supported")
    return _GATES[name]


def check_decoder(config: Any) -> None:
    gate_of(config)
    for name in _UNSUPPORTED:
        if getattr(config, name, None):
            raise ConfigError(f"The model sets {name}, which is not supported")
