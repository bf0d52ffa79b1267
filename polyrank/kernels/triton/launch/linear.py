"""Launches the base model's matmuls: cuBLAS, or Triton kernels for quantised weights."""

import torch
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels.fp8 import Fp8Weight
from polyrank.kernels.interface import (
    FP8,
    Quantised,
    Weight,
    ceil_div,
    power_of_two,
)
from polyrank.kernels.triton import fp8, quantised, tiling
from polyrank.kernels.triton.launch.base import ROW_BLOCK, Launcher
from polyrank.kernels.triton.tiling import QUANTISED_COLUMNS, TALLEST_TILE


def _matmul(out: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(x, matrix.T, out=out)
    else:
        torch.addmm(bias, x, matrix.T, out=out)


class LinearLauncher(Launcher):
    most_fused_rows = 1024  # a step with more is no graph, and dequantises its weights for cuBLAS

    def pack_quantised(self, weight: Quantised) -> Weight:
        depth = tiling.quantised_depth(weight, self.dtype)
        return quantised.pack(weight, depth, self.device)

    def pack_w8a8(self, weight: Tensor) -> Weight:
        raise ConfigError("The Triton kernels have no --quantization w8a8. Use fp8 or int8")

    def with_fp8_activations(self, weight: Weight) -> Weight:
        if not self.has_fp8:
            raise ConfigError("--fp8-activations needs a GPU of compute capability 8.9 or more, such as an L4 or H100")
        if self.dtype == torch.float32:
            raise ConfigError("--fp8-activations needs --dtype bfloat16 or float16")
        plain = quantised.unpack(weight, slice(None))
        codes = plain.codes.view(torch.uint8).contiguous().view(FP8)
        return Fp8Weight(codes, weight.outputs, weight.inputs, plain.scales, group=weight.group)

    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        if weight.scales is None:
            _matmul(out, x, weight.data, bias)
        elif isinstance(weight, Fp8Weight):
            self._fp8_matmul(out, x, weight, bias)
        elif len(x) <= self.most_fused_rows:
            self._quantised_matmul(out, x, weight, bias)
        else:
            self._dequantise_and_matmul(out, x, weight, bias)

    def _fp8_matmul(self, out: Tensor, x: Tensor, weight: Fp8Weight, bias: Tensor | None) -> None:
        assert weight.scales is not None
        codes = self._scratch(*x.shape, dtype=torch.uint8)
        scales = self._scratch(len(x), 1, dtype=torch.float32)
        block = min(4 * ROW_BLOCK, power_of_two(weight.inputs))
        self.launch(fp8.round_rows, (len(x),), codes, scales, x, WIDTH=weight.inputs, BLOCK=block, num_warps=8)
        if bias is None and out.dtype == torch.float16:
            # torch's CUTLASS kernel takes its output type from the bias. Without one, it would write bfloat16's bits.
            bias = out.new_zeros(weight.outputs)
        torch._scaled_mm(
            codes.view(FP8), weight.data.T, scales, weight.scales.view(1, -1), bias, out_dtype=out.dtype, out=out
        )

    def _quantised_arguments(self, weight: Weight) -> tuple[tuple[Tensor | None, ...], dict[str, int]]:
        """Returns the arguments and constants of every kernel that reads quantised weights."""
        tensors = weight.data.view(torch.uint8), weight.scales, weight.zeros
        return tensors, {
            "KIND": quantised.KINDS.index(quantised.kind_of(weight)),
            "OUTPUTS": weight.outputs,
            "INPUTS": weight.inputs,
            "GROUP": weight.group,
            "DEPTH": quantised.depth_of(weight),
            "COLUMNS": QUANTISED_COLUMNS,
        }

    def _quantised_matmul(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        tensors, constants = self._quantised_arguments(weight)
        rows = len(x)
        steps = len(weight.data)
        height = self.tiling.quantised_tile_rows(rows, self.is_hopper)
        choice = self.tiling.quantised(weight.data.dtype, height)
        least_row_blocks = 2 if height == TALLEST_TILE else 1
        splits = tiling.quantised_splits(weight.outputs, steps, choice.resident * self.processors // least_row_blocks)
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
            grid = rows, ceil_div(weight.outputs, ROW_BLOCK)
            self.launch(
                quantised.add_splits,
                grid,
                out,
                partial_sums,
                bias,
                OUTPUTS=weight.outputs,
                SPLITS=splits,
                BLOCK=ROW_BLOCK,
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
