"""The GPU back end: Triton kernels, cuBLAS for the base products, and CUDA graphs.

Shapes of the model are compile-time constants and nothing else is, so a model compiles a handful of kernels once.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels.interface import (
    MAX_STACK,
    Gate,
    Heads,
    Kernels,
    LoraRows,
    Norm,
    PagedRows,
    Weight,
    ceil_div,
    round_up,
)
from polyrank.kernels.triton import attention, rowwise, sgmv, tables

_LEAST_TILE = 16  # of a tensor core product, in any dimension
_ROW_BLOCK = 1024
_EXPAND_COLUMNS = 128
_MOST_WORKERS = 8
_TABLE_COLUMNS = 64
_HEAD_WORKERS = 256


def _power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _low_width(summed_rank: int, workers: int) -> int:
    return round_up(summed_rank, _LEAST_TILE) + MAX_STACK * workers * _LEAST_TILE


class TritonKernels(Kernels):
    name = "triton"
    needs_warm_up = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise ConfigError("On a CPU the Triton kernels run only in the interpreter: set TRITON_INTERPRET=1")
        super().__init__(device, dtype, dtype)
        self._graph_memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: int) -> None:
        """Every launch passes through here, where tests record or compile it."""
        kernel[grid](*arguments, **constants)

    def lora_tile_rows(self, longest_run: int) -> int:
        return _LEAST_TILE if longest_run <= 2 * _LEAST_TILE else 64

    def lora_scratch_bytes(self, rows: int, max_summed_rank: int) -> int:
        return rows * _low_width(max_summed_rank, _MOST_WORKERS) * torch.float32.itemsize

    def attention_tile_rows(self, heads: Heads) -> int:
        return max(1, (64 if self.dtype.itemsize == 2 else 32) // heads.group)

    def bucket(self, rows: int) -> int:
        return _power_of_two(rows) if rows <= 8 else round_up(rows, 8 if rows <= 64 else 16)

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        if self._graph_memory is None:
            return calls
        calls()  # compiles the kernels and lets cuBLAS allocate; neither may happen during capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._graph_memory, capture_error_mode="thread_local"):
            calls()
        return graph.replay

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float = 1.0) -> None:
        rows, width = out.shape
        block = min(_ROW_BLOCK, _power_of_two(width))
        grid = rows, ceil_div(width, block)
        self.launch(rowwise.gather, grid, out, weight.data, ids, float(scale), WIDTH=width, BLOCK=block)

    def gather(self, out: Tensor, source: Tensor, index: Tensor) -> None:
        self.embed(out, Weight(source, *source.shape), index)

    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        if bias is None:
            torch.mm(x, weight.data.T, out=out)
        else:
            torch.addmm(bias, x, weight.data.T, out=out)

    def _pool(self, rows: LoraRows, target: int) -> tuple[tuple[Tensor, ...], dict[str, int]]:
        """The arguments and constants of every kernel that reads adapters."""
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

    def lora(self, out: Tensor, x: Tensor | None, rows: LoraRows, first_target: int, widths: Sequence[int]) -> None:
        tiles, slices, (pool, shared) = len(rows.tiles), len(widths), self._pool(rows, first_target)
        workers = _MOST_WORKERS if rows.tile_rows <= _LEAST_TILE else 2  # tall tiles are many, and fill the device
        shared |= {"SLICES": slices, "LOW_WIDTH": _low_width(rows.table.max_summed_rank, workers), "WORKERS": workers}
        low = out  # never read, unless there is an x
        if x is not None:
            low = torch.empty((len(x), slices, shared["LOW_WIDTH"]), dtype=torch.float32, device=x.device)
            sizes = {"INPUTS": x.shape[1], "DEPTH": 16 if self.dtype == torch.float32 else 128}
            self.launch(sgmv.shrink, (tiles, slices, workers), low, x, rows.tiles, *pool, **sizes, **shared)
        self.launch(
            sgmv.expand,
            (tiles, sum(ceil_div(width, _EXPAND_COLUMNS) for width in widths)),
            *(out, low, rows.tiles, rows.scales, *pool, rows.table.scales[0, first_target:]),
            **{f"WIDTH_{part}": widths[part] if part < slices else 0 for part in range(3)},
            COLUMNS=_EXPAND_COLUMNS,
            num_warps=4 if rows.tile_rows <= _LEAST_TILE else 8,
            **shared,
        )

    def adapt_embedding(
        self, out: Tensor, ids: Tensor, rows: LoraRows, target: int, vocabulary: int, scale: float
    ) -> None:
        pool, constants = self._pool(rows, target)
        self.launch(
            tables.adapt_embedding,
            (len(rows.tiles), ceil_div(out.shape[1], _TABLE_COLUMNS)),
            *(out, ids, rows.tiles, rows.scales, *pool, rows.table.scales[0, target:], float(scale)),
            VOCABULARY=vocabulary,
            WIDTH=out.shape[1],
            COLUMNS=_TABLE_COLUMNS,
            num_warps=8,
            **constants,
        )

    def adapt_head(self, out: Tensor, x: Tensor, rows: LoraRows, target: int) -> None:
        pool, constants = self._pool(rows, target)
        self.launch(
            tables.adapt_head,
            (len(rows.tiles), min(_HEAD_WORKERS, ceil_div(out.shape[1], _TABLE_COLUMNS))),
            *(out, x, rows.tiles, *pool),
            VOCABULARY=out.shape[1],
            INPUTS=x.shape[1],
            COLUMNS=_TABLE_COLUMNS,
            DEPTH=16 if self.dtype == torch.float32 else 64,
            **constants,
        )

    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm, delta_norm: Norm | None = None
    ) -> None:
        rows, width = out.shape
        inner = (delta_norm.weight, delta_norm.eps) if delta_norm else (None, 0.0)
        arguments, block = (out, residual, delta, norm.weight, norm.eps, *inner), _power_of_two(width)
        warps = min(8, ceil_div(block, 256))  # spare warps would read the residual again, while others update it
        sizes = {"WIDTH": width, "BLOCK": block, "WEIGHT_STRIDE": width * (norm.weight.ndim - 1)}
        self.launch(rowwise.add_norm, (rows,), *arguments, **sizes, num_warps=warps)

    def gate(self, out: Tensor, gate_up: Tensor, gate: Gate) -> None:
        rows, width = out.shape
        grid = rows, ceil_div(width, _ROW_BLOCK)
        self.launch(rowwise.gate, grid, out, gate_up, gate.linear, gate.cubic, WIDTH=width, BLOCK=_ROW_BLOCK)

    def rotate_and_store(
        self, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, rotation: Tensor, norms: Sequence[Norm]
    ) -> None:
        self.launch(
            attention.rotate_and_store,
            (len(qkv), heads.keys),
            *(qkv, cache, rows.slots, rotation),
            *((norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)),
            QUERIES=heads.queries,
            KEYS=heads.keys,
            SIZE=heads.size,
            HALF=rotation.shape[1] // 2,
            NORM_STRIDE=heads.size * (norms[0].weight.ndim - 1) if norms else 0,
            BLOCK_HEADS=_power_of_two(heads.group + 1),
            BLOCK_SIZE=_power_of_two(heads.size),
        )

    def attention(self, out: Tensor, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, window: int) -> None:
        self.launch(
            attention.attention,
            (len(rows.tiles), heads.keys),
            *(out, qkv, cache, rows.tiles, rows.pages, heads.size**-0.5),
            WINDOW=window,
            QUERIES=heads.queries,
            KEYS=heads.keys,
            SIZE=heads.size,
            BLOCK_QUERIES=max(_LEAST_TILE, _power_of_two(rows.tile_rows * heads.group)),
            BLOCK_KEYS=16 if self.dtype == torch.float32 else 64 if rows.tile_rows == 1 else 32,  # or it spills
            BLOCK_SIZE=max(_LEAST_TILE, _power_of_two(heads.size)),
            num_warps=4 if self.dtype.itemsize == 2 and heads.size <= 128 else 8,
            num_stages=2,
        )
