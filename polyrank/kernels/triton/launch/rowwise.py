"""Launches the kernels that treat each row by itself."""

from torch import Tensor

from polyrank.kernels.interface import (
    Gate,
    Norm,
    Weight,
    ceil_div,
    power_of_two,
)
from polyrank.kernels.triton import rowwise
from polyrank.kernels.triton.launch.base import ROW_BLOCK, Launcher


class RowwiseLauncher(Launcher):
    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float = 1.0) -> None:
        rows, width = out.shape
        block = min(ROW_BLOCK, power_of_two(width))
        grid = rows, ceil_div(width, block)
        self.launch(rowwise.gather, grid, out, weight.data, ids, float(scale), WIDTH=width, BLOCK=block)

    def gather(self, out: Tensor, source: Tensor, index: Tensor) -> None:
        self.embed(out, Weight(source, *source.shape), index)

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
        grid = rows, ceil_div(width, ROW_BLOCK)
        strides = {"GATES_STRIDE": gates.stride(0), "VALUES_STRIDE": values.stride(0)}
        constants = rowwise.gate_constants(gate)
        self.launch(rowwise.gate, grid, out, gates, values, WIDTH=width, BLOCK=ROW_BLOCK, **strides, **constants)

    def normalise(self, out: Tensor, x: Tensor, norm: Norm, add: bool = False) -> None:
        width = norm.weight.shape[-1]
        runs = out.shape[1] // width
        block = power_of_two(width)
        block_runs = min(power_of_two(runs), max(1, ROW_BLOCK // block))
        self.launch(
            rowwise.normalise,
            (len(out), ceil_div(runs, block_runs)),
            out,
            x,
            norm.weight,
            norm.eps,
            ADD=int(add),
            RUNS=runs,
            WIDTH=width,
            WEIGHT_STRIDE=width * (norm.weight.ndim - 1),
            BLOCK_RUNS=block_runs,
            BLOCK=block,
            num_warps=min(8, ceil_div(block_runs * block, 256)),  # spare warps would read what others overwrite
        )

    def select_columns(self, out: Tensor, x: Tensor, columns: Tensor) -> None:
        rows, width = out.shape
        grid = rows, ceil_div(width, ROW_BLOCK)
        self.launch(rowwise.select_columns, grid, out, x, columns, WIDTH=width, X_WIDTH=x.shape[1], BLOCK=ROW_BLOCK)

    def scale_logits(self, logits: Tensor, scale: float, soft_cap: float) -> None:
        rows, width = logits.shape
        grid = rows, ceil_div(width, ROW_BLOCK)
        self.launch(rowwise.scale_logits, grid, logits, float(scale), SOFT_CAP=soft_cap, WIDTH=width, BLOCK=ROW_BLOCK)
