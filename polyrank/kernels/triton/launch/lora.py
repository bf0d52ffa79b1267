"""Launches SGMV, and the kernels for adapters on the embedding and the head."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from polyrank.kernels.interface import (
    MAX_STACK,
    LoraRows,
    LoraTable,
    Weight,
    ceil_div,
)
from polyrank.kernels.triton import sgmv, tables, tiling
from polyrank.kernels.triton.launch.linear import LinearLauncher
from polyrank.kernels.triton.tiling import LEAST_TILE, TALL_TILE, TALLEST_TILE

_TABLE_COLUMNS = 64
_HEAD_WORKERS = 256


class LoraLauncher(LinearLauncher):
    def lora_tile_rows(self, longest_run: int) -> int:
        return LEAST_TILE if longest_run <= 2 * LEAST_TILE else TALL_TILE

    def lora_scratch_bytes(self, rows: int, max_summed_rank: int) -> int:
        return rows * tiling.low_width(max_summed_rank, tiling.MOST_WORKERS) * torch.float32.itemsize

    def warm_up_linear(
        self, weight: Weight, bias: Tensor | None, table: LoraTable, first_target: int, widths: Sequence[int]
    ) -> None:
        kind = type(weight), weight.inputs, weight.data.dtype, weight.group, bias is None, *widths
        if self.device.type != "cuda" or kind in self._warm:
            return
        self._warm.add(kind)
        x = torch.zeros(self.most_fused_rows + 1, weight.inputs, dtype=self.dtype, device=self.device)
        out = x.new_empty(len(x), weight.outputs)
        for rows in 1, LEAST_TILE + 1, TALLEST_TILE + 1, len(x):
            self.linear(out[:rows], x[:rows], weight, bias)
        empty_tile = torch.zeros(1, 2 + MAX_STACK, dtype=torch.int32, device=self.device)
        factors = torch.zeros(1, MAX_STACK, device=self.device)
        for tile_rows in LEAST_TILE, TALL_TILE:
            self.lora(out[:1], x[:1], LoraRows(table, empty_tile, factors, tile_rows), first_target, widths)

    def _sgmv(
        self, out: Tensor, x: Tensor | None, rows: LoraRows, first_target: int, widths: Sequence[int]
    ) -> tuple[Callable[[], None], Callable[[], None]]:
        """Returns functions that launch shrink and expand.

        Their scratch belongs to the current stream, and lives as long as they do.
        """
        tiles = len(rows.tiles)
        slices = len(widths)
        pool, shared = self._adapter_arguments(rows, first_target)
        shrinking = self.tiling.shrink(1 if x is None else x.shape[1], rows.tile_rows)
        workers = shrinking.workers
        low_width = tiling.low_width(rows.table.max_summed_rank, workers)
        shared |= {"SLICES": slices, "LOW_WIDTH": low_width, "WORKERS": workers}
        low = out  # never read, unless there is an x
        if x is not None:
            low = torch.empty((len(x), slices, low_width), dtype=torch.float32, device=x.device)

        def shrink() -> None:
            if x is not None:
                constants = {
                    "INPUTS": x.shape[1],
                    "DEPTH": shrinking.depth,
                    "num_warps": shrinking.warps,
                    "num_stages": shrinking.stages,
                    "maxnreg": 128,  # or the assembler spills to save a few registers
                    **shared,
                }
                programs = min(tiles * slices * workers, shrinking.resident * self.processors)
                self.launch(sgmv.shrink, (programs,), low, x, rows.tiles, *pool, tiles, **constants)

        def expand() -> None:
            overhang = rows.table.values.shape[1] - rows.table.page_size
            columns, warps, resident = self.tiling.expand(sum(widths), rows.tile_rows, overhang)
            jobs = tiles * sum(ceil_div(width, columns) for width in widths)
            self.launch(
                sgmv.expand,
                (min(jobs, resident * self.processors),),
                out,
                low,
                rows.tiles,
                rows.scales,
                *pool,
                rows.table.scales[0, first_target:],
                tiles,
                **{f"WIDTH_{index}": widths[index] if index < slices else 0 for index in range(3)},
                COLUMNS=columns,
                num_warps=warps,
                num_stages=1,  # its loop over blocks of ranks mostly runs once
                **shared,
            )

        return shrink, expand

    def lora(self, out: Tensor, x: Tensor | None, rows: LoraRows, first_target: int, widths: Sequence[int]) -> None:
        for launch in self._sgmv(out, x, rows, first_target, widths):
            launch()

    def adapted_linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        rows: LoraRows,
        first_target: int,
        widths: Sequence[int],
    ) -> None:
        """Runs `linear` and `lora`. In a graph, shrink runs in parallel with the base matmul."""
        if not self._capturing:
            return super().adapted_linear(out, x, weight, bias, rows, first_target, widths)
        shrink, expand = self._sgmv(out, x, rows, first_target, widths)
        self._in_parallel(partial(self.linear, out, x, weight, bias), shrink)
        return expand()

    def adapt_embedding(
        self, out: Tensor, ids: Tensor, rows: LoraRows, target: int, vocabulary: int, scale: float
    ) -> None:
        pool, constants = self._adapter_arguments(rows, target)
        self.launch(
            tables.adapt_embedding,
            (len(rows.tiles), ceil_div(out.shape[1], _TABLE_COLUMNS)),
            out,
            ids,
            rows.tiles,
            rows.scales,
            *pool,
            rows.table.scales[0, target:],
            float(scale),
            VOCABULARY=vocabulary,
            WIDTH=out.shape[1],
            COLUMNS=_TABLE_COLUMNS,
            num_warps=8,
            **constants,
        )

    def adapt_head(self, out: Tensor, x: Tensor, rows: LoraRows, target: int) -> None:
        pool, constants = self._adapter_arguments(rows, target)
        self.launch(
            tables.adapt_head,
            (len(rows.tiles), min(_HEAD_WORKERS, ceil_div(out.shape[1], _TABLE_COLUMNS))),
            out,
            x,
            rows.tiles,
            *pool,
            VOCABULARY=out.shape[1],
            INPUTS=x.shape[1],
            COLUMNS=_TABLE_COLUMNS,
            DEPTH=16 if self.dtype == torch.float32 else 64,
            **constants,
        )
