"""The gated delta rule: token by token for short spans, and by chunks on the tensor cores for long ones.

A sequence's state is [value heads, key size, value size]. For one head and one chunk, let S be the state before it, b
the strengths, d[i] the decay from its start to token i, and D[i, j] the decay from token j to token i, or 0 if j > i.
The tokens' updates U = b (v - Sᵀk) depend on each other, and solve (I + L) U = b (V - d K S), where L is the part of
b D K Kᵀ below the diagonal. Then the output is d Q S + (D Q Kᵀ) U, and the next state is d[last] S + (D[last] K)ᵀ U.

`prepare_chunks` computes all that does not depend on S, for all chunks at once. `scan_chunks` then goes through them.
"""

import triton
import triton.language as tl

from polyrank.kernels.triton.convolution import SPAN

LENGTH_EPS = tl.constexpr(1e-6)
# What `prepare_chunks` leaves for a token and head, beside a row of each matrix. They include the scaling to length 1.
QUERY_FACTOR, KEY_FACTOR, UPDATE_FACTOR, CHUNK_DECAY, FACTORS = (tl.constexpr(field) for field in range(5))


@triton.jit
def _strengths_and_log_decays(
    gates: tl.tensor, live: tl.tensor, decay_rate: tl.tensor, decay_bias: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`gates` points to a head's b. Tokens that are not `live` get zeros, and so change no state."""
    strengths = tl.sigmoid(tl.load(gates, live, 0.0).to(tl.float32))
    a = tl.load(gates + HEADS, live, 0.0).to(tl.float32) + decay_bias
    softplus = tl.where(a > 0, a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    return tl.where(live, strengths, 0.0), tl.where(live, decay_rate * softplus, 0.0)


@triton.jit
def _inverse_lengths(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, axis=-1) + LENGTH_EPS)


@triton.jit(do_not_specialize=["longest"])
def step_tokens(
    out: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    decay_rates: tl.tensor,
    decay_bias: tl.tensor,
    longest: int,
    state_stride: int,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Implements `Kernels.delta_rule` for the spans of up to `longest` rows. Grid: value blocks, value heads, spans.

    A state's columns are independent, so a program keeps some in registers: they are read once and written once.
    """
    span = spans + tl.program_id(2) * SPAN
    count = tl.load(span + 1)
    if (count == 0) | (count > longest):
        return
    head = tl.program_id(1)
    dims = tl.arange(0, BLOCK_KEYS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (dims < KEY_SIZE)[:, None] & (columns < VALUE_SIZE)[None, :]
    own_state = state + tl.load(span + 2).to(tl.int64) * state_stride
    own_state += (head * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns[None, :]
    memory = tl.load(own_state, inside & (tl.load(span + 3) > 0), 0.0)

    key_width: tl.constexpr = KEY_HEADS * KEY_SIZE
    query_columns = head // (HEADS // KEY_HEADS) * KEY_SIZE + dims
    value_columns = head * VALUE_SIZE + columns
    rate = tl.load(decay_rates + head)
    bias = tl.load(decay_bias + head)
    for token in range(count):
        row = (tl.load(span) + token).to(tl.int64)
        inputs = qkv + row * (2 * key_width + HEADS * VALUE_SIZE)
        q = tl.load(inputs + query_columns, dims < KEY_SIZE, 0.0).to(tl.float32)
        k = tl.load(inputs + key_width + query_columns, dims < KEY_SIZE, 0.0).to(tl.float32)
        v = tl.load(inputs + 2 * key_width + value_columns, columns < VALUE_SIZE, 0.0).to(tl.float32)
        q *= _inverse_lengths(q) * KEY_SIZE**-0.5
        k *= _inverse_lengths(k)
        strength, log_decay = _strengths_and_log_decays(gates + row * 2 * HEADS + head, count > 0, rate, bias, HEADS)
        memory *= tl.exp(log_decay)
        update = strength * (v - tl.sum(memory * k[:, None], axis=0))
        memory += k[:, None] * update[None, :]
        result = tl.sum(memory * q[:, None], axis=0)
        tl.store(out + row * HEADS * VALUE_SIZE + value_columns, result.to(out.dtype.element_ty), columns < VALUE_SIZE)
    tl.debug_barrier()  # with few columns, several threads read the same value
    tl.store(own_state, memory, inside)


@triton.jit
def _find_chunk(
    spans: tl.tensor,
    span_count: tl.tensor,
    number: tl.tensor,
    SHORT: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Counts through the chunks of the long spans. Returns this one's first row and its span's end, or else zeros."""
    start = 0
    stop = 0
    for first in range(0, span_count, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        starts = tl.load(spans + numbers * SPAN, numbers < span_count, 0)
        counts = tl.load(spans + numbers * SPAN + 1, numbers < span_count, 0)
        chunks = tl.where(counts > SHORT, tl.cdiv(counts, CHUNK), 0)
        within = number - (tl.cumsum(chunks, 0) - chunks)
        holds = (within >= 0) & (within < chunks)
        start += tl.sum(tl.where(holds, starts + within * CHUNK, 0))
        stop += tl.sum(tl.where(holds, starts + counts, 0))
        number -= tl.sum(chunks)
    return start, stop


@triton.jit
def _invert(lower: tl.tensor, LOG_CHUNK: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Returns (I + L)⁻¹, where L is `lower` without its diagonal.

    It doubles the size of the diagonal blocks that are inverted, with two matmuls a time. The series I - L + L² - ...
    would be as short, but its terms grow without bound when the keys are alike.
    """
    lanes = tl.arange(0, 1 << LOG_CHUNK)
    apart = lanes[:, None] ^ lanes[None, :]  # its highest bit gives the smallest diagonal block that holds the entry
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, LOG_CHUNK):
        joining = tl.where(apart >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["span_count"])
def prepare_chunks(
    matrices: tl.tensor,
    factors: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    spans: tl.tensor,
    decay_rates: tl.tensor,
    decay_bias: tl.tensor,
    span_count: int,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SHORT: tl.constexpr,
    LOG_CHUNK: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SPANS: tl.constexpr,
) -> None:
    """matrices[row, head] = that row of (I + L)⁻¹ b, and that of D Q Kᵀ. Grid: chunks, value heads."""
    chunk: tl.constexpr = 1 << LOG_CHUNK
    start, stop = _find_chunk(spans, span_count, tl.program_id(0), SHORT, chunk, BLOCK_SPANS)
    if stop == 0:
        return
    head = tl.program_id(1)
    lanes = tl.arange(0, chunk)
    live = start + lanes < stop
    rows = (start + lanes).to(tl.int64)
    dims = tl.arange(0, BLOCK_KEYS)[None, :]
    key_width: tl.constexpr = KEY_HEADS * KEY_SIZE
    queries = (
        qkv + rows[:, None] * (2 * key_width + HEADS * VALUE_SIZE) + head // (HEADS // KEY_HEADS) * KEY_SIZE + dims
    )
    q = tl.load(queries, live[:, None] & (dims < KEY_SIZE), 0.0)
    k = tl.load(queries + key_width, live[:, None] & (dims < KEY_SIZE), 0.0)
    query_scales = _inverse_lengths(q) * KEY_SIZE**-0.5
    key_scales = _inverse_lengths(k)
    strengths, log_decays = _strengths_and_log_decays(
        gates + rows * 2 * HEADS + head, live, tl.load(decay_rates + head), tl.load(decay_bias + head), HEADS
    )

    # Each stretch of decays is summed by itself: a difference of two running sums would lose the small ones.
    below = lanes[:, None] > lanes[None, :]
    later_decays = tl.where(below, log_decays[:, None], 0.0)
    from_start = tl.exp(tl.cumsum(log_decays, 0))
    own_factors = factors + (rows * HEADS + head) * FACTORS
    tl.store(own_factors + QUERY_FACTOR, from_start * query_scales, live)
    tl.store(own_factors + KEY_FACTOR, from_start * key_scales, live)
    tl.store(own_factors + UPDATE_FACTOR, tl.exp(tl.sum(later_decays, axis=0)) * key_scales, live)
    tl.store(own_factors + CHUNK_DECAY, tl.exp(tl.sum(log_decays)), live)
    decays = tl.where(lanes[:, None] >= lanes[None, :], tl.exp(tl.cumsum(later_decays, 0)) * key_scales[None, :], 0.0)

    own_matrices = matrices + (rows[:, None] * HEADS + head) * 2 * chunk + lanes[None, :]
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * decays * query_scales[:, None]
    tl.store(own_matrices + chunk, scores.to(k.dtype), live[:, None])
    overlaps = tl.dot(k, tl.trans(k), input_precision="ieee") * decays * (strengths * key_scales)[:, None]
    # The inverse must be more exact than the type that it is stored in. TF32 has three bits more than bfloat16.
    precision: tl.constexpr = "tf32" if k.dtype == tl.bfloat16 else "tf32x3" if k.dtype == tl.float16 else "ieee"
    inverse = _invert(overlaps, LOG_CHUNK, precision)
    tl.store(own_matrices, (inverse * strengths[None, :]).to(k.dtype), live[:, None])


@triton.jit
def _dot_unrounded(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + left · right, for a float32 `right`. What rounding it to the left's type loses is multiplied too."""
    rounded = right.to(left.dtype)
    total = tl.dot(left, rounded, total, input_precision="ieee")
    if left.dtype != tl.float32:
        total = tl.dot(left, (right - rounded.to(tl.float32)).to(left.dtype), total)
    return total


@triton.jit
def scan_chunks(
    out: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    qkv: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    state_stride: int,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SHORT: tl.constexpr,
    LOG_CHUNK: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Carries the state through the chunks of each span of over `SHORT` rows. Grid: value blocks, value heads, spans.

    The state stays in float32. Only the copy that a matmul reads is rounded.
    """
    chunk: tl.constexpr = 1 << LOG_CHUNK
    span = spans + tl.program_id(2) * SPAN
    count = tl.load(span + 1)
    if count <= SHORT:
        return
    head = tl.program_id(1)
    dims = tl.arange(0, BLOCK_KEYS)
    columns = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (dims < KEY_SIZE)[:, None] & (columns < VALUE_SIZE)
    own_state = state + tl.load(span + 2).to(tl.int64) * state_stride
    memory = tl.load(
        own_state + (head * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns, inside & (tl.load(span + 3) > 0), 0.0
    )

    key_width: tl.constexpr = KEY_HEADS * KEY_SIZE
    query_columns = (head // (HEADS // KEY_HEADS) * KEY_SIZE + dims)[None, :]
    value_columns = head * VALUE_SIZE + columns
    lanes = tl.arange(0, chunk)
    first_row = tl.load(span).to(tl.int64)
    for first in range(0, count, chunk):
        live = (first + lanes < count)[:, None]
        rows = (first_row + first + lanes)[:, None]
        inputs = qkv + rows * (2 * key_width + HEADS * VALUE_SIZE)
        own_factors = factors + (rows * HEADS + head) * FACTORS
        own_matrices = matrices + (rows * HEADS + head) * 2 * chunk + lanes[None, :]
        q = tl.load(inputs + query_columns, live & (dims < KEY_SIZE)[None, :], 0.0)
        k = tl.load(inputs + key_width + query_columns, live & (dims < KEY_SIZE)[None, :], 0.0)
        v = tl.load(inputs + 2 * key_width + value_columns, live & (columns < VALUE_SIZE), 0.0)

        rounded = memory.to(k.dtype)
        recalled = tl.dot(k, rounded, input_precision="ieee") * tl.load(own_factors + KEY_FACTOR, live, 0.0)
        updates = _dot_unrounded(tl.load(own_matrices, live, 0.0), v.to(tl.float32) - recalled, None)
        result = tl.dot(q, rounded, input_precision="ieee") * tl.load(own_factors + QUERY_FACTOR, live, 0.0)
        result = _dot_unrounded(tl.load(own_matrices + chunk, live, 0.0), updates, result)
        where = out + rows * HEADS * VALUE_SIZE + value_columns
        tl.store(where, result.to(out.dtype.element_ty), live & (columns < VALUE_SIZE))

        faded_keys = (k.to(tl.float32) * tl.load(own_factors + UPDATE_FACTOR, live, 0.0)).to(k.dtype)
        memory *= tl.load(factors + ((first_row + first) * HEADS + head) * FACTORS + CHUNK_DECAY)
        memory = tl.dot(tl.trans(faded_keys), updates.to(k.dtype), memory, input_precision="ieee")
    tl.store(own_state + (head * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns, memory, inside)
