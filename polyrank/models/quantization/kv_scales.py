"""Reads the scales that a checkpoint has calibrated for an FP8 KV cache."""

import torch
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.lora.peft.base import Readers

# The names within an attention module, for keys and for values. The last is from before the two had a scale each.
_NAMES = ("k_scale", "k_proj.k_scale", "kv_scale"), ("v_scale", "v_proj.v_scale", "kv_scale")


def kv_scale_readers(readers: Readers) -> Readers:
    endings = tuple(f".{name}" for names in _NAMES for name in names)
    return {name: read for name, read in readers.items() if name.endswith(endings)}


def read_kv_scales(readers: Readers, module: str, heads: int) -> Tensor:
    """Returns an attention module's scales as [key heads, 2], with 1 where it has none.

    Each is rounded up to a power of two. FP8 is as precise under any scale, and this one is applied without rounding.
    """
    scales = torch.ones(heads, 2)
    for column, names in enumerate(_NAMES):
        found = [f"{module}.{name}" for name in names if f"{module}.{name}" in readers]
        if not found:
            continue
        values = readers[found[0]]().double().flatten()
        if len(values) not in (1, heads):
            raise ConfigError(
                f"{found[0]} has {len(values)} values, but an FP8 KV cache takes one, or one for each of {heads} heads"
            )
        scales[:, column] = values.log2().ceil().exp2()
        if not (scales.isfinite() & (scales > 0)).all():
            raise ConfigError(f"{found[0]} is not positive and finite, so it cannot scale an FP8 KV cache")
    return scales
