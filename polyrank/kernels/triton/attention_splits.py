"""Splits long contexts over several programs of the attention kernel, and joins their results.

A step's keys are divided into equal shares, about one for each program that the device runs at once. A tile that sees
two shares or more is split, so one long context takes no longer than the same keys spread over the batch.

The work list is built on the device, and its length depends only on the number of tiles. An item is a tile's five
fields, the number of its split, and how many splits it has, which is 0 for an item with nothing to do. The list starts
with `shares` places for the splits, which are the longest items. After those, each tile has a place for running whole.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(5)  # fields, as in `PagedRows.tiles`
SPLIT = tl.constexpr(5)
SPLITS = tl.constexpr(6)
ITEM = tl.constexpr(8)  # fields, with padding
RECORD_TAIL = tl.constexpr(4)  # values after a split's result: its log-weight, then padding for alignment
LEAST_SHARE = tl.constexpr(2)  # blocks of keys; a shorter split would not repay its record


@triton.jit
def _blocks_seen(tile: tl.tensor, live: tl.tensor, window: int, causal: int, block_keys: int) -> tl.tensor:
    """Returns the number of blocks of keys that each tile attends to."""
    count = tl.load(tile + 1, live, 0)
    position = tl.load(tile + 2, live, 0)
    end = tl.maximum(position + count, tl.load(tile + 4, live & (causal == 0), 0))
    skipped = tl.maximum(position + 1 - window, 0) // block_keys
    return tl.where(count > 0, tl.cdiv(end, block_keys) - skipped, 0)


@triton.jit(do_not_specialize=["first_tile", "tile_count", "shares", "window", "causal", "block_keys"])
def plan_splits(
    work: tl.tensor,
    tiles: tl.tensor,
    first_tile: int,
    tile_count: int,
    shares: int,
    window: int,
    causal: int,
    block_keys: int,
    BLOCK_ITEMS: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> None:
    """Writes the work list of `tile_count` consecutive tiles. Grid: blocks of items."""
    tiles += first_tile * TILE
    total = 0
    for first in range(0, tile_count, BLOCK_TILES):
        numbers = first + tl.arange(0, BLOCK_TILES)
        total += tl.sum(_blocks_seen(tiles + numbers * TILE, numbers < tile_count, window, causal, block_keys))
    share = tl.maximum(tl.cdiv(total, shares), LEAST_SHARE)

    items = tl.program_id(0) * BLOCK_ITEMS + tl.arange(0, BLOCK_ITEMS)
    tiles_before = tl.zeros((BLOCK_ITEMS,), tl.int32)
    places_before = tl.zeros((BLOCK_ITEMS,), tl.int32)
    places_taken = 0
    for first in range(0, tile_count, BLOCK_TILES):
        numbers = first + tl.arange(0, BLOCK_TILES)
        own_shares = _blocks_seen(tiles + numbers * TILE, numbers < tile_count, window, causal, block_keys) // share
        places = tl.where(own_shares > 1, own_shares, 0)
        before = (places_taken + tl.cumsum(places, 0))[None, :] <= items[:, None]
        tiles_before += tl.sum(before.to(tl.int32), axis=1)
        places_before += tl.sum(tl.where(before, places[None, :], 0), axis=1)
        places_taken += tl.sum(places)

    whole = items >= shares
    owners = tl.where(whole, items - shares, tiles_before)
    tile = tiles + owners * TILE
    blocks = _blocks_seen(tile, owners < tile_count, window, causal, block_keys)
    splits = tl.where(whole, ((blocks > 0) & (blocks < 2 * share)).to(tl.int32), blocks // share)
    fields = tl.arange(0, ITEM)[None, :]
    item = tl.load(tile[:, None] + fields, (owners < tile_count)[:, None] & (fields < TILE), 0)
    item = tl.where(fields == SPLIT, tl.where(whole, 0, items - places_before)[:, None], item)
    item = tl.where(fields == SPLITS, splits[:, None], item)
    tl.store(work + items[:, None] * ITEM + fields, item, (items < shares + tile_count)[:, None])


@triton.jit(do_not_specialize=["tile_rows"])
def join_splits(
    out: tl.tensor,
    records: tl.tensor,
    work: tl.tensor,
    tile_rows: int,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """The weighted mean of the splits' records, in a fixed order. Grid: places for splits, query heads.

    The programs of a tile's splits take its rows in turn.
    """
    item = work + tl.program_id(0) * ITEM
    head = tl.program_id(1)
    splits = tl.load(item + SPLITS)
    if splits == 0:
        return
    split = tl.load(item + SPLIT)
    dims = tl.arange(0, BLOCK_SIZE)
    for token in range(split, tl.load(item + 1), splits):
        peak = -1e30
        total = 0.0
        mixed = tl.zeros((BLOCK_SIZE,), tl.float32)
        for first in range(0, splits, BLOCK_SPLITS):
            lanes = first + tl.arange(0, BLOCK_SPLITS)
            places = tl.program_id(0) - split + lanes
            own = records + ((places * tile_rows + token) * QUERIES + head) * (SIZE + RECORD_TAIL)
            logs = tl.load(own + SIZE, lanes < splits, float("-inf"))
            results = tl.load(own[:, None] + dims[None, :], (lanes < splits)[:, None] & (dims < SIZE)[None, :], 0.0)
            higher = tl.maximum(peak, tl.max(logs))
            weights = tl.exp2(logs - higher)
            fade = tl.exp2(peak - higher)
            mixed = mixed * fade + tl.sum(results * weights[:, None], axis=0)
            total = total * fade + tl.sum(weights)
            peak = higher
        where = out + ((tl.load(item) + token).to(tl.int64) * QUERIES + head) * SIZE + dims
        tl.store(where, (mixed / total).to(out.dtype.element_ty), dims < SIZE)
