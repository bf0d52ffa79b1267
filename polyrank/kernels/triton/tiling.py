"""Chooses how each kernel's work is cut into tiles, for a shape.

The defaults come from the hardware's sizes. A GPU model's tuned table, if there is one, takes their place for 16-bit
types. Nothing is tuned at run time: that would lengthen start-up, and change the order of sums from run to run.

A sum is split only when its outputs are too few to fill the device. The splits of matmuls depend on the weight and
not on the batch, so they compile once.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple, TypeVar

import torch

from polyrank.kernels.interface import GROUP_ALIGN, MAX_STACK, Quantised, ceil_div, power_of_two, round_up

LEAST_TILE = 16  # the smallest size of a tensor core matmul, in any dimension
TALL_TILE = 64  # rows, where many share their adapters or their weights
TALLEST_TILE = 128  # rows of a quantised matmul, which dequantises the weights again for each tile
MOST_WORKERS = 16
QUANTISED_COLUMNS = 64  # the least that Hopper's tensor cores take from registers
WIDE_HEAD = 256  # attention on wider heads takes half as many queries and keys at once, to fit shared memory
_WORKER_INPUTS = 512

TileTable = Mapping[str, Mapping[str, int]]  # tuned choices, by a key that starts with the kernel's name


class ShrinkTiles(NamedTuple):
    workers: int  # programs for each tile and slice
    depth: int  # inputs in one step of the sum
    warps: int
    stages: int
    resident: int = 8  # the most programs for each multiprocessor; they take the tiles in use in turn


class ExpandTiles(NamedTuple):
    columns: int
    warps: int
    resident: int = 8


class AttentionTiles(NamedTuple):
    keys: int  # in one step of the online softmax
    warps: int
    stages: int
    resident: int  # programs that a multiprocessor should run at once, to hide the memory's latency


class QuantisedTiles(NamedTuple):
    warps: int
    stages: int
    resident: int


class ExpertsTiles(NamedTuple):
    columns: int
    depth: int  # for 16-bit weights; quantised ones have theirs from their layout
    warps: int
    stages: int


class ExpertLoraTiles(NamedTuple):
    workers: int  # programs that share a tile's runs
    depth: int  # of shrink
    columns: int  # of expand
    warps: int


Tiles = TypeVar("Tiles", ShrinkTiles, ExpandTiles, AttentionTiles, QuantisedTiles, ExpertsTiles, ExpertLoraTiles)

# What tuning tries, and all that a table may hold.
CHOICES: Mapping[str, Mapping[str, tuple[int, ...]]] = {
    "shrink": {
        "workers": (2, 4, 8, MOST_WORKERS),
        "depth": (64, 128, 256),
        "warps": (2, 4, 8),
        "stages": (2, 3, 4),
        "resident": (4, 8, 16),
    },
    "expand": {"columns": (64, 128, 256), "warps": (2, 4, 8), "resident": (4, 8, 16)},
    "attention": {"keys": (32, 64, 128), "warps": (2, 4, 8), "stages": (2, 3, 4), "resident": (2, 3, 4, 6, 8)},
    "quantised": {"warps": (4, 8), "stages": (2, 3, 4, 5), "resident": (1, 2, 4)},
    "experts": {"columns": (64, 128, 256), "depth": (64, 128, 256), "warps": (4, 8), "stages": (2, 3, 4, 5)},
    "expert_lora": {"workers": (1, 2, 4, 8), "depth": (64, 128, 256), "columns": (128, 256, 512), "warps": (2, 4, 8)},
}


class Tiling:
    """The tile choices for one type of weights. Widths in keys are rounded up, so that a table serves many models."""

    def __init__(self, dtype: torch.dtype, table: TileTable) -> None:
        self._float32 = dtype == torch.float32
        self._table = {} if self._float32 else table
        self.used: dict[str, dict[str, int]] = {}  # what has been asked for so far, as a table
        # These are cached, because an eager step asks for them several hundred times.
        self.shrink = cache(self._shrink)
        self.expand = cache(self._expand)
        self.attention = cache(self._attention)
        self.quantised = cache(self._quantised)
        self.experts = cache(self._experts)
        self.expert_lora = cache(self._expert_lora)
        self.expert_heights = (LEAST_TILE,) if self._float32 else (LEAST_TILE, TALL_TILE)

    def expert_tile_rows(self, pairs: int, experts: int) -> int:
        """Returns the height of the grouped products' tiles: short while the average expert's pairs fit one."""
        return self.expert_heights[0 if pairs <= LEAST_TILE * experts else -1]

    def quantised_tile_rows(self, rows: int, is_hopper: bool) -> int:
        """Only Hopper multiplies straight from shared memory. Elsewhere, the tallest tile would spill registers."""
        if rows <= LEAST_TILE or self._float32:
            return LEAST_TILE
        return TALLEST_TILE if rows > TALLEST_TILE and is_hopper else TALL_TILE

    def _tuned(self, key: str, default: Tiles) -> Tiles:
        tiles = default._replace(**self._table.get(key, {}))
        self.used[key] = tiles._asdict()
        return tiles

    def _shrink(self, inputs: int, tile_rows: int) -> ShrinkTiles:
        short = tile_rows <= LEAST_TILE
        most_workers = MOST_WORKERS if short else 4  # tall tiles are many, and fill the device
        workers = min(most_workers, power_of_two(max(2, ceil_div(inputs, _WORKER_INPUTS))))
        depth = 256 if short and inputs >= 4 * _WORKER_INPUTS else 128
        default = ShrinkTiles(workers, depth=16 if self._float32 else depth, warps=4, stages=3)
        return self._tuned(f"shrink inputs={power_of_two(inputs)} rows={tile_rows}", default)

    def _expand(self, outputs: int, tile_rows: int, overhang: int) -> ExpandTiles:
        """Chooses expand's tiles. `overhang` is how many columns one look-up in the adapter pool may read."""
        short = tile_rows <= LEAST_TILE
        # A short tile's time goes on looking its adapters up, so wide outputs take fewer, wider programs.
        wide = short and outputs >= 8192 and not self._float32
        default = ExpandTiles(columns=256 if wide else 128, warps=4 if short else 8)
        tiles = self._tuned(f"expand outputs={power_of_two(outputs)} rows={tile_rows}", default)
        return tiles if tiles.columns <= overhang else tiles._replace(columns=128)

    def _attention(self, head_size: int, block_queries: int, decoding: bool, fp8: bool = False) -> AttentionTiles:
        keys = 64 if decoding else 32  # more would spill registers
        if head_size > (128 if decoding else WIDE_HEAD):
            keys //= 2
        default = AttentionTiles(
            keys=16 if self._float32 else keys,
            warps=8 if self._float32 or head_size > 128 else 4,
            stages=3,  # page numbers are fetched two blocks ahead, and keys and values one
            resident=3,  # as many as fit under every supported version of Triton
        )
        phase = "decode" if decoding else "prefill"
        key = f"attention {phase} head={power_of_two(head_size)} queries={block_queries}"
        return self._tuned(f"{key} fp8" if fp8 else key, default)

    def _quantised(self, weight_dtype: torch.dtype, tile_rows: int) -> QuantisedTiles:
        stages = {LEAST_TILE: 4, TALL_TILE: 3, TALLEST_TILE: 2}[tile_rows]  # what shared memory allows
        # The partial sums of a split are written to memory, so two programs for each multiprocessor will do.
        default = QuantisedTiles(warps=4, stages=stages, resident=2)
        return self._tuned(f"quantised {str(weight_dtype).removeprefix('torch.')} rows={tile_rows}", default)

    def _experts(self, kind: str, inputs: int, tile_rows: int) -> ExpertsTiles:
        if self._float32:
            default = ExpertsTiles(columns=64, depth=16, warps=4, stages=3)
        elif tile_rows == LEAST_TILE:  # bound by memory, so many small programs, each with several loads under way
            default = ExpertsTiles(columns=64, depth=128, warps=4, stages=4)
        else:
            default = ExpertsTiles(columns=128, depth=64, warps=4 if kind == "16-bit" else 8, stages=3)
        return self._tuned(f"experts {kind} inputs={power_of_two(inputs)} rows={tile_rows}", default)

    def _expert_lora(self, inputs: int, tile_rows: int) -> ExpertLoraTiles:
        if self._float32:
            default = ExpertLoraTiles(workers=2, depth=16, columns=128, warps=4)
        elif tile_rows == LEAST_TILE:  # in a decode step, nearly every pair of a tile has another adapter
            default = ExpertLoraTiles(workers=4, depth=128, columns=256, warps=4)
        else:
            default = ExpertLoraTiles(workers=1, depth=128, columns=128, warps=8)
        return self._tuned(f"expert_lora inputs={power_of_two(inputs)} rows={tile_rows}", default)


def low_width(summed_rank: int, workers: int) -> int:
    """Returns the columns of scratch that shrink may fill for one row and slice."""
    return round_up(summed_rank, LEAST_TILE) + MAX_STACK * workers * LEAST_TILE


def quantised_depth(weight: Quantised, dtype: torch.dtype) -> int:
    """Returns the number of inputs in a step of a quantised matmul. They share a scale, or in MXFP4 each half does."""
    most = GROUP_ALIGN if dtype == torch.float32 else 128
    if not weight.scales.is_floating_point():
        return min(most, 2 * GROUP_ALIGN)
    return most if weight.group >= weight.codes.shape[1] else math.gcd(most, weight.group)


def quantised_splits(outputs: int, steps: int, wanted_programs: int) -> int:
    """Returns the number of splits of a quantised matmul's sum. Each has steps enough to fill the pipeline of loads."""
    return max(1, min(8, steps // 4, wanted_programs // ceil_div(outputs, QUANTISED_COLUMNS)))
