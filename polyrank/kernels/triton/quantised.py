"""Matmuls with quantised weights, which are dequantised in registers.

The weights (`codes`) are bytes, [steps, outputs, DEPTH] for steps of DEPTH inputs, so a program reads one contiguous
block a step. With 4 bits, a byte holds an input from the step's first half, and above it the one DEPTH / 2 later.
Scales and zeros are [groups, outputs]. In MXFP4, each half of a step has a scale of its own.
"""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from polyrank.kernels.interface import Quantised, Weight

KINDS = "16-bit", "int8", "FP8", "4-bit", "MXFP4"  # those from INT4 on have two values in a byte
PLAIN, INT8, FP8, INT4, MXFP4 = (tl.constexpr(kind) for kind in range(len(KINDS)))
_KIND_OF_CODES = {torch.int8: "int8", torch.float8_e4m3fn: "FP8", torch.uint8: "4-bit"}


def kind_of(weight: Weight) -> str:
    if weight.scales is None:
        return "16-bit"
    return "MXFP4" if weight.is_mxfp4 else _KIND_OF_CODES[weight.data.dtype]


def depth_of(weight: Weight) -> int:
    """Returns the number of inputs in a step of a packed weight."""
    return weight.data.shape[2] * (2 if weight.data.dtype == torch.uint8 else 1)


def pack(weight: Quantised, depth: int, device: torch.device) -> Weight:
    outputs, inputs = weight.codes.shape
    codes = functional.pad(weight.codes.to(device).view(torch.uint8), (0, -inputs % depth))
    codes = codes.unflatten(1, (-1, depth)).transpose(0, 1)
    if weight.codes.dtype == torch.uint8:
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
    if weight.data.dtype == torch.uint8:
        codes = torch.cat([codes & 15, codes >> 4], dim=2)
    zeros = None if weight.zeros is None else weight.zeros.T[outputs]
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
    elif KIND == MXFP4:  # its fields fit float16's, the subnormal included, where the bias is 14 more
        bits = (codes >> 4 * half).to(tl.uint16)
        values = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**14
    elif KIND == INT8:
        values = _biased(codes ^ 128) - (2.0**23 + 128)
    else:  # Ampere cannot convert e4m3. Its fields fit float16's, subnormals included, where the bias is 8 more
        bits = codes.to(tl.uint16)
        values = ((bits & 128) << 8 | (bits & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@triton.jit
def _scales(scales: tl.tensor, inside: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Loads a column of scales, in float32. Those of MXFP4 are the exponent field alone."""
    stored = tl.load(scales, inside, 0)
    if KIND == MXFP4:
        stored = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return stored[:, None]


@triton.jit
def _multiply_steps(
    x_rows: tl.tensor,
    live: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    KIND: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns W xᵀ over some steps, as [columns, rows]. Only the left operand of a matmul may stay in registers.

    No weight is rounded: scales apply to the float32 sums, except MXFP4's, which are powers of two.
    """
    halves: tl.constexpr = 2 if KIND >= INT4 else 1
    width: tl.constexpr = DEPTH // halves
    scales_each_step: tl.constexpr = KIND != MXFP4 and GROUP < INPUTS
    lanes = tl.arange(0, width)
    codes += (tl.cast(first, tl.int64) * OUTPUTS + columns[:, None]) * width + lanes[None, :]
    total = tl.zeros((columns.shape[0], live.shape[0]), tl.float32)
    for step in range(first, stop):
        block = tl.load(codes, inside[:, None], 0)
        codes += OUTPUTS * width
        group = step * DEPTH // GROUP * OUTPUTS + columns
        offsets = tl.load(zeros + group, inside, 0) if KIND == INT4 else None
        sums = tl.zeros_like(total) if scales_each_step else total
        for half in tl.static_range(halves):
            start = step * DEPTH + half * width
            k = (start + lanes)[:, None]
            right = tl.load(x_rows + k, live[None, :] & (k < INPUTS), 0.0)
            left = _values(block, offsets, half, KIND)
            if KIND == MXFP4:
                left *= _scales(scales + start // GROUP * OUTPUTS + columns, inside & (start < INPUTS), KIND)
            sums = tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")
        total = total + sums * _scales(scales + group, inside, KIND) if scales_each_step else sums
    if KIND != MXFP4 and GROUP >= INPUTS:
        total *= _scales(scales + columns, inside, KIND)
    return total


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
    """out[split] = x Wᵀ over the split's `STEPS` steps, + bias. Grid: row blocks, column blocks, splits."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = rows < height
    inside = columns < OUTPUTS
    first = tl.program_id(2) * STEPS
    stop = tl.minimum(first + STEPS, tl.cdiv(INPUTS, DEPTH))
    x_rows = x + rows[None, :] * INPUTS
    total = _multiply_steps(
        x_rows, live, codes, scales, zeros, columns, inside, first, stop, KIND, OUTPUTS, INPUTS, GROUP, DEPTH
    )
    if bias is not None:
        total += tl.load(bias + columns, inside, 0.0).to(tl.float32)[:, None]
    where = out + (tl.program_id(2) * height + rows[None, :]).to(tl.int64) * OUTPUTS + columns[:, None]
    tl.store(where, total.to(out.dtype.element_ty), live[None, :] & inside[:, None])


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
    halves: tl.constexpr = 2 if KIND >= INT4 else 1
    width: tl.constexpr = DEPTH // halves
    own, step = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    columns, lanes = first_block * COLUMNS + own, tl.arange(0, width)[None, :]
    inside, group = columns < OUTPUTS, step * DEPTH // GROUP * OUTPUTS + columns
    block = tl.load(codes + (step.to(tl.int64) * OUTPUTS + columns[:, None]) * width + lanes, inside[:, None], 0)
    offsets = tl.load(zeros + group, inside, 0) if KIND == INT4 else None
    for half in tl.static_range(halves):
        start = step * DEPTH + half * width
        scale = _scales(scales + start // GROUP * OUTPUTS + columns, inside & (start < INPUTS), KIND)
        k = start + lanes
        values = (_values(block, offsets, half, KIND) * scale).to(out.dtype.element_ty)
        tl.store(out + own[:, None] * INPUTS + k, values, inside[:, None] & (k < INPUTS))
