"""Launches RoPE and attention: the paged kernel, or FlashAttention for long chunks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from polyrank.kernels.interface import (
    FP8,
    Heads,
    Norm,
    PagedRows,
    ceil_div,
    power_of_two,
)
from polyrank.kernels.triton import attention, attention_splits, prefill, tiling
from polyrank.kernels.triton.launch.base import Launcher
from polyrank.kernels.triton.tiling import LEAST_TILE

_PLANNED_ITEMS = 16  # by one program
_PLANNED_TILES = 256  # that it reads at once
_JOINED_VALUES = 4096  # that a program reads at once


def _as_argument(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if cache.dtype == FP8 else cache


class AttentionLauncher(Launcher):
    least_flash_rows = 512  # a shorter chunk would not repay its own launches

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._has_flash = prefill.has_flash(device, dtype)

    def attention_tile_rows(self, heads: Heads) -> int:
        queries = 64 if self.dtype.itemsize == 2 else 32
        if heads.size > tiling.WIDE_HEAD:
            queries //= 2
        return max(1, queries // heads.group)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        rows: PagedRows,
        heads: Heads,
        rotation: Tensor,
        norms: Sequence[Norm],
        normalise_values: bool = False,
        query_scales: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> None:
        norm_arguments = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
        self.launch(
            attention.rotate_and_store,
            (len(qkv), heads.keys),
            qkv,
            _as_argument(cache),
            rows.slots,
            rotation,
            *norm_arguments,
            query_scales,
            kv_scales,
            NORMALISE_VALUES=int(normalise_values),
            PAGE_STRIDE=cache.stride(0),
            QUERIES=heads.queries,
            KEYS=heads.keys,
            SIZE=heads.size,
            HALF=rotation.shape[1] // 2,
            NORM_STRIDE=heads.size * (norms[0].weight.ndim - 1) if norms else 0,
            BLOCK_HEADS=power_of_two(heads.group + 1),
            BLOCK_SIZE=power_of_two(heads.size),
        )

    def attention(
        self,
        out: Tensor,
        qkv: Tensor,
        cache: Tensor,
        rows: PagedRows,
        heads: Heads,
        window: int,
        soft_cap: float = 0.0,
        sinks: Tensor | None = None,
        causal: bool = False,
        kv_scales: Tensor | None = None,
    ) -> None:
        if rows.single_row_tiles:  # they take the decode step's kernel, which multiplies far fewer empty rows
            single = replace(rows, tile_rows=1), range(rows.single_row_tiles)
            tall = rows, range(rows.single_row_tiles, len(rows.tiles))
            for own_rows, tiles in single, tall:
                self._paged_attention(
                    out, qkv, cache, own_rows, heads, window, soft_cap, sinks, causal, kv_scales, tiles
                )
            return
        flash_spans = []
        candidates = rows.spans if self._has_flash and not soft_cap and sinks is None else ()
        for span in candidates:
            if span[1] < self.least_flash_rows:
                continue
            if at_once := prefill.heads_at_once(span, heads, window, self.scratch_bytes):
                for first in range(0, heads.keys, at_once):
                    prefill.attend(out, qkv, cache, rows.pages, span, heads, slice(first, first + at_once), kv_scales)
                flash_spans.append(span)
        for tiles in prefill.tiles_outside(rows, flash_spans):
            self._paged_attention(out, qkv, cache, rows, heads, window, soft_cap, sinks, causal, kv_scales, tiles)

    def _paged_attention(
        self,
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
        tiles: range,
    ) -> None:
        block_queries = max(LEAST_TILE, power_of_two(rows.tile_rows * heads.group))
        choice = self.tiling.attention(heads.size, block_queries, rows.tile_rows == 1, cache.dtype == FP8)
        shares = max(1, choice.resident * self.processors // heads.keys)
        work = self._work_list(rows, tiles, shares, window, causal, choice.keys)
        record_width = heads.size + attention_splits.RECORD_TAIL.value
        records = self._scratch(shares, rows.tile_rows, heads.queries, record_width, dtype=torch.float32)
        block_size = max(LEAST_TILE, power_of_two(heads.size))
        sizes = {"QUERIES": heads.queries, "SIZE": heads.size, "BLOCK_SIZE": block_size}
        self.launch(
            attention.attention,
            (len(work) * heads.keys,),
            out,
            records,
            qkv,
            _as_argument(cache),
            work,
            rows.pages,
            sinks,
            kv_scales,
            heads.size**-0.5,
            WINDOW=window,
            SOFT_CAP=soft_cap,
            CAUSAL=int(causal),
            NATIVE_FP8=int(self.has_fp8),
            ROWS=rows.tile_rows,
            PAGE_STRIDE=cache.stride(0),
            KEYS=heads.keys,
            BLOCK_QUERIES=block_queries,
            BLOCK_KEYS=choice.keys,
            num_warps=choice.warps,
            num_stages=choice.stages,
            **sizes,
        )
        if shares > 1:
            grid = shares, heads.queries
            block_splits = min(32, _JOINED_VALUES // block_size)
            self.launch(
                attention_splits.join_splits,
                grid,
                out,
                records,
                work,
                rows.tile_rows,
                BLOCK_SPLITS=block_splits,
                **sizes,
            )

    def _work_list(
        self, rows: PagedRows, tiles: range, shares: int, window: int, causal: bool, block_keys: int
    ) -> Tensor:
        """Returns the work list of these tiles. Within a step, the layers that see the same keys share one."""
        key = rows.tiles.data_ptr(), tiles, shares, window, causal, block_keys
        if self._step_tensors is not None and key in self._step_tensors:
            return self._step_tensors[key]
        work = self._scratch(shares + len(tiles), attention_splits.ITEM.value, dtype=torch.int32)
        self.launch(
            attention_splits.plan_splits,
            (ceil_div(len(work), _PLANNED_ITEMS),),
            work,
            rows.tiles,
            tiles.start,
            len(tiles),
            shares,
            window,
            int(causal),
            block_keys,
            BLOCK_ITEMS=_PLANNED_ITEMS,
            BLOCK_TILES=_PLANNED_TILES,
        )
        if self._step_tensors is not None:
            self._step_tensors[key] = work
        return work
