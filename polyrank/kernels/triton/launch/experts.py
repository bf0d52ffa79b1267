"""Launches the kernels of a mixture of experts. Every grid depends only on the number of rows, never on the routing."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from polyrank.kernels.interface import (
    EXPERT_TARGETS,
    MAX_STACK,
    ExpertMatrices,
    ExpertsLayer,
    LoraRows,
    LoraTable,
    ceil_div,
    power_of_two,
    round_up,
)
from polyrank.kernels.triton import expert_lora, experts, quantised, routing, rowwise
from polyrank.kernels.triton.launch.base import ROW_BLOCK, Launcher
from polyrank.kernels.triton.tiling import LEAST_TILE, TALL_TILE

_ROUTED_ROWS = 4  # one for each warp
_STACK_BLOCK = 64
_TILE_GROUP = 8  # tall tiles that run together
_DOWN = EXPERT_TARGETS.index("down_proj")  # also the number of targets before it, which are on gate and up


class SortedPairs(NamedTuple):
    """The result of `routing.sort_pairs`."""

    order: Tensor
    tiles: Tensor
    tile_rows: int
    tile_group: int
    choices: int


def _low_width(summed_rank: int) -> int:
    """Each adapter of a stack starts on a new block of ranks."""
    return round_up(summed_rank, LEAST_TILE) + (MAX_STACK - 1) * LEAST_TILE


class ExpertsLauncher(Launcher):
    def route(
        self, chosen: Tensor, weights: Tensor, logits: Tensor, renormalise: bool, expert_scales: Tensor | None = None
    ) -> None:
        rows, choices = chosen.shape
        shared = weights.shape[1] - choices
        count = logits.shape[1] - shared
        self.launch(
            routing.route,
            (ceil_div(rows, _ROUTED_ROWS),),
            chosen,
            weights,
            logits,
            expert_scales,
            rows,
            EXPERTS=count,
            CHOICES=choices,
            SHARED=shared,
            RENORMALISE=int(renormalise),
            ROWS=_ROUTED_ROWS,
            BLOCK_EXPERTS=power_of_two(count),
        )

    def experts_scratch_bytes(self, layer: ExpertsLayer, pairs: int, max_summed_rank: int) -> int:
        results_and_deltas = 2 * (layer.gate_up.outputs + layer.down.outputs)
        values = results_and_deltas + layer.down.weight.inputs + _DOWN * _low_width(max_summed_rank)
        tiles = routing.most_tiles(pairs, layer.count, LEAST_TILE) + _TILE_GROUP
        indices = 2 * pairs + int(routing.TILE.value) * tiles
        return pairs * values * self.dtype.itemsize + indices * torch.int32.itemsize

    def warm_up_experts(self, layer: ExpertsLayer, choices: int, table: LoraTable) -> None:
        forms = [
            (part.outputs, quantised.kind_of(part.weight), part.weight.group, part.bias is None)
            for part in (layer.gate_up, layer.down)
        ]
        kind = layer.count, choices, layer.activation, *forms
        if self.device.type != "cuda" or kind in self._warm:
            return
        self._warm.add(kind)
        zeros = partial(torch.zeros, device=self.device)
        x = zeros(1, layer.down.outputs, dtype=self.dtype)
        no_adapters = LoraRows(table, zeros(1, 2 + MAX_STACK, dtype=torch.int32), zeros(1, MAX_STACK), LEAST_TILE)
        for tile_rows in self.tiling.expert_heights:
            pairs = self._sort(zeros(1, choices, dtype=torch.int32), layer.count, tile_rows)
            for rows in None, no_adapters:
                self._run_experts(torch.empty_like(x), x, zeros(1, choices), pairs, layer, rows)

    def experts(
        self, out: Tensor, x: Tensor, chosen: Tensor, weights: Tensor, layer: ExpertsLayer, rows: LoraRows | None
    ) -> None:
        pairs = self._sort(chosen, layer.count, self.tiling.expert_tile_rows(chosen.numel(), layer.count))
        self._run_experts(out, x, weights, pairs, layer, rows)

    def _sort(self, chosen: Tensor, count: int, tile_rows: int) -> SortedPairs:
        pairs = chosen.numel()
        tall = tile_rows == TALL_TILE
        tile_group = _TILE_GROUP if tall else 1
        tile_count = round_up(routing.most_tiles(pairs, count, tile_rows), tile_group)
        order = self._scratch(pairs, dtype=torch.int32)
        tiles = self._scratch(tile_count, routing.TILE.value, dtype=torch.int32)
        constants = {"ROWS": tile_rows, "BLOCK": 2048 if tall else 512, "num_warps": 8 if tall else 4}
        self.launch(routing.sort_pairs, (count,), order, tiles, chosen, pairs, tile_count, **constants)
        return SortedPairs(order, tiles, tile_rows, tile_group, chosen.shape[1])

    def _run_experts(
        self, out: Tensor, x: Tensor, weights: Tensor, pairs: SortedPairs, layer: ExpertsLayer, rows: LoraRows | None
    ) -> None:
        results = self._scratch(len(pairs.order), layer.down.outputs)
        deltas = None
        stacks = None
        if rows is None:
            gated = self._scratch(len(pairs.order), layer.down.weight.inputs)
            self._multiply(gated, x, pairs, layer, layer.gate_up)
            self._multiply(results, gated, pairs, layer, layer.down)
        else:
            deltas, stacks = self._adapted_mlps(results, x, pairs, layer, rows)
        height, width = out.shape
        self.launch(
            experts.sum_experts,
            (height, ceil_div(width, ROW_BLOCK)),
            out,
            results,
            weights,
            deltas,
            stacks,
            weights.shape[1] - pairs.choices,
            WIDTH=width,
            CHOICES=pairs.choices,
            BLOCK=ROW_BLOCK,
        )

    def _adapted_mlps(
        self, results: Tensor, x: Tensor, pairs: SortedPairs, layer: ExpertsLayer, rows: LoraRows
    ) -> tuple[Tensor, Tensor]:
        """Fills `results` without the adapters' deltas on the down projection. Returns those, and each row's stack."""
        count = len(pairs.order)
        stacks = self._scratch(len(x), dtype=torch.int32)
        low = self._scratch(count, _DOWN, _low_width(rows.table.max_summed_rank))
        gate_up = self._scratch(count, layer.gate_up.outputs)
        gate_up_deltas = self._scratch(count, layer.gate_up.outputs)
        gated = self._scratch(count, layer.down.weight.inputs)
        down_deltas = self._scratch(count, layer.down.outputs)

        def adapt_gate_up() -> None:
            self._find_stacks(stacks, rows, layer.first_target)
            self._adapt(gate_up_deltas, low, x, pairs, stacks, rows, layer.first_target, parts=_DOWN)

        def adapt_down() -> None:
            self._adapt(down_deltas, low, gated, pairs, stacks, rows, layer.first_target + _DOWN, parts=1)

        self._in_parallel(partial(self._multiply, gate_up, x, pairs, layer, layer.gate_up), adapt_gate_up)
        width = gated.shape[1]
        columns = min(ROW_BLOCK, power_of_two(width))
        self.launch(
            experts.activate_experts,
            (ceil_div(count, ROW_BLOCK // columns), ceil_div(width, columns)),
            gated,
            gate_up,
            gate_up_deltas,
            stacks,
            count,
            WIDTH=width,
            CHOICES=pairs.choices,
            ROWS=ROW_BLOCK // columns,
            COLUMNS=columns,
            **rowwise.gate_constants(layer.activation),
        )
        self._in_parallel(partial(self._multiply, results, gated, pairs, layer, layer.down), adapt_down)
        return down_deltas, stacks

    def _multiply(
        self, out: Tensor, x: Tensor, pairs: SortedPairs, layer: ExpertsLayer, matrices: ExpertMatrices
    ) -> None:
        """An `out` that is half as wide as the matrices' outputs gets them after the activation."""
        weight = matrices.weight
        kind = quantised.kind_of(weight)
        choice = self.tiling.experts(kind, weight.inputs, pairs.tile_rows)
        data = weight.data
        depth = choice.depth
        if weight.scales is not None:
            data = data.view(torch.uint8)
            depth = quantised.depth_of(weight)
        self.launch(
            experts.multiply_experts,
            (pairs.tile_group, ceil_div(matrices.outputs, choice.columns), len(pairs.tiles) // pairs.tile_group),
            out,
            x,
            pairs.order,
            pairs.tiles,
            data,
            weight.scales,
            weight.zeros,
            matrices.bias,
            KIND=quantised.KINDS.index(kind),
            EXPERTS=layer.count,
            STRIDE=matrices.stride,
            OUTPUTS=matrices.outputs,
            INPUTS=weight.inputs,
            GROUP=weight.group,
            PAIRS_PER_ROW=len(out) // len(x),
            ROWS=pairs.tile_rows,
            COLUMNS=choice.columns,
            DEPTH=depth,
            GATED=int(out.shape[1] < matrices.outputs),
            num_warps=choice.warps,
            num_stages=choice.stages,
            **rowwise.gate_constants(layer.activation),
        )

    def _find_stacks(self, stacks: Tensor, rows: LoraRows, first_target: int) -> None:
        entries = rows.table.entries
        self.launch(
            expert_lora.find_stacks,
            (ceil_div(len(stacks), _STACK_BLOCK),),
            stacks,
            rows.tiles,
            rows.scales,
            entries[0, first_target:],
            len(stacks),
            len(rows.tiles),
            TARGETS=entries.shape[1],
            BLOCK=_STACK_BLOCK,
        )

    def _adapt(
        self,
        deltas: Tensor,
        low: Tensor,
        x: Tensor,
        pairs: SortedPairs,
        stacks: Tensor,
        rows: LoraRows,
        first_target: int,
        parts: int,
    ) -> None:
        """Fills the deltas of the pairs whose rows have a stack, from `parts` consecutive targets."""
        choice = self.tiling.expert_lora(x.shape[1], pairs.tile_rows)
        pool, shared = self._adapter_arguments(rows, first_target)
        shared |= {
            "PARTS": parts,
            "CHOICES": pairs.choices,
            "LOW_WIDTH": low.shape[2],
            "ROWS": pairs.tile_rows,
            "num_warps": choice.warps,
            "maxnreg": 255,  # left to itself, the assembler spills to save a few registers
        }
        tables = pairs.order, pairs.tiles, stacks, rows.tiles
        self.launch(
            expert_lora.shrink_experts,
            (len(pairs.tiles), parts, choice.workers),
            low,
            x,
            *tables,
            *pool,
            INPUTS=x.shape[1],
            PAIRS_PER_ROW=len(deltas) // len(x),
            DEPTH=choice.depth,
            **shared,
        )
        halves = 2 if parts > 1 else 1
        self.launch(
            expert_lora.expand_experts,
            (len(pairs.tiles), halves * ceil_div(deltas.shape[1] // halves, choice.columns), choice.workers),
            deltas,
            low,
            *tables,
            rows.scales,
            *pool,
            rows.table.scales[0, first_target:],
            OUTPUTS=deltas.shape[1],
            COLUMNS=choice.columns,
            num_stages=1,  # its loop over blocks of ranks mostly runs once
            **shared,
        )
