"""Reads the tensors that hold all of a layer's experts as [experts, outputs, inputs], quantised or not."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels.interface import Quantised
from polyrank.lora.peft.base import Readers
from polyrank.models.quantization.config import Scheme
from polyrank.models.quantization.unpacking import Stored, gathered

_FUSED = re.compile(r".*\.experts\.(gate_up|down)_proj")
_MXFP4_GROUP = 32

# Given a tensor's name and its shape, whether it is stored [experts, inputs, outputs].
IsTransposed = Callable[[str, torch.Size], bool]


def is_fused_experts(name: str) -> bool:
    return bool(_FUSED.fullmatch(name))


def split_off_experts(
    readers: Readers, schemes: Sequence[Scheme], is_transposed: IsTransposed
) -> tuple[Stored, Readers]:
    """Returns one reader for each fused tensor of experts, with its scales, and the readers of all else."""
    others = dict(readers)
    experts: dict[str, Callable[[], Tensor | Quantised]] = {}
    for key in readers:
        name = key.removesuffix("_blocks")
        if not is_fused_experts(name):
            continue
        read = others.pop(key)
        if key != name:
            experts[name] = partial(_read_mxfp4, name, read, others.pop(f"{name}_scales", None))
        elif f"{name}_scale_inv" in others:
            experts[name] = partial(_read_scaled, name, read, others.pop(f"{name}_scale_inv"), schemes, is_transposed)
        else:
            experts[name] = partial(_read_plain, name, read, is_transposed)
    return experts, others


def _read_plain(name: str, read: Callable[[], Tensor], is_transposed: IsTransposed) -> Tensor:
    tensor = read()
    if tensor.itemsize == 1:
        raise ConfigError(f"{name} is {tensor.dtype}, but the checkpoint has no {name}_scale_inv")
    return tensor.mT if tensor.ndim == 3 and is_transposed(name, tensor.shape) else tensor


def _read_scaled(
    name: str,
    read: Callable[[], Tensor],
    read_scales: Callable[[], Tensor],
    schemes: Sequence[Scheme],
    is_transposed: IsTransposed,
) -> Quantised:
    codes = read()
    scales = read_scales()
    if codes.ndim != 3 or len(scales) != len(codes):
        raise ConfigError(f"{name} and its scales do not have one matrix each for every expert")
    if is_transposed(name, codes.shape):
        codes = codes.mT
        scales = scales.mT if scales.ndim == 3 else scales
    experts = []
    for own_codes, own_scales in zip(codes, scales, strict=True):
        readers = {f"{name}.weight": own_codes.contiguous, f"{name}.weight_scale_inv": own_scales.contiguous}
        matrix = gathered(readers, schemes)[f"{name}.weight"]()
        assert isinstance(matrix, Quantised)
        experts.append(matrix)
    return Quantised(codes, torch.stack([matrix.scales for matrix in experts]), None, experts[0].group)


def _read_mxfp4(name: str, read_blocks: Callable[[], Tensor], read_scales: Callable[[], Tensor] | None) -> Quantised:
    """The blocks are [experts, outputs, groups, 16], with the earlier of two values in a byte's low bits."""
    if read_scales is None:
        raise ConfigError(f"The checkpoint has no tensor {name}_scales")
    blocks = read_blocks()
    scales = read_scales()
    if {blocks.dtype, scales.dtype} != {torch.uint8} or blocks.shape != (*scales.shape, _MXFP4_GROUP // 2):
        raise ConfigError(f"{name} is not MXFP4: that has 16 bytes of blocks for each byte of scales")
    return Quantised(torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(2), scales, None, _MXFP4_GROUP)
