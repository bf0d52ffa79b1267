"""Matmuls with quantised weights, which are dequantised in registers.

The weights (`codes`) are bytes, [steps, outputs, DEPTH] for steps of DEPTH inputs, so a program reads one contiguous
block a step. With 4 bits, a byte holds an input from the step's first half, and above it the one DEPTH / 2 later.
Scales and zeros are [groups, outputs].
"""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from polyrank.kernels.interface import Quantised, Weight

INT8, FP8, INT4 = (tl.constexpr(kind) for kind in range(3))
KINDS = {torch.int8: INT8.value, torch.float8_e4m3fn: FP8.value, torch.uint8: INT4.value}


def pack(weight: Quantised, depth: int, device: torch.device) -> Weight:
    outputs, inputs = weight.codes.shape
    codes = functional.pad(weight.codes.to(device).view(torch.uint8), (0, -inputs % depth))
    codes = codes.unflatten(1, (-1, depth)).transpose(0, 1)
    if weight.zeros is not None:
        codes = codes[..., : depth // 2] | codes[..., depth // 2 :] << 4

    def laid_out(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)

    zeros = None if weight.zeros is None else laid_out(weight.zeros.T)
    data = laid_out(codes).view(weight.codes.dtype)
    scales = laid_out(weight.scales.T)
    return Weight(data=data, outputs=outputs, inputs=inputs, scales=scales, zeros=zeros, group=weight.group)


def unpack(weight: Weight, outputs: slice) -> Quantised:
    """The inverse of `pack`, for some of the outputs."""
    assert weight.scales is not None
    codes = weight.data.view(torch.uint8)[:, outputs]
    zeros = None
    if weight.zeros is not None:
        codes = torch.cat([codes & 15, codes >> 4], dim=2)
        zeros = weight.zeros.T[outputs]
    codes = codes.transpose(0, 1).flatten(1)[:, : weight.inputs]
    return Quantised(codes.view(weight.data.dtype), weight.scales.T[outputs], zeros, weight.group)


@triton.jit
def _biased(codes: tl.tensor) -> tl.tensor:
    """2²³ + codes in float32, without the slow conversion from integers."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _values(codes: tl.tensor, zeros: tl.tensor, half: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Returns the weights before scaling, in float32. Every 16-bit type holds them exactly."""
    if KIND == INT4:
        values = _biased((codes >> 4 * half) & 15) - _biased(zeros)[:, None]
    elif KIND == INT8:
        values = _biased(codes ^ 128) - (2.0**23 + 128)
    else:  # Ampere cannot convert e4m3. Its fields fit float16's, subnormals included, where the bias is 8 more
        bits = codes.to(tl.uint16)
        values = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@triton.jit(do_not_specialize=["height"])
def multiply_codes(
    out: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    height: int,
    KIND: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """out[split] = x Wᵀ over the split's `STEPS` steps, + bias. Grid: row blocks, column blocks, splits.

    It computes W xᵀ, since only the left operand of a tensor core matmul may stay in registers. Scales apply to the
    float32 sums, so no weight is rounded.
    """
    halves: tl.constexpr = 2 if KIND == INT4 else 1
    width: tl.constexpr = DEPTH // halves
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live, inside, lanes = (rows < height)[None, :], columns < OUTPUTS, tl.arange(0, width)
    first = tl.program_id(2) * STEPS
    codes += (first.to(tl.int64) * OUTPUTS + columns[:, None]) * width + lanes[None, :]
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range(first, tl.minimum(first + STEPS, tl.cdiv(INPUTS, DEPTH))):
        block = tl.load(codes, inside[:, None], 0)
        codes += OUTPUTS * width
        group = step * DEPTH // GROUP * OUTPUTS + columns
        offsets = tl.load(zeros + group, inside, 0) if KIND == INT4 else None
        sums = tl.zeros((COLUMNS, ROWS), tl.float32) if GROUP < INPUTS else total
        for half in tl.static_range(halves):
            k = (step * DEPTH + half * width + lanes)[:, None]
            right = tl.load(x + rows[None, :] * INPUTS + k, live & (k < INPUTS), 0.0)
            sums = tl.dot(_values(block, offsets, half, KIND).to(right.dtype), right, sums, input_precision="ieee")
        total = total + sums * tl.load(scales + group, inside, 0.0)[:, None] if GROUP < INPUTS else sums
    if GROUP >= INPUTS:
        total *= tl.load(scales + columns, inside, 0.0)[:, None]
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)[:, None]
    where = out + (tl.program_id(2) * height + rows[None, :]).to(tl.int64) * OUTPUTS + columns[:, None]
    tl.store(where, total.to(out.dtype.element_ty), live & inside[:, None])


@triton.jit
def add_splits(
    out: tl.tensor, parts: tl.tensor, bias: tl.tensor, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """out = Σ parts[split] + bias, in a fixed order. Grid: rows, column blocks."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < OUTPUTS
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (split * tl.num_programs(0) + row) * OUTPUTS + columns, inside, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + columns, total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["first_block"])
def widen_codes(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first_block: int,
    KIND: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out = the rows of W from block `first_block` on. Grid: blocks of `COLUMNS` outputs, steps."""
    halves: tl.constexpr = 2 if KIND == INT4 else 1
    width: tl.constexpr = DEPTH // halves
    own, step = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    columns, lanes = first_block * COLUMNS + own, tl.arange(0, width)[None, :]
    inside, group = columns < OUTPUTS, step * DEPTH // GROUP * OUTPUTS + columns
    block = tl.load(codes + (step.to(tl.int64) * OUTPUTS + columns[:, None]) * width + lanes, inside[:, None], 0)
    offsets = tl.load(zeros + group, inside, 0) if KIND == INT4 else None
    scale = tl.load(scales + group, inside, 0.0)[:, None]
    for half in tl.static_range(halves):
        k = step * DEPTH + half * width + lanes
        values = (_values(block, offsets, half, KIND) * scale).to(out.dtype.element_ty)
        tl.store(out + own[:, None] * INPUTS + k, values, inside[:, None] & (k < INPUTS))
