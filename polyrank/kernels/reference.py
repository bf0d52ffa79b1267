"""The kernels in plain torch and float32: the definition that the other back ends are tested against."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.interface import (
    ENTRY,
    KEPT,
    PAGE_TOKENS,
    REMOVED,
    ROW_ALIGN,
    Gate,
    Heads,
    Kernels,
    LoraRows,
    LoraTable,
    Norm,
    PagedRows,
    Quantised,
    Weight,
    round_up,
)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, over the largest expected value.

    It is infinite for a NaN, and if only zeros are expected: a device that computes nothing must not pass for right.
    """
    difference = float((actual.float() - expected).abs().max())
    largest = float(expected.abs().max())
    if not (largest > 0 and math.isfinite(difference)):
        return math.inf
    return difference / largest


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    weight = norm.weight[:, None] if x.ndim > norm.weight.ndim == 2 else norm.weight  # the heads of a row share it
    return functional.rms_norm(x, x.shape[-1:], eps=norm.eps) * weight


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


class _Entry:
    """What one adapter of a tile's stack does to one target."""

    def __init__(self, table: LoraTable, slot: int, target: int, factor: float) -> None:
        self._table, self._slot = table, slot
        self.fields: dict[str, int] = dict(zip(ENTRY, table.entries[slot, target].tolist(), strict=True))
        self.scale = factor * float(table.scales[slot, target])

    def _values(self, offsets: Tensor) -> Tensor:
        table = self._table
        return table.values[table.pages[self._slot, offsets // table.page_size], offsets % table.page_size]

    def rows(self, field: str, numbers: Tensor | None, width: int) -> Tensor:
        """By default, `rank` of them."""
        columns = torch.arange(width, device=self._table.values.device)
        numbers = torch.arange(self.fields["rank"], device=columns.device) if numbers is None else numbers
        return self._values(self.fields[field] + numbers[:, None] * round_up(width, ROW_ALIGN) + columns).float()

    def vector(self, field: str, width: int) -> Tensor | float:
        return self.rows(field, self._table.entries.new_zeros(1), width) if self.fields[field] else 0.0

    def row_map(self, tokens: int) -> Tensor:
        offsets = torch.arange(tokens * 4 // self._table.values.itemsize, device=self._table.values.device)
        return self._values(self.fields["row_map"] + offsets).view(torch.int32).long()

    def add(self, out: Tensor, low: Tensor) -> None:
        width = out.shape[1]
        out += self.scale * (low @ self.rows("b", None, width) + self.vector("bias", width))
        out.mul_(1 + self.vector("gain", width)).add_(self.vector("shift", width))


def _entries(rows: LoraRows, target: int) -> Iterator[tuple[slice, _Entry]]:
    for (start, count, *slots), factors in zip(rows.tiles.tolist(), rows.scales.tolist(), strict=True):
        for slot, factor in zip(slots, factors, strict=True):
            if count and slot >= 0:
                yield slice(start, start + count), _Entry(rows.table, slot, target, factor)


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
        matrix = weight.data
        if weight.scales is not None:
            matrix = Quantised(matrix, weight.scales, weight.zeros, weight.group).dequantised()
        out.copy_(functional.linear(x, matrix, bias))

    def lora(self, out: Tensor, x: Tensor | None, rows: LoraRows, first_target: int, widths: Sequence[int]) -> None:
        x = out[:, :0] if x is None else x
        for target, columns in enumerate(out.split(list(widths), dim=1), first_target):
            for tile, entry in _entries(rows, target):
                entry.add(columns[tile], x[tile] @ entry.rows("a", None, x.shape[1]).T)

    def adapt_embedding(
        self, out: Tensor, ids: Tensor, rows: LoraRows, target: int, vocabulary: int, scale: float
    ) -> None:
        for tile, entry in _entries(rows, target):
            if entry.fields["row_map"]:
                own = entry.row_map(vocabulary)[ids[tile]]
                out[tile][own > KEPT] = scale * entry.rows("rows", own[own > KEPT] - 1, out.shape[1])
            entry.add(out[tile], scale * entry.rows("a", None, vocabulary).T[ids[tile]])

    def adapt_head(self, out: Tensor, x: Tensor, rows: LoraRows, target: int) -> None:
        for tile, entry in _entries(rows, target):
            if entry.fields["row_map"]:
                own = entry.row_map(out.shape[1])
                out[tile, own > KEPT] = x[tile] @ entry.rows("rows", own[own > KEPT] - 1, x.shape[1]).T
                out[tile, own == REMOVED] = -torch.inf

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
