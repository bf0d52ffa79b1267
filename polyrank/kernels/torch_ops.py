"""The kernels of dense layers in plain torch, in float32. `Kernels` gives their formulas and has them as defaults."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels import w8a8
from polyrank.kernels.fp8 import Fp8Weight, rounded_rows
from polyrank.kernels.interface import (
    ENTRY,
    EXPERT_ENTRY,
    FP8,
    FP8_MAX,
    KEPT,
    PAGE_TOKENS,
    REMOVED,
    ROW_ALIGN,
    Gate,
    Heads,
    LoraRows,
    LoraTable,
    Norm,
    PagedRows,
    Quantised,
    Weight,
    round_up,
)


def embed(out: Tensor, weight: Weight, ids: Tensor, scale: float) -> None:
    rows = w8a8.restored_rows(weight, ids) if weight.w8a8 else weight.data[ids]
    out.copy_(rows.float() * scale)


def gather(out: Tensor, source: Tensor, index: Tensor) -> None:
    torch.index_select(source, 0, index, out=out)


def linear(out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
    if weight.w8a8:
        out.copy_(w8a8.product(x, weight) + (0 if bias is None else bias))
        return
    matrix = weight.data
    if weight.scales is not None:
        matrix = Quantised(matrix, weight.scales, weight.zeros, weight.group).dequantised()
    if isinstance(weight, Fp8Weight):
        x = rounded_rows(x)
    out.copy_(functional.linear(x.float(), matrix.float(), None if bias is None else bias.float()))


def lora(out: Tensor, x: Tensor | None, rows: LoraRows, first_target: int, widths: Sequence[int]) -> None:
    inputs = out[:, :0] if x is None else x
    for target, columns in enumerate(out.split(list(widths), dim=1), first_target):
        for tile, entry in adapter_entries(rows, target):
            entry.apply(columns[tile], inputs[tile].float() @ entry.rows("a", None, inputs.shape[1]).T)


def adapt_embedding(out: Tensor, ids: Tensor, rows: LoraRows, target: int, vocabulary: int, scale: float) -> None:
    for tile, entry in adapter_entries(rows, target):
        if entry.fields["row_map"]:
            own = entry.row_map(vocabulary)[ids[tile]]
            out[tile][own > KEPT] = scale * entry.rows("rows", own[own > KEPT] - 1, out.shape[1])
        entry.apply(out[tile], scale * entry.rows("a", None, vocabulary).T[ids[tile]])


def adapt_head(out: Tensor, x: Tensor, rows: LoraRows, target: int) -> None:
    for tile, entry in adapter_entries(rows, target):
        if entry.fields["row_map"]:
            own = entry.row_map(out.shape[1])
            logits = x[tile].float() @ entry.rows("rows", own[own > KEPT] - 1, x.shape[1]).T
            out[tile, own > KEPT] = logits.to(out.dtype)
            out[tile, own == REMOVED] = -torch.inf


def scale_logits(logits: Tensor, scale: float, soft_cap: float) -> None:
    scaled = logits.float() * scale
    if soft_cap:
        scaled = torch.where(scaled.isinf(), scaled, _soft_capped(scaled, soft_cap))
    logits.copy_(scaled)


def add_norm(
    out: Tensor,
    residual: Tensor,
    delta: Tensor | None,
    norm: Norm,
    delta_norm: Norm | None,
    delta_scale: float,
    sum_scale: float,
) -> None:
    if delta is not None:
        residual += delta_scale * (_normalised(delta, delta_norm) if delta_norm else delta.float())
        residual *= sum_scale
    out.copy_(_normalised(residual, norm))


def normalise(out: Tensor, x: Tensor, norm: Norm, add: bool) -> None:
    result = _normalised(x.unflatten(1, (-1, norm.weight.shape[-1])), norm).flatten(1)
    out.copy_(out + result if add else result)


def select_columns(out: Tensor, x: Tensor, columns: Tensor) -> None:
    out.copy_(x.index_select(1, columns))


def gate(out: Tensor, gates: Tensor, values: Tensor, activation: Gate) -> None:
    gates = gates.float().clamp(max=activation.limit)
    values = values.float().clamp(-activation.limit, activation.limit) + activation.offset
    factors = torch.sigmoid(activation.linear * gates + activation.cubic * gates * gates * gates)
    out.copy_(factors * values if activation.plain_sigmoid else gates * factors * values)


def rotate_and_store(
    qkv: Tensor,
    cache: Tensor,
    rows: PagedRows,
    heads: Heads,
    rotation: Tensor,
    norms: Sequence[Norm],
    normalise_values: bool,
    query_scales: Tensor | None,
    kv_scales: Tensor | None,
) -> None:
    q, k, v = qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.keys, heads.keys], dim=1)
    rotated = _rotated(_normalised(q, norms[0]) if norms else q, rotation)
    q.copy_(rotated if query_scales is None else rotated * query_scales[:, None])
    k = _rotated(_normalised(k, norms[1]) if norms else k, rotation)
    if normalise_values:
        v = functional.rms_norm(v.float(), v.shape[-1:], eps=norms[0].eps)
    kv = torch.stack([k, v], dim=2)
    if kv_scales is not None:
        kv = kv / kv_scales[..., None]
    if cache.dtype == FP8:
        kv = kv.clamp(-FP8_MAX, FP8_MAX)
    cache[rows.slots // PAGE_TOKENS, :, :, rows.slots % PAGE_TOKENS] = kv.to(cache.dtype)


def attention(
    out: Tensor,
    qkv: Tensor,
    cache: Tensor,
    rows: PagedRows,
    heads: Heads,
    window: int,
    soft_cap: float,
    sinks: Tensor | None,
    causal: bool,
    kv_scales: Tensor | None,
) -> None:
    queries = qkv.unflatten(1, (-1, heads.size))[:, : heads.queries]
    for start, count, position, first_page, horizon in rows.tiles.tolist():
        if not count:
            continue
        if causal:
            horizon = 0
        seen = torch.arange(max(0, position + 1 - window), max(position + count, horizon), device=out.device)
        kv = cache[rows.pages[first_page + seen // PAGE_TOKENS], :, :, seen % PAGE_TOKENS].float()
        if kv_scales is not None:
            kv *= kv_scales[..., None]
        k, v = kv.permute(2, 1, 0, 3).repeat_interleave(heads.group, dim=1)
        scores = queries[start : start + count].float().transpose(0, 1) @ k.mT * heads.size**-0.5
        if soft_cap:
            scores = _soft_capped(scores, soft_cap)
        distance = torch.arange(position, position + count, device=out.device)[:, None] - seen
        visible = ((distance >= 0) | (seen < horizon)) & (distance < window)
        scores.masked_fill_(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, count, 1)], dim=-1)
        mixed = scores.softmax(-1)[..., : len(seen)] @ v
        out[start : start + count] = mixed.transpose(0, 1).flatten(1)


def _soft_capped(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def _normalised(x: Tensor, norm: Norm) -> Tensor:
    weight = norm.weight[:, None] if x.ndim > norm.weight.ndim == 2 else norm.weight  # the heads of a row share it
    return functional.rms_norm(x.float(), x.shape[-1:], eps=norm.eps) * weight


def _rotated(x: Tensor, rotation: Tensor) -> Tensor:
    half = rotation.shape[1] // 2
    cos = rotation[:, None, :half]
    sin = rotation[:, None, half:]
    first, second, rest = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


class AdapterEntry:
    """What one adapter of a tile's stack does to one target."""

    def __init__(self, table: LoraTable, slot: int, target: int, factor: float) -> None:
        self._table = table
        self._slot = slot
        entry = table.entries[slot, target].tolist()
        self.fields: dict[str, int] = dict(zip(ENTRY, entry, strict=True)) | dict(
            zip(EXPERT_ENTRY, entry, strict=False)
        )
        self.scale = factor * float(table.scales[slot, target])

    def _values(self, offsets: Tensor) -> Tensor:
        table = self._table
        return table.values[table.pages[self._slot, offsets // table.page_size], offsets % table.page_size]

    def rows(self, field: str, numbers: Tensor | None, width: int) -> Tensor:
        """Reads the rows of a field with these numbers, or else the first `rank`."""
        columns = torch.arange(width, device=self._table.values.device)
        numbers = torch.arange(self.fields["rank"], device=columns.device) if numbers is None else numbers
        return self._values(self.fields[field] + numbers[:, None] * round_up(width, ROW_ALIGN) + columns).float()

    def of_expert(self, field: str, expert: int, width: int) -> Tensor:
        """Reads one expert's rows of A or of B."""
        first = expert * self.fields[f"{field}_stride"] // round_up(width, ROW_ALIGN)
        return self.rows(field, first + torch.arange(self.fields["rank"], device=self._table.values.device), width)

    def vector(self, field: str, width: int) -> Tensor | float:
        return self.rows(field, self._table.entries.new_zeros(1), width) if self.fields[field] else 0.0

    def row_map(self, tokens: int) -> Tensor:
        offsets = torch.arange(tokens * 4 // self._table.values.itemsize, device=self._table.values.device)
        return self._values(self.fields["row_map"] + offsets).view(torch.int32).long()

    def apply(self, out: Tensor, low_rank: Tensor) -> None:
        width = out.shape[1]
        out += self.scale * (low_rank @ self.rows("b", None, width) + self.vector("bias", width))
        out.mul_(1 + self.vector("gain", width)).add_(self.vector("shift", width))


def adapter_entries(rows: LoraRows, target: int) -> Iterator[tuple[slice, AdapterEntry]]:
    """Yields each tile's rows with each adapter of its stack."""
    for (start, count, *slots), factors in zip(rows.tiles.tolist(), rows.scales.tolist(), strict=True):
        for slot, factor in zip(slots, factors, strict=True):
            if count and slot >= 0:
                yield slice(start, start + count), AdapterEntry(rows.table, slot, target, factor)
