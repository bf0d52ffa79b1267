"""LoRA on experts, at true rank. It works on the tiles of the grouped products (see routing.py).

A run is the pairs of a tile whose rows share their stack of adapters. Only runs are computed, so an expert's factors
are read only for the adapters whose rows chose it. A tile has several programs, which take its runs in turn.

Shrink and expand leave deltas in a buffer of their own. They do not wait for the base product, and can run beside it.
"""

import triton
import triton.language as tl

from polyrank.kernels import interface
from polyrank.kernels.triton.routing import TILE
from polyrank.kernels.triton.sgmv import ENTRY, MAX_STACK, RANK_BLOCK, A, B, _row_starts

A_STRIDE = tl.constexpr(interface.EXPERT_ENTRY.index("a_stride"))
B_STRIDE = tl.constexpr(interface.EXPERT_ENTRY.index("b_stride"))
EXPERT_TARGETS = tl.constexpr(len(interface.EXPERT_TARGETS))
LORA_TILE = tl.constexpr(2 + interface.MAX_STACK)


@triton.jit(do_not_specialize=["height", "tile_count"])
def find_stacks(
    stacks: tl.tensor,
    lora_tiles: tl.tensor,
    factors: tl.tensor,
    entries: tl.tensor,
    height: int,
    tile_count: int,
    TARGETS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gives each row the number of an SGMV tile that has its stack, or -1 if that leaves these experts alone.

    Neighbouring tiles with the same stack all count as the first of them. Grid: row blocks.
    """
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    found = tl.full((BLOCK,), -1, tl.int32)
    covered = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, tile_count, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        tiles = lora_tiles + numbers * LORA_TILE
        starts = tl.load(tiles, numbers < tile_count, 0)
        counts = tl.load(tiles + 1, numbers < tile_count, 0)
        follows = (counts > 0) & (numbers > 0)
        repeats = tl.load(tiles + 1 - LORA_TILE, follows, 0) > 0
        for level in tl.static_range(MAX_STACK):
            slots = tiles + 2 + level
            own_factors = factors + numbers * MAX_STACK + level
            repeats &= tl.load(slots, follows, 0) == tl.load(slots - LORA_TILE, follows, 0)
            repeats &= tl.load(own_factors, follows, 0.0) == tl.load(own_factors - MAX_STACK, follows, 0.0)
        begun = (counts > 0)[None, :] & (starts[None, :] <= rows[:, None])
        found = tl.maximum(found, tl.max(tl.where(begun & ~repeats[None, :], numbers[None, :], -1), axis=1))
        covered += tl.sum((begun & (rows[:, None] < (starts + counts)[None, :])).to(tl.int32), axis=1)

    ranks = tl.zeros((BLOCK,), tl.int64)
    for level in tl.static_range(MAX_STACK):
        slot = tl.load(lora_tiles + found * LORA_TILE + 2 + level, covered > 0, -1)
        for target in tl.static_range(EXPERT_TARGETS):
            ranks += tl.load(entries + (slot * TARGETS + target) * ENTRY, slot >= 0, 0)
    tl.store(stacks + rows, tl.where(ranks > 0, found, -1), rows < height)


@triton.jit
def _runs(
    tile: tl.tensor, order: tl.tensor, stacks: tl.tensor, CHOICES: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's pairs, their stacks, and the numbers of their runs, which are -1 for pairs in none."""
    lanes = tl.arange(0, ROWS)
    live = lanes < tl.load(tile + 2)
    follows = live & (lanes > 0)
    places = order + tl.load(tile + 1) + lanes
    pairs = tl.load(places, live, 0)
    own = tl.load(stacks + pairs // CHOICES, live, -1)
    previous = tl.load(stacks + tl.load(places - 1, follows, 0) // CHOICES, follows, -1)
    begun = tl.cumsum(((own >= 0) & (own != previous)).to(tl.int32), 0)
    return pairs, own, tl.where(own >= 0, begun - 1, -1)


@triton.jit
def shrink_experts(
    low: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    stacks: tl.tensor,
    lora_tiles: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    entries: tl.tensor,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    CHOICES: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    TARGETS: tl.constexpr,
    SLOT_PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    LOW_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """low[pair, part] = x[pair // PAIRS_PER_ROW] Aᵀ for each adapter of the stack. Grid: tiles, parts, workers.

    The parts are consecutive targets that read the same x.
    """
    tile = tiles + tl.program_id(0) * TILE
    if tl.load(tile + 2) <= tl.program_id(2):  # it cannot have more runs than pairs
        return
    part = tl.program_id(1)
    expert = tl.load(tile)
    pairs, own_stacks, runs = _runs(tile, order, stacks, CHOICES, ROWS)
    x_rows = x + (pairs // PAIRS_PER_ROW).to(tl.int64)[:, None] * INPUTS
    lanes = tl.arange(0, RANK_BLOCK)
    low_rows = low + (pairs.to(tl.int64)[:, None] * PARTS + part) * LOW_WIDTH + lanes[None, :]
    for run in range(tl.program_id(2), tl.max(runs) + 1, tl.num_programs(2)):
        in_run = (runs == run)[:, None]
        stack = lora_tiles + tl.max(tl.where(runs == run, own_stacks, 0)) * LORA_TILE
        first_block = 0
        for level in range(MAX_STACK):
            slot = tl.load(stack + 2 + level)
            entry = entries + (slot * TARGETS + part) * ENTRY
            rank = tl.load(entry, slot >= 0, 0).to(tl.int32)
            for block in range(tl.cdiv(rank, RANK_BLOCK)):
                ranks = block * RANK_BLOCK + lanes
                live = ranks < rank
                offset = tl.load(entry + A) + expert * tl.load(entry + A_STRIDE)
                a = _row_starts(pages + slot * SLOT_PAGES, offset, ranks, live, INPUTS, PAGE_SIZE, PAGE_STRIDE)
                total = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
                for first in range(0, INPUTS, DEPTH):
                    k = first + tl.arange(0, DEPTH)
                    left = tl.load(x_rows + k[None, :], in_run & (k < INPUTS)[None, :], 0.0)
                    right = tl.load(values + a[None, :] + k[:, None], live[None, :] & (k < INPUTS)[:, None], 0.0)
                    total = tl.dot(left, right, total, input_precision="ieee")
                tl.store(low_rows + (first_block + block) * RANK_BLOCK, total.to(low.dtype.element_ty), in_run)
            first_block += tl.cdiv(rank, RANK_BLOCK)


@triton.jit(do_not_specialize_on_alignment=["scales"])  # a view from the first target on, so not aligned
def expand_experts(
    deltas: tl.tensor,
    low: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    stacks: tl.tensor,
    lora_tiles: tl.tensor,
    factors: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    CHOICES: tl.constexpr,
    TARGETS: tl.constexpr,
    SLOT_PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    LOW_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """deltas[pair] = Σ scale · low[pair, part] Bᵀ, over the stack and the parts. Grid: tiles, column blocks, workers.

    Part 0 covers all the outputs. If there are three, parts 1 and 2 cover a half each, and no block spans both.
    """
    tile = tiles + tl.program_id(0) * TILE
    if tl.load(tile + 2) <= tl.program_id(2):
        return
    expert = tl.load(tile)
    pairs, own_stacks, runs = _runs(tile, order, stacks, CHOICES, ROWS)
    terms: tl.constexpr = 2 if PARTS > 1 else 1  # the parts that cover a column
    width: tl.constexpr = OUTPUTS // terms
    half = tl.program_id(1) // tl.cdiv(width, COLUMNS)
    columns = (tl.program_id(1) % tl.cdiv(width, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = columns < width
    lanes = tl.arange(0, RANK_BLOCK)
    for run in range(tl.program_id(2), tl.max(runs) + 1, tl.num_programs(2)):
        in_run = (runs == run)[:, None]
        stack = tl.max(tl.where(runs == run, own_stacks, 0))
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for term in tl.static_range(terms):
            part = term * (1 + half)
            b_width = width if term else OUTPUTS
            b_columns = columns if term else half * width + columns
            low_rows = low + (pairs.to(tl.int64)[:, None] * PARTS + part) * LOW_WIDTH + lanes[None, :]
            first_block = 0
            for level in range(MAX_STACK):
                slot = tl.load(lora_tiles + stack * LORA_TILE + 2 + level)
                entry = entries + (slot * TARGETS + part) * ENTRY
                rank = tl.load(entry, slot >= 0, 0).to(tl.int32)
                for block in range(tl.cdiv(rank, RANK_BLOCK)):
                    ranks = block * RANK_BLOCK + lanes
                    live = ranks < rank
                    scale = tl.load(scales + slot * TARGETS + part) * tl.load(factors + stack * MAX_STACK + level)
                    offset = tl.load(entry + B) + expert * tl.load(entry + B_STRIDE)
                    b = _row_starts(pages + slot * SLOT_PAGES, offset, ranks, live, b_width, PAGE_SIZE, PAGE_STRIDE)
                    left = tl.load(low_rows + (first_block + block) * RANK_BLOCK, in_run, 0.0)
                    right = tl.load(values + b[:, None] + b_columns, live[:, None] & inside, 0.0)
                    total += scale * tl.dot(left, right, input_precision="ieee")
                first_block += tl.cdiv(rank, RANK_BLOCK)
        where = deltas + pairs.to(tl.int64)[:, None] * OUTPUTS + half * width + columns
        tl.store(where, total.to(deltas.dtype.element_ty), in_run & inside)
