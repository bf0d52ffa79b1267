"""The kernels that treat each row by itself."""

import math

import triton
import triton.language as tl

from polyrank.kernels.interface import Gate


@triton.jit
def gather(
    out: tl.tensor, source: tl.tensor, index: tl.tensor, scale: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """out[i] = scale · source[index[i]], converted to the type of `out`. Grid: rows, column blocks."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + tl.load(index + row).to(tl.int64) * WIDTH + columns, mask=columns < WIDTH)
    tl.store(
        out + row * WIDTH + columns, (values.to(tl.float32) * scale).to(out.dtype.element_ty), mask=columns < WIDTH
    )


@triton.jit
def add_norm(
    out: tl.tensor,
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    eps: float,
    delta_weight: tl.tensor,
    delta_eps: float,
    delta_scale: float,
    sum_scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
) -> None:
    """Implements `Kernels.add_norm`. Grid: rows."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    own = tl.program_id(0).to(tl.int64) * WEIGHT_STRIDE + columns
    x = tl.load(residual + at, mask=inside, other=0.0)
    if delta is not None:
        added = tl.load(delta + at, mask=inside, other=0.0).to(tl.float32)
        if delta_weight is not None:
            added *= tl.rsqrt(tl.sum(added * added) / WIDTH + delta_eps) * tl.load(delta_weight + own, inside, 0.0)
        x = (x + delta_scale * added) * sum_scale
        tl.store(residual + at, x, mask=inside)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + own, mask=inside, other=0.0)
    tl.store(out + at, x.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _gated(
    gates: tl.tensor,
    values: tl.tensor,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    PLAIN_SIGMOID: tl.constexpr,
) -> tl.tensor:
    """The formula of `Gate`, in float32. A `LIMIT` of 0 is none."""
    if LIMIT > 0:
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values))
    result = tl.sigmoid(gates * (LINEAR + CUBIC * gates * gates)) * (values + OFFSET)
    if not PLAIN_SIGMOID:
        result *= gates
    return result


def gate_constants(activation: Gate) -> dict[str, float]:
    return {
        "LINEAR": activation.linear,
        "CUBIC": activation.cubic,
        "LIMIT": activation.limit if math.isfinite(activation.limit) else 0.0,
        "OFFSET": activation.offset,
        "PLAIN_SIGMOID": int(activation.plain_sigmoid),
    }


@triton.jit
def gate(
    out: tl.tensor,
    gates: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    VALUES_STRIDE: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    PLAIN_SIGMOID: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Implements `Kernels.gate`. Grid: rows, column blocks."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    own_gates = tl.load(gates + row * GATES_STRIDE + columns, mask=inside, other=0.0).to(tl.float32)
    own_values = tl.load(values + row * VALUES_STRIDE + columns, mask=inside, other=0.0).to(tl.float32)
    gated = _gated(own_gates, own_values, LINEAR, CUBIC, LIMIT, OFFSET, PLAIN_SIGMOID)
    tl.store(out + row * WIDTH + columns, gated.to(out.dtype.element_ty), mask=inside)


@triton.jit
def normalise(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    eps: float,
    ADD: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Implements `Kernels.normalise`, for rows of `RUNS` runs of `WIDTH` columns. Grid: rows, blocks of runs."""
    row = tl.program_id(0).to(tl.int64)
    runs = (tl.program_id(1) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (runs < RUNS) & (columns < WIDTH)
    at = (row * RUNS + runs) * WIDTH + columns
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, axis=1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + row * WEIGHT_STRIDE + columns, columns < WIDTH, 0.0)
    if ADD:
        values += tl.load(out + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, values.to(out.dtype.element_ty), inside)


@triton.jit
def select_columns(
    out: tl.tensor, x: tl.tensor, selected: tl.tensor, WIDTH: tl.constexpr, X_WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Implements `Kernels.select_columns`. Grid: rows, column blocks."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * X_WIDTH + tl.load(selected + columns, inside, 0), inside)
    tl.store(out + row * WIDTH + columns, values.to(out.dtype.element_ty), inside)


@triton.jit
def scale_logits(
    logits: tl.tensor, scale: float, SOFT_CAP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Implements `Kernels.scale_logits`. Grid: rows, column blocks."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    where = logits + tl.program_id(0).to(tl.int64) * WIDTH + columns
    scaled = tl.load(where, columns < WIDTH, 0.0).to(tl.float32) * scale
    if SOFT_CAP > 0:  # tanh(x) = 2 sigmoid(2x) - 1
        capped = SOFT_CAP * (2 * tl.sigmoid(scaled * (2 / SOFT_CAP)) - 1)
        scaled = tl.where(tl.abs(scaled) == float("inf"), scaled, capped)
    tl.store(where, scaled.to(logits.dtype.element_ty), columns < WIDTH)
