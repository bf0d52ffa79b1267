"""SGMV at true rank: two launches for up to three fused projections, with no zeroing and no atomics.

Shrink gives each (tile, slice) `WORKERS` programs. A low rank has too few blocks of ranks to keep them busy, so they
split the input dimension; a high rank has blocks enough. Either way a piece of work leaves `RANK_BLOCK` float32
columns in scratch, and expand adds the pieces of a block in a fixed order, so results repeat exactly.

A graph has room for a tile on every row, and few are in use. So a grid is only as large as fills the device, and its
programs take the tiles' work in turn, up to the first tile of padding.
"""

import triton
import triton.language as tl

from polyrank.kernels import interface

RANK_BLOCK = tl.constexpr(16)  # the least that a tensor core matmul accepts
MAX_STACK = tl.constexpr(interface.MAX_STACK)
ROW_ALIGN = tl.constexpr(interface.ROW_ALIGN)
ENTRY = tl.constexpr(len(interface.ENTRY))
A, B, BIAS, GAIN, SHIFT, ROW_MAP, OWN_ROWS = (tl.constexpr(field) for field in range(1, len(interface.ENTRY)))


@triton.jit
def _row_starts(
    pages: tl.tensor,
    offset: tl.tensor,
    ranks: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> tl.tensor:
    """Returns where the given rows of a matrix start in the pool."""
    at = offset + ranks * (tl.cdiv(width, ROW_ALIGN) * ROW_ALIGN)
    page = tl.load(pages + at // PAGE_SIZE, mask=live, other=0).to(tl.int64)
    # In this form the compiler can see that the result is aligned.
    return (page * (PAGE_STRIDE // ROW_ALIGN) + at % PAGE_SIZE // ROW_ALIGN) * ROW_ALIGN


@triton.jit
def _vector(
    values: tl.tensor,
    pages: tl.tensor,
    offset: tl.tensor,
    first_column: tl.tensor,
    inside: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Loads [1, COLUMNS] of a bias, gain or shift, or zeros if the adapter has none."""
    start = _row_starts(pages, offset + first_column, 0, offset > 0, ROW_ALIGN, PAGE_SIZE, PAGE_STRIDE)
    return tl.load(values + start + tl.arange(0, COLUMNS)[None, :], inside & (offset > 0), 0.0).to(tl.float32)


@triton.jit
def _tile_rows(tiles: tl.tensor, number: tl.tensor, tile_count: tl.tensor) -> tl.tensor:
    """Returns the number of rows in a tile, or 0 if there is no such tile."""
    return tl.load(tiles + number * (2 + MAX_STACK) + 1, number < tile_count, 0)


@triton.jit(do_not_specialize=["tile_count"])
def shrink(
    low: tl.tensor,
    x: tl.tensor,
    tiles: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    entries: tl.tensor,
    tile_count: int,
    INPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    TARGETS: tl.constexpr,
    SLOT_PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    LOW_WIDTH: tl.constexpr,
    WORKERS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """low[row, slice] = x[row] Aᵀ, in pieces. A tile has a job for each slice and worker."""
    tile_jobs: tl.constexpr = SLICES * WORKERS
    job = tl.program_id(0)
    count = _tile_rows(tiles, job // tile_jobs, tile_count)
    while count > 0:
        tile = tiles + job // tile_jobs * (2 + MAX_STACK)
        part = job // WORKERS % SLICES
        rows = (tl.load(tile) + tl.arange(0, ROWS)).to(tl.int64)
        in_tile = (tl.arange(0, ROWS) < count)[:, None]
        lanes = tl.arange(0, RANK_BLOCK)
        first_piece = 0
        for level in range(MAX_STACK):
            slot = tl.load(tile + 2 + level)
            entry = entries + (slot * TARGETS + part) * ENTRY
            rank = tl.load(entry, mask=slot >= 0, other=0).to(tl.int32)
            if rank > 0:
                blocks = tl.cdiv(rank, RANK_BLOCK)
                splits = tl.maximum(WORKERS // blocks, 1)
                steps = tl.cdiv(tl.cdiv(INPUTS, DEPTH), splits)
                for piece in range(job % WORKERS, blocks * splits, WORKERS):
                    ranks = piece // splits * RANK_BLOCK + lanes
                    live = ranks < rank
                    a = _row_starts(
                        pages + slot * SLOT_PAGES, tl.load(entry + A), ranks, live, INPUTS, PAGE_SIZE, PAGE_STRIDE
                    )
                    total = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
                    for step in range(steps):
                        k = (piece % splits * steps + step) * DEPTH + tl.arange(0, DEPTH)
                        inside = k < INPUTS
                        left = tl.load(
                            x + rows[:, None] * INPUTS + k[None, :], mask=in_tile & inside[None, :], other=0.0
                        )
                        right = tl.load(
                            values + a[None, :] + k[:, None], mask=live[None, :] & inside[:, None], other=0.0
                        )
                        total = tl.dot(left, right, total, input_precision="ieee")
                    columns = (first_piece + piece) * RANK_BLOCK + lanes
                    tl.store(low + (rows[:, None] * SLICES + part) * LOW_WIDTH + columns[None, :], total, mask=in_tile)
                first_piece += blocks * splits
        job += tl.num_programs(0)
        count = _tile_rows(tiles, job // tile_jobs, tile_count)


# `scales` is a view from the first target on, so it is not aligned.
@triton.jit(do_not_specialize=["tile_count"], do_not_specialize_on_alignment=["scales"])
def expand(
    out: tl.tensor,
    low: tl.tensor,
    tiles: tl.tensor,
    factors: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    tile_count: int,
    WIDTH_0: tl.constexpr,
    WIDTH_1: tl.constexpr,
    WIDTH_2: tl.constexpr,
    SLICES: tl.constexpr,
    TARGETS: tl.constexpr,
    SLOT_PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    LOW_WIDTH: tl.constexpr,
    WORKERS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The rest of `Kernels.lora`, with low[row, slice] as x Aᵀ. A tile has a job for each block of columns.

    One job owns a block of `out` and loops over the stack: two jobs on one block would race.
    """
    tile_jobs = tl.cdiv(WIDTH_0, COLUMNS) + tl.cdiv(WIDTH_1, COLUMNS) + tl.cdiv(WIDTH_2, COLUMNS)
    job = tl.program_id(0)
    count = _tile_rows(tiles, job // tile_jobs, tile_count)
    while count > 0:
        number = job // tile_jobs
        tile = tiles + number * (2 + MAX_STACK)
        block = job % tile_jobs
        past_0 = (block >= tl.cdiv(WIDTH_0, COLUMNS)).to(tl.int32)
        past_1 = (block >= tl.cdiv(WIDTH_0, COLUMNS) + tl.cdiv(WIDTH_1, COLUMNS)).to(tl.int32)
        part = past_0 + past_1
        width = (1 - past_0) * WIDTH_0 + (past_0 - past_1) * WIDTH_1 + past_1 * WIDTH_2
        block -= past_0 * tl.cdiv(WIDTH_0, COLUMNS) + past_1 * tl.cdiv(WIDTH_1, COLUMNS)
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
        inside = (columns < width)[None, :]
        rows = (tl.load(tile) + tl.arange(0, ROWS)).to(tl.int64)
        in_tile = (tl.arange(0, ROWS) < count)[:, None]
        lanes = tl.arange(0, RANK_BLOCK)
        pieces = low + (rows[:, None] * SLICES + part) * LOW_WIDTH + lanes[None, :]

        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        kept = tl.full((1, COLUMNS), 1.0, tl.float32)  # the gains on what `out` holds
        first_piece = 0
        vectors = 0
        for level in range(MAX_STACK):
            slot = tl.load(tile + 2 + level)
            entry, own_pages = entries + (slot * TARGETS + part) * ENTRY, pages + slot * SLOT_PAGES
            rank = tl.load(entry, mask=slot >= 0, other=0).to(tl.int32)
            scale = tl.load(scales + slot * TARGETS + part, slot >= 0, 0.0)
            scale *= tl.load(factors + number * MAX_STACK + level)
            if rank > 0:
                blocks = tl.cdiv(rank, RANK_BLOCK)
                splits = tl.maximum(WORKERS // blocks, 1)
                for index in range(blocks):
                    left = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
                    for split in tl.static_range(WORKERS):
                        piece = first_piece + index * splits + split
                        written = tl.arange(0, ROWS)[:, None] < tl.where(split < splits, count, 0)
                        left += tl.load(pieces + piece * RANK_BLOCK, mask=written, other=0.0)
                    ranks = index * RANK_BLOCK + lanes
                    live = ranks < rank
                    offset = tl.load(entry + B) + block * COLUMNS
                    b = _row_starts(own_pages, offset, ranks, live, width, PAGE_SIZE, PAGE_STRIDE)
                    right = tl.load(values + b[:, None] + tl.arange(0, COLUMNS)[None, :], live[:, None] & inside, 0.0)
                    total += scale * tl.dot(left.to(right.dtype), right, input_precision="ieee")
                first_piece += blocks * splits
            bias = tl.load(entry + BIAS, slot >= 0, 0)
            gain = tl.load(entry + GAIN, slot >= 0, 0)
            shift = tl.load(entry + SHIFT, slot >= 0, 0)
            if bias + gain + shift > 0:
                first = block * COLUMNS
                gains = 1 + _vector(values, own_pages, gain, first, inside, PAGE_SIZE, PAGE_STRIDE, COLUMNS)
                added = gains * scale * _vector(values, own_pages, bias, first, inside, PAGE_SIZE, PAGE_STRIDE, COLUMNS)
                added += _vector(values, own_pages, shift, first, inside, PAGE_SIZE, PAGE_STRIDE, COLUMNS)
                total = total * gains + added
                kept *= gains
                vectors += 1

        if first_piece + vectors > 0:
            columns += past_0 * WIDTH_0 + past_1 * WIDTH_1
            where = out + rows[:, None] * (WIDTH_0 + WIDTH_1 + WIDTH_2) + columns[None, :]
            base = tl.load(where, mask=in_tile & inside)
            tl.store(where, (base.to(tl.float32) * kept + total).to(base.dtype), mask=in_tile & inside)
        job += tl.num_programs(0)
        count = _tile_rows(tiles, job // tile_jobs, tile_count)
