"""The kernels in plain torch and float32: the definition that the other back ends are tested against."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.interface import (
    PAGE_TOKENS,
    ROW_ALIGN,
    Gate,
    Heads,
    Kernels,
    LoraRows,
    LoraTable,
    Norm,
    PagedRows,
    Weight,
    round_up,
)


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    return functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _pool_rows(table: LoraTable, slot: int, offset: int, rank: int, width: int) -> Tensor:
    starts = offset + torch.arange(rank, device=table.values.device) * round_up(width, ROW_ALIGN)
    windows = table.values.unfold(1, width, 1)
    return windows[table.pages[slot, starts // table.page_size], starts % table.page_size].float()


class ReferenceKernels(Kernels):
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, torch.float32)

    def pack(self, weight: Tensor) -> Weight:
        # Widened once: torch's 16-bit products are very slow on most CPUs.
        return Weight(weight.to(self.dtype).to(self.device, torch.float32, copy=True), *weight.shape)

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float = 1.0) -> None:
        torch.mul(weight.data[ids], scale, out=out)

    def gather(self, out: Tensor, source: Tensor, index: Tensor) -> None:
        torch.index_select(source, 0, index, out=out)

    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        out.copy_(functional.linear(x, weight.data, bias))

    def lora(self, out: Tensor, x: Tensor, rows: LoraRows, first_target: int, widths: Sequence[int]) -> None:
        table = rows.table
        for (start, count, *slots), factors in zip(rows.tiles.tolist(), rows.scales.tolist(), strict=True):
            tile = slice(start, start + count)
            stack = [(slot, factor) for slot, factor in zip(slots, factors, strict=True) if count and slot >= 0]
            for slot, factor in stack:
                for target, columns in enumerate(out[tile].split(list(widths), dim=1), first_target):
                    rank, a_offset, b_offset = table.entries[slot, target].tolist()
                    if rank:
                        a = _pool_rows(table, slot, a_offset, rank, x.shape[1])
                        b = _pool_rows(table, slot, b_offset, rank, columns.shape[1])
                        columns += (x[tile] @ a.T * (factor * table.scales[slot, target])) @ b

    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm, delta_norm: Norm | None = None
    ) -> None:
        if delta is not None:
            residual += _normalise(delta, delta_norm) if delta_norm else delta
        out.copy_(_normalise(residual, norm))

    def gate(self, out: Tensor, gate_up: Tensor, gate: Gate) -> None:
        x, up = gate_up.chunk(2, dim=1)
        torch.mul(x * torch.sigmoid(gate.linear * x + gate.cubic * x * x * x), up, out=out)

    def rotate_and_store(
        self, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, rotation: Tensor, norms: Sequence[Norm]
    ) -> None:
        q, k, v = qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.keys, heads.keys], dim=1)
        q.copy_(_rotate(_normalise(q, norms[0]) if norms else q, rotation))
        k = _rotate(_normalise(k, norms[1]) if norms else k, rotation)
        cache[rows.slots // PAGE_TOKENS, :, :, rows.slots % PAGE_TOKENS] = torch.stack([k, v], dim=2).to(cache.dtype)

    def attention(self, out: Tensor, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, window: int) -> None:
        queries = qkv.unflatten(1, (-1, heads.size))[:, : heads.queries]
        for start, count, position, first_page, horizon in rows.tiles.tolist():
            if not count:
                continue
            seen = torch.arange(max(0, position + 1 - window), max(position + count, horizon), device=self.device)
            kv = cache[rows.pages[first_page + seen // PAGE_TOKENS], :, :, seen % PAGE_TOKENS]
            k, v = kv.float().permute(2, 1, 0, 3)
            distance = torch.arange(position, position + count, device=self.device)[:, None] - seen
            q = queries[start : start + count].transpose(0, 1)
            mask = ((distance >= 0) | (seen < horizon)) & (distance < window)
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            out[start : start + count] = mixed.transpose(0, 1).flatten(1)
