"""The adapters' device memory. Its buffers are allocated once and rewritten in place, so captured steps stay valid."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from polyrank.kernels.interface import MAX_STACK, Kernels, LoraRows, LoraTable
from polyrank.lora.adapter import Layout
from polyrank.lora.slots import Load, Stack

_PAGES_PER_COPY = 64  # bounds the staging memory on the device


def tile_tables(
    runs: Iterable[tuple[int, int, Stack]], tile_rows: int
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """`LoraRows.tiles` and `.scales` for runs of (first row, rows, stack)."""
    tiles, scales = [], []
    for first, count, stack in runs:
        slots, factors = zip(*stack, *[(-1, 0.0)] * (MAX_STACK - len(stack)), strict=True)
        for start in range(first, first + count, tile_rows):
            tiles.append((start, min(tile_rows, first + count - start), *slots))
            scales.append(factors)
    return np.array(tiles, np.int32).reshape(-1, 2 + MAX_STACK), np.array(scales, np.float32).reshape(-1, MAX_STACK)


class AdapterPool:
    def __init__(self, kernels: Kernels, layout: Layout, slots: int, pages: int, max_rank: int) -> None:
        self._kernels = kernels
        device, targets = kernels.device, len(layout.targets)
        self.table = LoraTable(
            values=kernels.empty((pages, layout.page_size + layout.overhang), layout.dtype),
            page_size=layout.page_size,
            pages=torch.zeros((slots, min(pages, layout.most_pages(max_rank))), dtype=torch.int32, device=device),
            entries=torch.zeros((slots, targets, 3), dtype=torch.int64, device=device),
            scales=torch.zeros((slots, targets), dtype=torch.float32, device=device),
            max_summed_rank=MAX_STACK * max_rank,
        )

    def load(self, load: Load) -> None:
        table, adapter, device = self.table, load.adapter, self._kernels.device
        pages = torch.tensor(load.pages).to(device, non_blocking=True)
        for places, values in zip(pages.split(_PAGES_PER_COPY), adapter.pages.split(_PAGES_PER_COPY), strict=True):
            table.values.index_copy_(0, places, values.to(device, non_blocking=True))
        table.pages[load.slot, : len(pages)] = pages
        table.entries[load.slot].copy_(adapter.entries, non_blocking=True)
        table.scales[load.slot].copy_(adapter.scales, non_blocking=True)

    def on_all_rows(self, stack: Stack, rows: int) -> LoraRows | None:
        if not stack:
            return None
        tile_rows = self._kernels.lora_tile_rows(rows)
        tiles, scales = (
            torch.from_numpy(each).to(self._kernels.device, non_blocking=True)
            for each in tile_tables([(0, rows, stack)], tile_rows)
        )
        return LoraRows(self.table, tiles, scales, tile_rows)
