"""Works out, on the host, which rows of a step are media, and their M-RoPE positions."""

from collections.abc import Iterator

import numpy as np

from polyrank.core.scheduler.output import Chunk
from polyrank.core.worker.input_batch import Integers, PlacedChunks
from polyrank.multimodal.item import Positions


def rows_of_item(first_row: int, chunk: Chunk, item: Positions) -> Integers:
    """The rows that take a media item's embeddings. A prompt may hold a placeholder's id as text, so ids cannot say."""
    return np.array(item.within(chunk.start, chunk.end), np.int64) + (first_row - chunk.start)


def media_flags(chunks: PlacedChunks, rows: int) -> Integers:
    """Has 1 for each row that takes an embedding in place of its token's."""
    flags = np.zeros(rows, np.int64)
    for first_row, chunk in chunks:
        for _, item in chunk.media:
            flags[rows_of_item(first_row, chunk, item)] = 1
    return flags


def shift_text_after_grids(chunks: PlacedChunks, rope_rows: Integers) -> None:
    """M-RoPE: an image takes fewer positions than it has tokens, so the rest of its chunk moves back."""
    for first_row, chunk in chunks:
        own_rows = rope_rows[first_row : first_row + len(chunk.tokens)]
        for item, run in _grids(chunk):
            own_rows[run.stop - chunk.start :] -= item.run_shift


def grid_positions(chunks: PlacedChunks, rope_rows: Integers) -> Integers:
    """`Batch.grid_positions`."""
    positions = rope_rows[:, None].repeat(3, axis=1)
    for first_row, chunk in chunks:
        rope_offset = chunk.rope_offset
        for item, run in _grids(chunk):
            assert item.grid
            tokens = np.arange(max(chunk.start, run.start), min(chunk.end, run.stop))
            frames, lines, columns = np.unravel_index(tokens - run.start, (len(item.times), *item.grid))
            axes = np.stack([np.take(item.times, frames), lines, columns], axis=1)
            positions[tokens + (first_row - chunk.start)] = run.start + rope_offset + axes
            rope_offset -= item.run_shift
    return positions


def _grids(chunk: Chunk) -> Iterator[tuple[Positions, range]]:
    for _, item in chunk.media:
        for run in item.grids_within(chunk.start, chunk.end):
            yield item, run
