"""Paged attention for prefill and decode, and the kernel that fills the pages.

A page is [head, 2, token, size]. A cache of bytes holds FP8.
"""

import triton
import triton.language as tl

from polyrank.kernels import interface
from polyrank.kernels.triton.attention_splits import ITEM, RECORD_TAIL, SPLIT, SPLITS
from polyrank.kernels.triton.fp8 import _from_fp8, _to_fp8

PAGE = tl.constexpr(interface.PAGE_TOKENS)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _as_stored(values: tl.tensor, cache: tl.tensor, kv_scales: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Converts float32 keys or values to the cache's type."""
    if kv_scales is not None:
        values /= tl.load(kv_scales + index)
    return _to_fp8(values) if cache.dtype.element_ty == tl.uint8 else values.to(cache.dtype.element_ty)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    cache: tl.tensor,
    slots: tl.tensor,
    rotation: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: float,
    query_scales: tl.tensor,
    kv_scales: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    NORM_STRIDE: tl.constexpr,
    NORMALISE_VALUES: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Implements `Kernels.rotate_and_store`. Grid: rows, key heads.

    A program takes a key head, its value head and the query heads of its group.
    """
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    group: tl.constexpr = QUERIES // KEYS
    lanes = tl.arange(0, BLOCK_HEADS)[:, None]  # the group's queries, then the key
    is_query, is_key = lanes < group, lanes == group
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    inside = dims < SIZE
    turns = dims < 2 * HALF
    partners = tl.where(dims < HALF, dims + HALF, dims - HALF)

    first = qkv + row * (QUERIES + 2 * KEYS) * SIZE
    heads = first + tl.where(is_query, head * group + lanes, QUERIES + head) * SIZE
    own = tl.load(heads + dims, mask=(lanes <= group) & inside, other=0.0).to(tl.float32)
    other = tl.load(heads + partners, mask=(lanes <= group) & turns, other=0.0).to(tl.float32)
    if query_norm is not None:
        query_norm += row * NORM_STRIDE
        key_norm += row * NORM_STRIDE
        scale = tl.rsqrt(tl.sum(own * own, axis=1) / SIZE + eps)[:, None]
        own *= scale * tl.where(
            is_query, tl.load(query_norm + dims, inside, 0.0), tl.load(key_norm + dims, inside, 0.0)
        )
        other *= scale * tl.where(
            is_query, tl.load(query_norm + partners, turns, 0.0), tl.load(key_norm + partners, turns, 0.0)
        )
    if HALF > 0:
        angles = rotation + row * 2 * HALF + dims % HALF
        cos = tl.load(angles, mask=turns, other=1.0)
        sin = tl.load(angles + HALF, mask=turns, other=0.0)
        own = own * cos + tl.where(dims < HALF, -other, other) * sin
    if query_scales is not None:
        own *= tl.where(is_query, tl.load(query_scales + row), 1.0)

    slot = tl.load(slots + row).to(tl.int64)
    key = cache + slot // PAGE * PAGE_STRIDE + (head * 2 * PAGE + slot % PAGE) * SIZE + dims
    value = tl.load(first + (QUERIES + KEYS + head) * SIZE + dims, mask=inside, other=0.0).to(tl.float32)
    if NORMALISE_VALUES:
        value *= tl.rsqrt(tl.sum(value * value) / SIZE + eps)
    tl.debug_barrier()  # every thread has read its partner before any overwrites it
    tl.store(heads + dims, own.to(qkv.dtype.element_ty), mask=is_query & inside)
    tl.store(key + 0 * lanes, _as_stored(own, cache, kv_scales, 2 * head), mask=is_key & inside)
    tl.store(key + PAGE * SIZE, _as_stored(value, cache, kv_scales, 2 * head + 1), mask=inside)


@triton.jit
def attention(
    out: tl.tensor,
    records: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    work: tl.tensor,
    pages: tl.tensor,
    sinks: tl.tensor,
    kv_scales: tl.tensor,
    scale: float,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Online softmax over blocks of keys. Grid: the items of `attention_splits`' work list, times key heads.

    A block's rows are the tile's tokens times the query heads of one group, so each key is loaded once for all of
    them, and a decode tile of one token still uses the tensor cores.

    The splits share the blocks that the tile really sees. If there are several, each leaves a record for every
    row and query head: its own result, then the base-2 logarithm of its weight.
    """
    place = tl.program_id(0) // KEYS
    head = tl.program_id(0) % KEYS
    tile = work + place * ITEM
    splits = tl.load(tile + SPLITS)
    if splits == 0:
        return
    split = tl.load(tile + SPLIT)
    count = tl.load(tile + 1)
    position = tl.load(tile + 2)
    pages += tl.load(tile + 3)
    group: tl.constexpr = QUERIES // KEYS
    lanes = tl.arange(0, BLOCK_QUERIES)
    tokens = lanes // group
    rows = (tl.load(tile) + tokens).to(tl.int64)[:, None]
    dims = tl.arange(0, BLOCK_SIZE)[None, :]
    columns = (head * group + lanes % group)[:, None] * SIZE + dims
    live = (tokens < count)[:, None] & (dims < SIZE)
    q = tl.load(qkv + rows * (QUERIES + 2 * KEYS) * SIZE + columns, mask=live, other=0.0)
    if kv_scales is not None:
        scale *= tl.load(kv_scales + 2 * head)

    peak = tl.full((BLOCK_QUERIES,), -1e30, tl.float32)  # finite: a row may see nothing in the first blocks
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    mixed = tl.zeros((BLOCK_QUERIES, BLOCK_SIZE), tl.float32)
    horizon = 0 if CAUSAL else tl.load(tile + 4)
    end = tl.maximum(position + count, horizon)
    newest = tl.maximum(position + tokens, horizon - 1)[:, None]
    if sinks is not None:  # the first split starts as if it had seen them
        peak = tl.where(split == 0, tl.load(sinks + head * group + lanes % group) * LOG2_E, peak)
        total += tl.where(split == 0, 1.0, 0.0)
    first_seen = tl.maximum(position + 1 - WINDOW, 0)  # the pages before it may have been freed
    oldest = first_seen // BLOCK_KEYS * BLOCK_KEYS
    share = tl.cdiv(tl.cdiv(end - oldest, BLOCK_KEYS), splits) * BLOCK_KEYS
    for start in range(oldest + split * share, tl.minimum(oldest + (split + 1) * share, end), BLOCK_KEYS):
        keys = start + tl.arange(0, BLOCK_KEYS)
        page = tl.load(pages + keys // PAGE, mask=keys < end, other=0).to(tl.int64)
        where = cache + (page * PAGE_STRIDE + (head * 2 * PAGE + keys % PAGE) * SIZE)[:, None] + dims
        written = ((keys >= first_seen) & (keys < end))[:, None] & (dims < SIZE)
        k = tl.load(where, mask=written, other=0)
        v = tl.load(where + PAGE * SIZE, mask=written, other=0)
        if cache.dtype.element_ty == tl.uint8:
            k = _from_fp8(k, NATIVE_FP8).to(q.dtype)
            v = _from_fp8(v, NATIVE_FP8).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
        if SOFT_CAP > 0:  # tanh(x) = 1 - 2 / (exp(2x) + 1)
            scores = (SOFT_CAP * LOG2_E) * (1 - 2 / (tl.exp2(scores * (2 / SOFT_CAP)) + 1))
        seen = (keys[None, :] <= newest) & ((position + tokens)[:, None] - keys[None, :] < WINDOW)
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = total * fade + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        peak = higher
    total = tl.where(total > 0, total, 1.0)  # a row that saw nothing keeps its first peak, and so has no weight
    mixed /= total[:, None]
    if kv_scales is not None:
        mixed *= tl.load(kv_scales + 2 * head + 1)
    if splits == 1:
        tl.store(out + rows * QUERIES * SIZE + columns, mixed.to(out.dtype.element_ty), mask=live)
    else:
        query = (place * ROWS + tokens) * QUERIES + head * group + lanes % group
        record = records + query * (SIZE + RECORD_TAIL)
        tl.store(record[:, None] + dims, mixed, mask=live)
        tl.store(record + SIZE, peak + tl.log2(total), mask=tokens < count)
