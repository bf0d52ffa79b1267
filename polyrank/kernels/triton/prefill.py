"""Long chunks of a prompt go through torch's FlashAttention, on a contiguous copy of their sequence's KV.

cuDNN's attention is not used: it builds a plan for each new pair of lengths, and in a server those hardly ever repeat.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.interface import PAGE_TOKENS, Heads, PagedRows, ceil_div

Span = tuple[int, int, int, int]  # first row, rows, position, start of its pages


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return dtype.itemsize == 2 and (device.type != "cuda" or torch.backends.cuda.is_flash_attention_available())


def heads_at_once(span: Span, heads: Heads, window: int, scratch_bytes: int) -> int:
    """Returns how many key heads' KV fits the scratch, or 0 if the span is not for FlashAttention."""
    _, count, position, _ = span
    if position + count > window or heads.size % 8 or heads.size > 256:
        return 0
    head_bytes = ceil_div(position + count, PAGE_TOKENS) * 2 * PAGE_TOKENS * heads.size * 2
    return scratch_bytes // (2 * head_bytes)  # two copies: the gathered pages, and the same rearranged by head


def tiles_outside(rows: PagedRows, spans: list[Span]) -> Iterator[range]:
    """Yields the runs of tiles that belong to none of `spans`.

    Tiles are in the order of the spans, and full but for each span's last.
    """
    start = 0
    span_start = 0
    all_spans = rows.spans if spans else ()
    for span in all_spans:
        stop = span_start + ceil_div(span[1], rows.tile_rows)
        if span in spans:
            if start < span_start:
                yield range(start, span_start)
            start = stop
        span_start = stop
    if start < len(rows.tiles):
        yield range(start, len(rows.tiles))


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Runs causal attention on tensors of [1, heads, tokens, size]. The queries are the last tokens."""
    if q.is_cpu:
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        return functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
    # What `causal_lower_right` dispatches to. Unlike the public function, it aligns the mask with the last key.
    result: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]
    return result


def attend(
    out: Tensor,
    qkv: Tensor,
    cache: Tensor,
    pages: Tensor,
    span: Span,
    heads: Heads,
    keys: slice,
    kv_scales: Tensor | None,
) -> None:
    """Computes one span's attention, for the query heads of the key heads `keys`."""
    row, count, position, first_page = span
    span_pages = pages[first_page : first_page + ceil_div(position + count, PAGE_TOKENS)]
    kv = cache[span_pages, keys].permute(2, 1, 0, 3, 4).flatten(2, 3).to(qkv.dtype)
    if kv_scales is not None:
        kv *= kv_scales[keys].T[..., None, None]
    k, v = kv[:, None, :, : position + count]
    queries = slice(keys.start * heads.group, min(keys.stop, heads.keys) * heads.group)
    q = qkv[None, row : row + count].unflatten(2, (-1, heads.size))[:, :, queries]
    span_out = out[None, row : row + count].unflatten(2, (-1, heads.size))[:, :, queries]
    span_out.copy_(causal(q.transpose(1, 2), k, v).transpose(1, 2))
