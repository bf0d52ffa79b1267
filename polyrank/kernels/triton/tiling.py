"""How each kernel's work is cut up, for a shape.

A sum is split only when its outputs are too few to fill the device. The splits of products depend on the weight and
not on the batch, so they compile once.
"""

import math

import torch

from polyrank.kernels.interface import GROUP_ALIGN, MAX_STACK, LoraRows, ceil_div, round_up

LEAST_TILE = 16  # of a tensor core product, in any dimension
MOST_WORKERS = 16
MOST_KEY_SPLITS = 32
CODE_COLUMNS = 64  # the least that Hopper's tensor cores take from registers
_WORKER_INPUTS = 512
_RESIDENT = 4  # attention programs that a processor runs at once, to hide the memory's latency


def power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def shrink_workers(inputs: int, tile_rows: int) -> int:
    most = MOST_WORKERS if tile_rows <= LEAST_TILE else 4  # tall tiles are many, and fill the device
    return min(most, power_of_two(max(2, ceil_div(inputs, _WORKER_INPUTS))))


def shrink_depth(inputs: int, tile_rows: int, dtype: torch.dtype) -> int:
    if dtype == torch.float32:
        return 16
    return 256 if tile_rows <= LEAST_TILE and inputs >= 4 * _WORKER_INPUTS else 128


def low_width(summed_rank: int, workers: int) -> int:
    """The columns of scratch that shrink may fill for one row and slice."""
    return round_up(summed_rank, LEAST_TILE) + MAX_STACK * workers * LEAST_TILE


def expand_columns(outputs: int, rows: LoraRows, dtype: torch.dtype) -> int:
    """A short tile's time goes on looking its adapters up, so wide outputs take fewer, wider programs."""
    overhang = rows.table.values.shape[1] - rows.table.page_size  # what one look-up may read
    wide = rows.tile_rows <= LEAST_TILE and outputs >= 8192 and overhang >= 256 and dtype != torch.float32
    return 256 if wide else 128


def key_splits(programs: int, processors: int) -> int:
    """Into how many parts attention cuts each sequence, when it would have `programs` without."""
    return max(1, min(MOST_KEY_SPLITS, _RESIDENT * processors // programs))


def code_depth(inputs: int, group: int, dtype: torch.dtype) -> int:
    """The inputs in one step of a quantised product. They share a scale."""
    most = GROUP_ALIGN if dtype == torch.float32 else 128
    return most if group >= inputs else math.gcd(most, group)


def code_splits(outputs: int, steps: int, processors: int) -> int:
    """Each part has steps enough to fill the pipeline of loads. Parts are written out, so two a processor will do."""
    return max(1, min(8, steps // 4, 2 * processors // ceil_div(outputs, CODE_COLUMNS)))
