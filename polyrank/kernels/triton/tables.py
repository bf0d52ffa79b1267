"""The kernels for embedding and head LoRA, including the rows that an adapter replaces or adds."""

import triton
import triton.language as tl

from polyrank.kernels import interface
from polyrank.kernels.triton.sgmv import (
    ENTRY,
    GAIN,
    MAX_STACK,
    OWN_ROWS,
    RANK_BLOCK,
    ROW_ALIGN,
    ROW_MAP,
    A,
    B,
    _row_starts,
    _vector,
)

KEPT = tl.constexpr(interface.KEPT)
REMOVED = tl.constexpr(interface.REMOVED)


@triton.jit
def _addresses(
    pages: tl.tensor, at: tl.tensor, live: tl.tensor, PAGE_SIZE: tl.constexpr, PAGE_STRIDE: tl.constexpr
) -> tl.tensor:
    """Returns the addresses in the adapter pool of single values, given their offsets in an adapter."""
    return tl.load(pages + at // PAGE_SIZE, live, 0).to(tl.int64) * PAGE_STRIDE + at % PAGE_SIZE


@triton.jit
def _mapped(
    values: tl.tensor,
    pages: tl.tensor,
    row_map: tl.tensor,
    tokens: tl.tensor,
    live: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> tl.tensor:
    unit: tl.constexpr = 32 // values.dtype.element_ty.primitive_bitwidth
    at = _addresses(pages, row_map + tokens * unit, live, PAGE_SIZE, PAGE_STRIDE)
    return tl.load(values.to(tl.pointer_type(tl.int32)) + at // unit, live, KEPT)


@triton.jit(do_not_specialize_on_alignment=["scales"])
def adapt_embedding(
    out: tl.tensor,
    ids: tl.tensor,
    tiles: tl.tensor,
    factors: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    embedding_scale: float,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    TARGETS: tl.constexpr,
    SLOT_PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Implements `Kernels.adapt_embedding`. Grid: tiles, column blocks."""
    tile = tiles + tl.program_id(0) * (2 + MAX_STACK)
    count = tl.load(tile + 1)
    if count == 0:
        return
    first, lanes = tl.program_id(1) * COLUMNS, tl.arange(0, COLUMNS)[None, :]
    rows, in_tile = (tl.load(tile) + tl.arange(0, ROWS)).to(tl.int64), tl.arange(0, ROWS) < count
    inside, tokens = first + lanes < WIDTH, tl.load(ids + rows, in_tile, 0)
    where = out + rows[:, None] * WIDTH + first + lanes
    total = tl.load(where, in_tile[:, None] & inside, 0.0)
    for level in range(MAX_STACK):
        slot = tl.load(tile + 2 + level)
        if slot >= 0:
            entry, own_pages = entries + slot * TARGETS * ENTRY, pages + slot * SLOT_PAGES
            row_map = tl.load(entry + ROW_MAP)
            own = _mapped(values, own_pages, row_map, tokens, in_tile & (row_map > 0), PAGE_SIZE, PAGE_STRIDE)
            offset, replaced = tl.load(entry + OWN_ROWS) + first, own > KEPT
            starts = _row_starts(own_pages, offset, own.to(tl.int64) - 1, replaced, WIDTH, PAGE_SIZE, PAGE_STRIDE)
            new = tl.load(values + starts[:, None] + lanes, replaced[:, None] & inside, 0.0)
            total = tl.where(replaced[:, None], embedding_scale * new.to(tl.float32), total)

            rank = tl.load(entry).to(tl.int32)
            scale = tl.load(scales + slot * TARGETS) * tl.load(factors + tl.program_id(0) * MAX_STACK + level)
            for index in range(tl.cdiv(rank, RANK_BLOCK)):
                ranks = index * RANK_BLOCK + tl.arange(0, RANK_BLOCK)
                live = in_tile[:, None] & (ranks < rank)[None, :]
                a = tl.load(entry + A) + ranks[None, :] * (tl.cdiv(VOCABULARY, ROW_ALIGN) * ROW_ALIGN) + tokens[:, None]
                left = tl.load(values + _addresses(own_pages, a, live, PAGE_SIZE, PAGE_STRIDE), live, 0.0)
                b = _row_starts(
                    own_pages, tl.load(entry + B) + first, ranks, ranks < rank, WIDTH, PAGE_SIZE, PAGE_STRIDE
                )
                right = tl.load(values + b[:, None] + lanes, (ranks < rank)[:, None] & inside, 0.0)
                total += embedding_scale * scale * tl.dot(left, right, input_precision="ieee")
            total *= 1 + _vector(
                values, own_pages, tl.load(entry + GAIN), first, inside, PAGE_SIZE, PAGE_STRIDE, COLUMNS
            )
    tl.debug_barrier()  # every thread has read its part of `out` before any overwrites it
    tl.store(where, total, in_tile[:, None] & inside)


@triton.jit
def adapt_head(
    out: tl.tensor,
    x: tl.tensor,
    tiles: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    entries: tl.tensor,
    VOCABULARY: tl.constexpr,
    INPUTS: tl.constexpr,
    TARGETS: tl.constexpr,
    SLOT_PAGES: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Implements `Kernels.adapt_head`. Grid: tiles, workers.

    The workers share out the blocks of columns, since a program for each block would mostly find nothing to do.
    """
    tile = tiles + tl.program_id(0) * (2 + MAX_STACK)
    count = tl.load(tile + 1)
    if count == 0:
        return
    rows, in_tile = (tl.load(tile) + tl.arange(0, ROWS)).to(tl.int64)[:, None], (tl.arange(0, ROWS) < count)[:, None]
    for level in range(MAX_STACK):
        slot = tl.load(tile + 2 + level)
        entry, own_pages = entries + slot * TARGETS * ENTRY, pages + slot * SLOT_PAGES
        row_map = tl.load(entry + ROW_MAP, slot >= 0, 0)
        if row_map > 0:
            for block in range(tl.program_id(1), tl.cdiv(VOCABULARY, COLUMNS), tl.num_programs(1)):
                tokens = block * COLUMNS + tl.arange(0, COLUMNS)
                own = _mapped(values, own_pages, row_map, tokens, tokens < VOCABULARY, PAGE_SIZE, PAGE_STRIDE)
                total = tl.zeros((ROWS, COLUMNS), tl.float32)
                if tl.max(own) > KEPT:
                    offset, live = tl.load(entry + OWN_ROWS), own > KEPT
                    starts = _row_starts(own_pages, offset, own.to(tl.int64) - 1, live, INPUTS, PAGE_SIZE, PAGE_STRIDE)
                    for step in range(tl.cdiv(INPUTS, DEPTH)):
                        k = step * DEPTH + tl.arange(0, DEPTH)
                        left = tl.load(x + rows * INPUTS + k[None, :], in_tile & (k < INPUTS)[None, :], 0.0)
                        right = tl.load(
                            values + starts[None, :] + k[:, None], live[None, :] & (k < INPUTS)[:, None], 0.0
                        )
                        total = tl.dot(left, right, total, input_precision="ieee")
                total = tl.where(own[None, :] == REMOVED, float("-inf"), total).to(out.dtype.element_ty)
                tl.store(out + rows * VOCABULARY + tokens[None, :], total, in_tile & (own != KEPT)[None, :])
