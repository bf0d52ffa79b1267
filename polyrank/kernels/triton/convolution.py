"""The short convolution of recurrent layers. A sequence's state is [taps - 1, channels], the oldest input first."""

import triton
import triton.language as tl

SPAN = tl.constexpr(4)  # a span's fields: first row, rows, batch slot, position


@triton.jit
def _inputs(
    x: tl.tensor,
    history: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    remembers: tl.tensor,
    CHANNELS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """Loads the inputs of `rows`, which are at `places` in their span. Those before its start are behind `history`."""
    where = x + rows.to(tl.int64) * X_STRIDE
    values = tl.load(where, live & (places >= 0), 0.0).to(tl.float32)
    if GATED:
        values *= tl.load(where + 2 * CHANNELS, live & (places >= 0), 0.0).to(tl.float32)
    if history is not None:
        values += tl.load(history + places * CHANNELS, live & (places < 0) & remembers, 0.0)
    return values


@triton.jit
def _convolve_rows(
    out: tl.tensor,
    x: tl.tensor,
    history: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    inside: tl.tensor,
    remembers: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """The tensors are pointers to a block of channels, of which those `inside` exist."""
    total = tl.zeros(live.shape, tl.float32) + bias
    for age in tl.static_range(TAPS):
        inputs = _inputs(x, history, rows - age, places - age, live, remembers, CHANNELS, X_STRIDE, GATED)
        total += inputs * tl.load(weight + (TAPS - 1 - age) * CHANNELS, inside, 0.0)
    if GATED:
        total *= tl.load(x + rows.to(tl.int64) * X_STRIDE + CHANNELS, live, 0.0).to(tl.float32)
    else:
        total *= tl.sigmoid(total)
    tl.store(out + rows.to(tl.int64) * CHANNELS, total.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["span_count"])
def convolve(
    out: tl.tensor,
    x: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    span_count: int,
    state_stride: int,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    X_STRIDE: tl.constexpr,
    FIRST_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
) -> None:
    """Implements `Kernels.convolve`. Grid: spans and then row blocks, channel blocks.

    A span's program computes its `FIRST_ROWS`, which are all that read its state, and then replaces the state. The
    other rows are divided into equal blocks, so a long prompt among many decoding sequences still fills the device.
    """
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = columns < CHANNELS
    own_out = out + columns
    own_x = x + columns
    own_weight = weight + columns
    own_bias = tl.zeros((1, COLUMNS), tl.float32)
    if bias is not None:
        own_bias = tl.load(bias + columns, inside, 0.0)

    if tl.program_id(0) < span_count:
        span = spans + tl.program_id(0) * SPAN
        first_row = tl.load(span)
        count = tl.load(span + 1)
        if count > 0:
            remembers = tl.load(span + 3) > 0
            own_state = state + tl.load(span + 2).to(tl.int64) * state_stride + columns
            history = own_state + (TAPS - 1) * CHANNELS
            lanes = tl.arange(0, FIRST_ROWS)[:, None]
            _convolve_rows(
                own_out,
                own_x,
                history,
                own_weight,
                own_bias,
                first_row + lanes,
                lanes,
                (lanes < count) & inside,
                inside,
                remembers,
                CHANNELS,
                TAPS,
                X_STRIDE,
                GATED,
            )
            last = count - (TAPS - 1) + lanes
            kept = (lanes < TAPS - 1) & inside
            latest = _inputs(own_x, history, first_row + last, last, kept, remembers, CHANNELS, X_STRIDE, GATED)
            tl.debug_barrier()  # every thread has read the old state before any overwrites it
            tl.store(own_state + lanes * CHANNELS, latest, kept)
    else:
        rows = ((tl.program_id(0) - span_count) * ROWS + tl.arange(0, ROWS))[:, None]
        places = _places_in_spans(rows, spans, span_count, BLOCK_SPANS)
        if tl.max(places) >= FIRST_ROWS:
            live = (places >= FIRST_ROWS) & inside
            _convolve_rows(
                own_out,
                own_x,
                None,
                own_weight,
                own_bias,
                rows,
                places,
                live,
                inside,
                None,
                CHANNELS,
                TAPS,
                X_STRIDE,
                GATED,
            )


@triton.jit
def _places_in_spans(rows: tl.tensor, spans: tl.tensor, span_count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns how far each row is from the start of its span, or -1 if it is in none."""
    places = tl.full(rows.shape, -1, tl.int32)
    for first in range(0, span_count, BLOCK):
        numbers = (first + tl.arange(0, BLOCK))[None, :]
        distances = rows - tl.load(spans + numbers * SPAN, numbers < span_count, 0)
        counts = tl.load(spans + numbers * SPAN + 1, numbers < span_count, 0)
        places = tl.maximum(places, tl.max(tl.where(distances < counts, distances, -1), axis=1)[:, None])
    return places
