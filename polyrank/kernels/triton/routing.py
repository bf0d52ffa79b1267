"""Chooses each row's experts, and sorts those choices into tiles that share an expert.

A pair is one choice of one row. Its number is its index in the flattened `chosen`.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(3)  # a tile's fields: its expert, where its pairs start in the sorted order, and their count


@triton.jit(do_not_specialize=["height"])
def route(
    chosen: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    expert_scales: tl.tensor,
    height: int,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    SHARED: tl.constexpr,
    RENORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """Implements `Kernels.route`. A tie goes to the earlier expert. Grid: row blocks."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    experts = tl.arange(0, BLOCK_EXPERTS)[None, :]
    live = rows < height
    own_logits = logits + rows * (EXPERTS + SHARED)
    scores = tl.load(own_logits + experts, live & (experts < EXPERTS), 0.0).to(tl.float32)
    scores = tl.where(scores == scores, scores, float("inf"))  # NaN can then be ranked, and still gives NaN weights
    scores = tl.where(experts < EXPERTS, scores, float("-inf"))

    places = tl.full((ROWS, BLOCK_EXPERTS), CHOICES, tl.int32)  # each expert's place among the row's choices
    for choice in range(CHOICES):
        free = places == CHOICES
        best = tl.max(tl.where(free, scores, float("-inf")), axis=1)[:, None]
        winner = tl.min(tl.where(free & (scores == best), experts, BLOCK_EXPERTS), axis=1)[:, None]
        places = tl.where(experts == winner, choice, places)
    is_chosen = places < CHOICES

    shares = tl.exp(scores - tl.max(scores, axis=1)[:, None])
    if RENORMALISE:
        shares = tl.where(is_chosen, shares, 0.0)
    shares /= tl.sum(shares, axis=1)[:, None]
    if expert_scales is not None:
        shares *= tl.load(expert_scales + experts, experts < EXPERTS, 0.0)
    own_weights = weights + rows * (CHOICES + SHARED)
    tl.store(chosen + rows * CHOICES + places, experts, live & is_chosen)
    tl.store(own_weights + places, shares, live & is_chosen)
    if SHARED:
        tl.store(own_weights + CHOICES, tl.sigmoid(tl.load(own_logits + EXPERTS, live, 0.0).to(tl.float32)), live)


def most_tiles(pairs: int, experts: int, tile_rows: int) -> int:
    """Returns the number of tiles that `sort_pairs` needs, whatever the choices are."""
    return pairs // tile_rows + min(experts, pairs)


@triton.jit(do_not_specialize=["pairs", "tile_count"])
def sort_pairs(
    order: tl.tensor,
    tiles: tl.tensor,
    chosen: tl.tensor,
    pairs: int,
    tile_count: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists the pairs by expert in `order`, and cuts each expert's into tiles of up to `ROWS`. Grid: experts.

    The sort is stable, so rows that share their adapters stay neighbours. An expert's first tile is `most_tiles` of
    the pairs and the experts before it. So no program needs another's count, and the tiles left over are empty.
    """
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, pairs, BLOCK):
        earlier += (tl.load(chosen + first + lanes, first + lanes < pairs, expert) < expert).to(tl.int32)
    start = tl.sum(earlier)

    stop = start
    for first in range(0, pairs, BLOCK):
        own = tl.load(chosen + first + lanes, first + lanes < pairs, -1) == expert
        tl.store(order + stop + tl.cumsum(own.to(tl.int32), 0) - 1, first + lanes, own)
        stop += tl.sum(own.to(tl.int32))

    first_tile = start // ROWS + tl.minimum(expert, start)
    stop_tile = tl.where(expert == tl.num_programs(0) - 1, tile_count, stop // ROWS + tl.minimum(expert + 1, stop))
    for first in range(first_tile, stop_tile, BLOCK):
        numbers = first + lanes
        owned = numbers < stop_tile
        starts = start + (numbers - first_tile) * ROWS
        tl.store(tiles + numbers * TILE, expert, owned)
        tl.store(tiles + numbers * TILE + 1, starts, owned)
        tl.store(tiles + numbers * TILE + 2, tl.minimum(tl.maximum(stop - starts, 0), ROWS), owned)
