"""The kernels that treat each row by itself."""

import triton
import triton.language as tl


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
        x += added
        tl.store(residual + at, x, mask=inside)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + own, mask=inside, other=0.0)
    tl.store(out + at, x.to(out.dtype.element_ty), mask=inside)


@triton.jit
def gate(
    out: tl.tensor, gate_up: tl.tensor, linear: float, cubic: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Implements `Kernels.gate`. Grid: rows, column blocks."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(gate_up + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    gated = x * tl.sigmoid(x * (linear + cubic * x * x)) * up
    tl.store(out + row * WIDTH + columns, gated.to(out.dtype.element_ty), mask=inside)
