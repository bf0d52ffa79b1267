"""The sampler's kernels: penalties, grammar masks, and the choice of a token. Nothing is sorted.

A token's weight is exp((logit - the highest logit) / temperature), so it lies in [0, 1]. Top-k, top-p and min-p are
each a floor on the weights. Weights are summed as integers, so the order of the additions cannot matter.
"""

import triton
import triton.language as tl

from polyrank.kernels import sampling

UNIT_MASS = tl.constexpr(sampling.UNIT_MASS)
TEMPERATURE, TOP_K, TOP_P, MIN_P, POINT, SETTINGS = (tl.constexpr(field) for field in range(6))
# Floats that are not negative are ordered as their bits are.
BITS_OF_ONE = tl.constexpr(127 << 23)
FIRST_PIVOT = tl.constexpr((127 - 14) << 23)  # 2^-14: most floors lie above it, and few of a trained model's weights


@triton.jit(do_not_specialize=["most_drafts"])
def penalise(
    logits: tl.tensor,
    rows: tl.tensor,
    batch_slots: tl.tensor,
    amounts: tl.tensor,
    seen: tl.tensor,
    drafts: tl.tensor,
    most_drafts: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Implements `Kernels.penalise`. Grid: penalised rows, column blocks."""
    number = tl.program_id(0)
    row = tl.load(rows + number)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    marks = tl.load(seen + tl.load(batch_slots + row) * WIDTH + tokens, tokens < WIDTH, 0)
    for draft in range(most_drafts):
        marks += tl.where(tokens == tl.load(drafts + number * most_drafts + draft), 2, 0)
    repetition = tl.load(amounts + number * 3)
    frequency = tl.load(amounts + number * 3 + 1)
    presence = tl.load(amounts + number * 3 + 2)
    counts = marks >> 1
    where = logits + row * WIDTH + tokens
    values = tl.load(where, marks > 0, 0.0)
    values = tl.where(values > 0, values / repetition, values * repetition)
    tl.store(where, values - frequency * counts - tl.where(counts > 0, presence, 0.0), marks > 0)


@triton.jit(do_not_specialize=["words"])
def apply_masks(
    logits: tl.tensor, rows: tl.tensor, masks: tl.tensor, words: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Sets the logits of the tokens that a grammar forbids to -inf. Grid: constrained rows, column blocks."""
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(masks + tl.program_id(0) * words + tokens // 32, tokens < WIDTH, -1)
    forbidden = (word >> (tokens % 32) & 1) == 0
    tl.store(logits + tl.load(rows + tl.program_id(0)) * WIDTH + tokens, float("-inf"), forbidden)


@triton.jit
def _mass(weights: tl.tensor) -> tl.tensor:
    return (weights * UNIT_MASS).to(tl.int64)


@triton.jit
def _best_token(row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first of the highest logits' tokens, and that logit. NaN counts as infinity."""
    lanes = tl.arange(0, BLOCK)
    peaks = tl.full((BLOCK,), float("-inf"), tl.float32)
    tokens = lanes
    for first in range(0, WIDTH, BLOCK):
        values = tl.load(row + first + lanes, first + lanes < WIDTH, float("-inf"))
        values = tl.where(values == values, values, float("inf"))
        tokens = tl.where(values > peaks, first + lanes, tokens)
        peaks = tl.maximum(peaks, values)
    peak = tl.max(peaks)
    return tl.min(tl.where(peaks == peak, tokens, WIDTH)), peak


@triton.jit
def _weigh(
    row: tl.tensor, peak: tl.tensor, temperature: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Replaces the logits by their weights, and returns the mass of all."""
    total = tl.zeros((), tl.int64)
    for first in range(0, WIDTH, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        weights = tl.exp((tl.load(row + tokens, tokens < WIDTH, float("-inf")) - peak) / temperature)
        weights = tl.where(weights == weights, tl.minimum(weights, 1.0), 0.0)
        total += tl.sum(_mass(weights))
        tl.store(row + tokens, weights, tokens < WIDTH)
    tl.debug_barrier()  # the next pass may read what other threads have written
    return total


@triton.jit
def _drop_below(
    row: tl.tensor, floor: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
) -> tl.tensor:
    """Zeroes the weights below `floor`, and returns the mass that is left in each block."""
    masses = tl.zeros((BLOCKS,), tl.int64)
    for first in range(0, WIDTH, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        weights = tl.load(row + tokens, tokens < WIDTH, 0.0)
        mass = tl.sum(_mass(tl.where(weights < floor, 0.0, weights)))
        masses += tl.where(tl.arange(0, BLOCKS) == first // BLOCK, mass, 0)
        tl.store(row + tokens, 0.0, (weights > 0) & (weights < floor))
    tl.debug_barrier()
    return masses


@triton.jit
def _highest_floor(
    row: tl.tensor,
    shortlist: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the highest floor that keeps `wanted` tokens, or that much mass.

    It bisects the range of bits from `low` to `high`. Each round copies the weights that are still in question to
    `shortlist`, and the next reads only those. The first round copies only those above its pivot, so if the floor lies
    there, the whole row is read once.
    """
    low = tl.zeros((), tl.int32)
    high = low + BITS_OF_ONE
    pivot = low + FIRST_PIVOT
    least_copied = pivot
    source = row
    count = low + WIDTH
    while low < high:
        amount = tl.zeros((), tl.int64)
        copied = tl.zeros((), tl.int32)
        least_above = high
        most_below = low
        for first in range(0, count, BLOCK):
            places = first + tl.arange(0, BLOCK)
            weights = tl.load(source + places, places < count, -1.0)
            bits = weights.to(tl.int32, bitcast=True)
            above = (bits >= pivot) & (bits <= high)
            if BY_MASS:
                amount += tl.sum(_mass(tl.where(above, weights, 0.0)))
            else:
                amount += tl.sum(above.to(tl.int32))
            least_above = tl.minimum(least_above, tl.min(tl.where(above, bits, high)))
            most_below = tl.maximum(most_below, tl.max(tl.where(bits < pivot, bits, low)))
            kept = (bits >= least_copied) & (bits <= high)
            tl.debug_barrier()  # every thread has read its part of the shortlist before any overwrites it
            tl.store(shortlist + copied + tl.cumsum(kept.to(tl.int32), 0) - 1, weights, kept)
            copied += tl.sum(kept.to(tl.int32))
        tl.debug_barrier()
        if amount >= wanted:
            low = least_above
        else:
            wanted -= amount
            high = most_below
        if least_copied <= low:
            source = shortlist
            count = copied
        least_copied = low
        pivot = (low + high + 1) // 2
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _token_at(
    row: tl.tensor, masses: tl.tensor, point: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the token on which `point` falls in the cumulative distribution, given the mass of each block."""
    target = (point * tl.sum(masses).to(tl.float64)).to(tl.int64)
    passed = tl.cumsum(masses, 0) <= target
    target -= tl.sum(tl.where(passed, masses, 0))
    first = tl.sum(passed.to(tl.int32)) * BLOCK
    tokens = first + tl.arange(0, BLOCK)
    ends = tl.cumsum(_mass(tl.load(row + tokens, tokens < WIDTH, 0.0)), 0)
    return first + tl.sum((ends <= target).to(tl.int32))


@triton.jit
def sample(
    tokens: tl.tensor,
    logits: tl.tensor,
    shortlists: tl.tensor,
    settings: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Implements `Kernels.sample`, after the masks. Grid: rows. `shortlists` is scratch, shaped as `logits`."""
    number = tl.program_id(0).to(tl.int64)
    row = logits + number * WIDTH
    shortlist = shortlists + number * WIDTH
    own = settings + number * SETTINGS
    token, peak = _best_token(row, WIDTH, BLOCK)
    temperature = tl.load(own + TEMPERATURE).to(tl.float32)
    if tl.abs(peak) == float("inf"):
        token = tl.full((), -1, tl.int32)
    elif temperature > 0:
        total = _weigh(row, peak, temperature, WIDTH, BLOCK)
        top_k = tl.load(own + TOP_K).to(tl.int64)
        top_p = tl.load(own + TOP_P)
        floor = tl.load(own + MIN_P).to(tl.float32)
        if top_k > 0:
            top_k_floor = _highest_floor(row, shortlist, top_k, False, WIDTH, BLOCK)
            floor = tl.maximum(floor, top_k_floor)
            if top_p < 1:
                total = tl.sum(_drop_below(row, top_k_floor, WIDTH, BLOCK, BLOCKS))
        if top_p < 1:
            wanted = tl.ceil(top_p * total.to(tl.float64)).to(tl.int64)
            wanted = tl.minimum(tl.maximum(wanted, 1), total)
            floor = tl.maximum(floor, _highest_floor(row, shortlist, wanted, True, WIDTH, BLOCK))
        token = _token_at(row, _drop_below(row, floor, WIDTH, BLOCK, BLOCKS), tl.load(own + POINT), WIDTH, BLOCK)
    tl.store(tokens + number, token)
