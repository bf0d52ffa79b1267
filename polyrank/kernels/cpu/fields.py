"""Checks tensors, and turns them into the fields of the structs in csrc/. The C++ side trusts its pointers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polyrank.kernels.cpu import packing
from polyrank.kernels.cpu.library import Field
from polyrank.kernels.interface import MAX_STACK, ExpertMatrices, Gate, LoraRows, Norm, Weight

LORA_TILE_ROWS = 24  # mirrors csrc/lora.h

Fields = tuple[Field, ...]

NO_LORA: Fields = (0,) * 21  # as many fields as `lora` returns


def checked(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns the tensor if it has this shape and type."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError(f"Expected a contiguous {dtype} CPU tensor {shape}, got {tensor.dtype} {tuple(tensor.shape)}")
    return tensor


def optional(tensor: Tensor | None, *shape: int) -> Tensor | None:
    return None if tensor is None else checked(tensor, *shape)


def stride_of(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """Like `checked`, for a tensor whose first dimension may have a wider stride. Returns that stride."""
    strides = tensor.stride()
    if tensor.shape != shape or tensor.dtype != dtype or strides[-1] != 1 or not tensor.is_cpu:
        raise ValueError(f"Expected a {dtype} CPU tensor {shape}, got {tensor.dtype} {tuple(tensor.shape)}")
    return strides[0]


def norm_weights(norms: Sequence[Norm | None], rows: int, width: int) -> tuple[list[Tensor | None], int]:
    """Returns the norms' checked weights, and the stride from one row's weights to the next row's."""
    shape = (rows, width) if norms[0] and norms[0].weight.ndim == 2 else (width,)
    weights = [checked(norm.weight, *shape) if norm else None for norm in norms]
    return weights, width * (len(shape) - 1)


def activation(gate: Gate) -> Fields:
    return float(gate.linear), float(gate.cubic), float(gate.limit), float(gate.offset), int(gate.plain_sigmoid)


def linear(out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None, vnni: bool) -> Fields:
    rows = x.shape[0]
    outputs = weight.outputs
    buffers = checked(out, rows, outputs), checked(x, rows, weight.inputs)
    return *buffers, *_matrix(weight, optional(bias, outputs), rows, outputs, vnni)


def gated_linear(out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None, vnni: bool) -> Fields:
    rows = x.shape[0]
    outputs = weight.outputs
    buffers = checked(out, rows, outputs // 2), checked(x, rows, weight.inputs)
    return *buffers, *_matrix(weight, optional(bias, outputs), rows, outputs, vnni)


def expert_linear(
    out: Tensor | None, x: Tensor | None, matrices: ExpertMatrices, experts: int, rows: int, vnni: bool
) -> Fields:
    """One of `out` and `x` is the kernel's own scratch, and is None here."""
    weight = matrices.weight
    if weight.outputs != experts * matrices.stride:
        raise ValueError(f"Expected the matrices of {experts} experts")
    buffers = optional(out, rows, matrices.outputs), optional(x, rows, weight.inputs)
    return *buffers, *_matrix(weight, optional(matrices.bias, experts, matrices.outputs), rows, matrices.outputs, vnni)


def _matrix(weight: Weight, bias: Tensor | None, rows: int, outputs: int, vnni: bool) -> Fields:
    factors = (None, weight.scales) if weight.is_mxfp4 else (weight.scales, weight.zeros)
    return weight.data, bias, *factors, rows, outputs, weight.inputs, weight.group, packing.format_of(weight, vnni)


def lora(
    out: Tensor,
    x: Tensor | None,
    inputs: int,
    rows: LoraRows,
    dtype: torch.dtype,
    target: int,
    widths: Sequence[int],
    embedding_scale: float = 1.0,
) -> Fields:
    table = rows.table
    tiles = rows.tiles.shape[0]
    three_widths = (*widths, 0, 0)[:3]
    if rows.tile_rows > LORA_TILE_ROWS or len(widths) > 3 or table.values.dtype != dtype:
        raise ValueError("These tiles, slices or adapter values were not made for these kernels")
    return (
        checked(out, out.shape[0], sum(widths)),
        x,
        checked(rows.tiles, tiles, 2 + MAX_STACK, dtype=torch.int32),
        checked(rows.scales, tiles, MAX_STACK),
        table.values,
        table.pages,
        table.entries,
        table.scales,
        tiles,
        inputs,
        out.shape[1],
        table.page_size.bit_length() - 1,
        table.values.shape[1],
        table.pages.shape[1],
        table.entries.shape[1],
        target,
        len(widths),
        *three_widths,
        float(embedding_scale),
    )
