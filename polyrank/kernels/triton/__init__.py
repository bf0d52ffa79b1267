"""The GPU back end: Triton kernels, cuBLAS for the base matmuls, and CUDA graphs.

Shapes of the model are compile-time constants and nothing else is, so a model compiles a handful of kernels once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels.base import Kernels
from polyrank.kernels.cuda import GraphRecorder
from polyrank.kernels.interface import (
    MAX_STACK,
    Gate,
    Heads,
    LoraRows,
    LoraTable,
    Norm,
    PagedRows,
    Quantised,
    Weight,
    ceil_div,
    round_up,
)
from polyrank.kernels.scratch import SCRATCH_BYTES
from polyrank.kernels.triton import attention, prefill, quantised, rowwise, sgmv, tables, tiling
from polyrank.kernels.triton.tile_tables import find_table
from polyrank.kernels.triton.tiling import LEAST_TILE, QUANTISED_COLUMNS, TALL_TILE, Tiling, power_of_two

_ROW_BLOCK = 1024
_TABLE_COLUMNS = 64
_HEAD_WORKERS = 256


def _matmul(out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, matrix.T, out=out)
    else:
        torch.addmm(bias, x, matrix.T, out=out)


class TritonKernels(Kernels):
    name = "triton"
    needs_warm_up = True
    processors = 1  # streaming multiprocessors; the interpreter runs one program at a time
    scratch_bytes = SCRATCH_BYTES
    least_flash_rows = 512  # a shorter chunk would not repay its own launches
    most_fused_rows = 256  # above this, quantised weights are dequantised once, for cuBLAS

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise ConfigError("On a CPU the Triton kernels run only in the interpreter: set TRITON_INTERPRET=1")
        super().__init__(device, dtype, dtype)
        self._has_flash = prefill.has_flash(device, dtype)
        self._capturing = False
        self._recorder: GraphRecorder | None = None
        self._warm: set[tuple[object, ...]] = set()  # the kinds of linear layer that have been compiled
        self.tiling = Tiling(dtype, {})
        self._streams: Any = torch.cpu  # the same interface as torch.cuda's, with nothing behind it
        self._side: Any = torch.cpu.Stream()
        if device.type == "cuda":
            self.processors = torch.cuda.get_device_properties(device).multi_processor_count
            self.tiling = Tiling(dtype, find_table(torch.cuda.get_device_name(device)))
            self._recorder = GraphRecorder(device)
            self._streams = torch.cuda
            self._side = torch.cuda.Stream(device, priority=-1)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: float) -> None:
        """Launches a Triton kernel. Every launch passes through here, so that tests can record or compile it."""
        kernel[grid](*arguments, **constants)

    def pack_quantised(self, weight: Quantised) -> Weight:
        depth = tiling.quantised_depth(weight.codes.shape[1], weight.group, self.dtype)
        return quantised.pack(weight, depth, self.device)

    def lora_tile_rows(self, longest_run: int) -> int:
        return LEAST_TILE if longest_run <= 2 * LEAST_TILE else TALL_TILE

    def lora_scratch_bytes(self, rows: int, max_summed_rank: int) -> int:
        return rows * tiling.low_width(max_summed_rank, tiling.MOST_WORKERS) * torch.float32.itemsize

    def attention_tile_rows(self, heads: Heads) -> int:
        return max(1, (64 if self.dtype.itemsize == 2 else 32) // heads.group)

    def bucket(self, rows: int) -> int:
        if rows <= 8:
            return power_of_two(rows)
        return round_up(rows, 8 if rows <= 64 else 16)

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        self._capturing = True
        try:
            return self.record(calls)
        finally:
            self._capturing = False

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self._recorder.record(calls) if self._recorder else calls

    def warm_up_linear(
        self, weight: Weight, bias: Tensor | None, table: LoraTable, first_target: int, widths: Sequence[int]
    ) -> None:
        kind = weight.inputs, weight.data.dtype, weight.group, bias is None, *widths
        if self.device.type != "cuda" or kind in self._warm:
            return
        self._warm.add(kind)
        x = torch.zeros(self.most_fused_rows + 1, weight.inputs, dtype=self.dtype, device=self.device)
        out = x.new_empty(len(x), weight.outputs)
        for rows in 1, LEAST_TILE + 1, len(x):
            self.linear(out[:rows], x[:rows], weight, bias)
        empty_tile = torch.zeros(1, 2 + MAX_STACK, dtype=torch.int32, device=self.device)
        factors = torch.zeros(1, MAX_STACK, device=self.device)
        for tile_rows in LEAST_TILE, TALL_TILE:
            self.lora(out[:1], x[:1], LoraRows(table, empty_tile, factors, tile_rows), first_target, widths)

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float = 1.0) -> None:
        rows, width = out.shape
        block = min(_ROW_BLOCK, power_of_two(width))
        grid = rows, ceil_div(width, block)
        self.launch(rowwise.gather, grid, out, weight.data, ids, float(scale), WIDTH=width, BLOCK=block)

    def gather(self, out: Tensor, source: Tensor, index: Tensor) -> None:
        self.embed(out, Weight(source, *source.shape), index)

    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        if weight.scales is None:
            _matmul(out, x, weight.data, bias)
        elif len(x) <= self.most_fused_rows:
            self._quantised_matmul(out, x, weight, bias)
        else:
            self._dequantise_and_matmul(out, x, weight, bias)

    def _quantised_arguments(self, weight: Weight) -> tuple[tuple[Tensor | None, ...], dict[str, int]]:
        """Returns the arguments and constants of every kernel that reads quantised weights."""
        tensors = weight.data.view(torch.uint8), weight.scales, weight.zeros
        return tensors, {
            "KIND": quantised.KINDS[weight.data.dtype],
            "OUTPUTS": weight.outputs,
            "INPUTS": weight.inputs,
            "GROUP": weight.group,
            "DEPTH": tiling.quantised_depth(weight.inputs, weight.group, self.dtype),
            "COLUMNS": QUANTISED_COLUMNS,
        }

    def _quantised_matmul(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        tensors, constants = self._quantised_arguments(weight)
        rows = len(x)
        steps = len(weight.data)
        height = LEAST_TILE if rows <= LEAST_TILE or self.dtype == torch.float32 else TALL_TILE
        choice = self.tiling.quantised(weight.data.dtype, height)
        splits = tiling.quantised_splits(weight.outputs, steps, choice.resident * self.processors)
        partial_sums = out
        if splits > 1:
            partial_sums = torch.empty((splits, *out.shape), dtype=torch.float32, device=out.device)
        self.launch(
            quantised.multiply_codes,
            (ceil_div(rows, height), ceil_div(weight.outputs, QUANTISED_COLUMNS), splits),
            partial_sums,
            x,
            *tensors,
            bias if splits == 1 else None,
            rows,
            ROWS=height,
            STEPS=ceil_div(steps, splits),
            num_warps=choice.warps,
            num_stages=choice.stages,
            **constants,
        )
        if splits > 1:
            grid = rows, ceil_div(weight.outputs, _ROW_BLOCK)
            self.launch(
                quantised.add_splits,
                grid,
                out,
                partial_sums,
                bias,
                OUTPUTS=weight.outputs,
                SPLITS=splits,
                BLOCK=_ROW_BLOCK,
            )

    def _dequantise_and_matmul(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        tensors, constants = self._quantised_arguments(weight)
        height = max(1, self.scratch_bytes // (QUANTISED_COLUMNS * weight.inputs * x.itemsize)) * QUANTISED_COLUMNS
        scratch = torch.empty((min(height, weight.outputs), weight.inputs), dtype=x.dtype, device=x.device)
        for first in range(0, weight.outputs, height):
            matrix = scratch[: weight.outputs - first]
            columns = slice(first, first + height)
            grid = ceil_div(len(matrix), QUANTISED_COLUMNS), len(weight.data)
            self.launch(quantised.widen_codes, grid, matrix, *tensors, first // QUANTISED_COLUMNS, **constants)
            _matmul(out[:, columns], x, matrix, None if bias is None else bias[columns])

    def _adapter_arguments(self, rows: LoraRows, target: int) -> tuple[tuple[Tensor, ...], dict[str, int]]:
        """Returns the arguments and constants of every kernel that reads adapters."""
        table = rows.table
        constants = {
            "TARGETS": table.entries.shape[1],
            "SLOT_PAGES": table.pages.shape[1],
            "PAGE_SIZE": table.page_size,
            "PAGE_STRIDE": table.values.shape[1],
            "ROWS": rows.tile_rows,
        }
        if self.dtype == torch.float32:
            constants["maxnreg"] = 255  # left to itself, the assembler spills to stay within a smaller budget
        return (table.values, table.pages, table.entries[0, target:]), constants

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
                self.launch(sgmv.shrink, (tiles, slices, workers), low, x, rows.tiles, *pool, **constants)

        def expand() -> None:
            overhang = rows.table.values.shape[1] - rows.table.page_size
            columns, warps = self.tiling.expand(sum(widths), rows.tile_rows, overhang)
            self.launch(
                sgmv.expand,
                (tiles, sum(ceil_div(width, columns) for width in widths)),
                out,
                low,
                rows.tiles,
                rows.scales,
                *pool,
                rows.table.scales[0, first_target:],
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
        """Runs `linear` and `lora`. In a graph, shrink runs on a side stream, in parallel with the base matmul.

        Outside a graph, forking the stream would cost the host too much.

        The side stream allocates nothing and is joined before anything is freed, so the allocator need not know of it.
        """
        if not self._capturing:
            return super().adapted_linear(out, x, weight, bias, rows, first_target, widths)
        shrink, expand = self._sgmv(out, x, rows, first_target, widths)
        main = self._streams.current_stream(self.device)
        self._side.wait_stream(main)
        with self._streams.stream(self._side):
            shrink()
        self.linear(out, x, weight, bias)
        main.wait_stream(self._side)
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

    def add_norm(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm,
        delta_norm: Norm | None = None,
        delta_scale: float = 1.0,
        sum_scale: float = 1.0,
    ) -> None:
        rows, width = out.shape
        block = power_of_two(width)
        warps = min(8, ceil_div(block, 256))  # spare warps would read the residual again, while others update it
        self.launch(
            rowwise.add_norm,
            (rows,),
            out,
            residual,
            delta,
            norm.weight,
            norm.eps,
            delta_norm.weight if delta_norm else None,
            delta_norm.eps if delta_norm else 0.0,
            float(delta_scale),
            float(sum_scale),
            WIDTH=width,
            BLOCK=block,
            WEIGHT_STRIDE=width * (norm.weight.ndim - 1),
            num_warps=warps,
        )

    def gate(self, out: Tensor, gates: Tensor, values: Tensor, gate: Gate) -> None:
        rows, width = out.shape
        grid = rows, ceil_div(width, _ROW_BLOCK)
        strides = {"GATES_STRIDE": gates.stride(0), "VALUES_STRIDE": values.stride(0)}
        constants = rowwise.gate_constants(gate)
        self.launch(rowwise.gate, grid, out, gates, values, WIDTH=width, BLOCK=_ROW_BLOCK, **strides, **constants)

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
    ) -> None:
        norm_arguments = (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)
        self.launch(
            attention.rotate_and_store,
            (len(qkv), heads.keys),
            qkv,
            cache,
            rows.slots,
            rotation,
            *norm_arguments,
            query_scales,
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
    ) -> None:
        flash_spans = []
        candidates = rows.spans if self._has_flash and not soft_cap and sinks is None else ()
        for span in candidates:
            if span[1] < self.least_flash_rows:
                continue
            if at_once := prefill.heads_at_once(span, heads, window, self.scratch_bytes):
                for first in range(0, heads.keys, at_once):
                    prefill.attend(out, qkv, cache, rows.pages, span, heads, slice(first, first + at_once))
                flash_spans.append(span)
        for tiles in prefill.tiles_outside(rows, flash_spans):
            self._paged_attention(out, qkv, cache, rows, heads, window, soft_cap, sinks, causal, tiles)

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
        tiles: range,
    ) -> None:
        block_queries = max(LEAST_TILE, power_of_two(rows.tile_rows * heads.group))
        choice = self.tiling.attention(heads.size, block_queries, rows.tile_rows == 1)
        splits = tiling.key_splits(len(tiles) * heads.keys, choice.resident * self.processors)
        records = len(tiles) * rows.tile_rows * heads.queries * splits if splits > 1 else 1
        record_width = heads.size + attention.RECORD_TAIL.value
        partial_sums = torch.empty((records, record_width), dtype=torch.float32, device=out.device)
        sizes = {"SIZE": heads.size, "BLOCK_SIZE": max(LEAST_TILE, power_of_two(heads.size))}
        self.launch(
            attention.attention,
            (len(tiles), heads.keys, splits),
            out,
            partial_sums,
            qkv,
            cache,
            rows.tiles,
            rows.pages,
            sinks,
            heads.size**-0.5,
            tiles.start,
            WINDOW=window,
            SOFT_CAP=soft_cap,
            CAUSAL=int(causal),
            PAGE_STRIDE=cache.stride(0),
            ROWS=rows.tile_rows,
            QUERIES=heads.queries,
            KEYS=heads.keys,
            BLOCK_QUERIES=block_queries,
            BLOCK_KEYS=choice.keys,
            num_warps=choice.warps,
            num_stages=choice.stages,
            **sizes,
        )
        if splits > 1:
            self.launch(
                attention.join_splits,
                (len(tiles), rows.tile_rows, heads.queries),
                out,
                partial_sums,
                rows.tiles,
                tiles.start,
                splits,
                BLOCK_SPLITS=tiling.MOST_KEY_SPLITS,
                **sizes,
            )
