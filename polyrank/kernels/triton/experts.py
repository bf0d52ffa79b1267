"""The grouped products of a mixture of experts. Each buffer between them has a row for every pair (see routing.py)."""

import triton
import triton.language as tl

from polyrank.kernels.triton.quantised import PLAIN, _multiply_steps
from polyrank.kernels.triton.routing import TILE
from polyrank.kernels.triton.rowwise import _gated


@triton.jit
def multiply_experts(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    KIND: tl.constexpr,
    EXPERTS: tl.constexpr,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    PLAIN_SIGMOID: tl.constexpr,
) -> None:
    """out[pair] = x[pair // PAIRS_PER_ROW] Wᵀ + bias, with its expert's W. Grid: tiles of a group, columns, groups.

    It computes W xᵀ: Hopper's tensor cores want 64 rows on the left, and a tile has few pairs in a decode step. The
    tiles of a group run together, so an expert's weights come from memory once for all of them.

    If it is `GATED`, a program takes gate and up in alternate columns, and writes only the activation's result.
    """
    tile = tiles + (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * TILE
    count = tl.load(tile + 2)
    if count == 0:
        return
    expert = tl.load(tile).to(tl.int64)
    live = tl.arange(0, ROWS) < count
    pairs = tl.load(order + tl.load(tile + 1) + tl.arange(0, ROWS), live, 0)
    x_rows = x + (pairs // PAIRS_PER_ROW).to(tl.int64)[None, :] * INPUTS
    lanes = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = lanes < OUTPUTS
    columns = lanes // 2 + lanes % 2 * (OUTPUTS // 2) if GATED else lanes
    stacked = expert * STRIDE + columns

    steps: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    if KIND == PLAIN:
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        weight_rows = weights + stacked[:, None] * INPUTS
        for step in range(steps):
            k = step * DEPTH + tl.arange(0, DEPTH)
            left = tl.load(weight_rows + k[None, :], inside[:, None] & (k < INPUTS)[None, :], 0.0)
            right = tl.load(x_rows + k[:, None], live[None, :] & (k < INPUTS)[:, None], 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
    else:
        total = _multiply_steps(
            x_rows,
            live,
            weights,
            scales,
            zeros,
            stacked,
            inside,
            0,
            steps,
            KIND,
            EXPERTS * STRIDE,
            INPUTS,
            GROUP,
            DEPTH,
        )
    if bias is not None:
        total += tl.load(bias + expert * OUTPUTS + columns, inside, 0.0).to(tl.float32)[:, None]

    width: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    if GATED:
        gates, values = tl.split(tl.reshape(tl.trans(total), (ROWS, COLUMNS // 2, 2)))
        result = _gated(gates, values, LINEAR, CUBIC, LIMIT, OFFSET, PLAIN_SIGMOID)
        written = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    else:
        result = tl.trans(total)
        written = lanes
    where = out + pairs.to(tl.int64)[:, None] * width + written[None, :]
    tl.store(where, result.to(out.dtype.element_ty), live[:, None] & (written < width)[None, :])


@triton.jit(do_not_specialize=["height"])
def activate_experts(
    out: tl.tensor,
    gate_up: tl.tensor,
    deltas: tl.tensor,
    stacks: tl.tensor,
    height: int,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    PLAIN_SIGMOID: tl.constexpr,
) -> None:
    """out = the activation of gate_up + deltas. Only rows with a stack have deltas. Grid: pair and column blocks."""
    pairs = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = (pairs < height) & (columns < WIDTH)
    adapted = live & (tl.load(stacks + pairs // CHOICES, pairs < height, -1) >= 0)
    at = pairs.to(tl.int64) * 2 * WIDTH + columns
    gates = tl.load(gate_up + at, live, 0.0).to(tl.float32)
    gates += tl.load(deltas + at, adapted, 0.0).to(tl.float32)
    values = tl.load(gate_up + at + WIDTH, live, 0.0).to(tl.float32)
    values += tl.load(deltas + at + WIDTH, adapted, 0.0).to(tl.float32)
    result = _gated(gates, values, LINEAR, CUBIC, LIMIT, OFFSET, PLAIN_SIGMOID)
    tl.store(out + pairs.to(tl.int64) * WIDTH + columns, result.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["shared"])
def sum_experts(
    out: tl.tensor,
    results: tl.tensor,
    weights: tl.tensor,
    deltas: tl.tensor,
    stacks: tl.tensor,
    shared: int,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The weighted sum of each row's results + deltas, and of `out` itself if `shared` is 1. Grid: rows, columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weights += row * (CHOICES + shared)
    total = tl.load(out + row * WIDTH + columns, inside & (shared > 0), 0.0).to(tl.float32)
    total *= tl.load(weights + CHOICES, shared > 0, 0.0)
    if deltas is not None:
        adapted = inside & (tl.load(stacks + row) >= 0)
    for choice in tl.static_range(CHOICES):
        at = (row * CHOICES + choice) * WIDTH + columns
        result = tl.load(results + at, inside, 0.0).to(tl.float32)
        if deltas is not None:
            result += tl.load(deltas + at, adapted, 0.0).to(tl.float32)
        total += tl.load(weights + choice) * result
    tl.store(out + row * WIDTH + columns, total.to(out.dtype.element_ty), inside)
