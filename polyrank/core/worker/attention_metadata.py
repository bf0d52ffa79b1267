"""Works out, on the host, which rows of a step attend to which positions. `PagedRows` describes the result."""

from typing import NamedTuple

import numpy as np

from polyrank.core.scheduler.output import Pool
from polyrank.core.worker.input_batch import InputBatch, Integers, PlacedChunks, split_into_tiles


class AttentionTiles(NamedTuple):
    """The columns of `PagedRows.tiles`, with the chunk or decode that each tile is of in place of its pages."""

    first_rows: Integers
    counts: Integers
    positions: Integers
    owners: Integers
    horizons: Integers | int


def bidirectional_rows(chunks: PlacedChunks) -> list[range]:
    """The runs of rows that attend to each other both ways."""
    runs = []
    for row, chunk in chunks:
        if isinstance(chunk.output, Pool) and chunk.output.bidirectional:
            runs.append(range(row, row + len(chunk.tokens)))
        shift = row - chunk.start
        for _, positions in chunk.media:
            blocks = (block for block in positions.blocks if chunk.start <= block.start < chunk.end)
            runs += [range(block.start + shift, block.stop + shift) for block in blocks]
    return runs


def attention_tiles(rows: InputBatch, height: int) -> AttentionTiles:
    """Splits each sequence's rows into tiles of at most `height`. No tile crosses the edge of a bidirectional run."""
    if rows.decoding:
        return AttentionTiles(rows.first_rows, rows.counts, rows.starts, rows.first_rows, 0)
    bidirectional = bidirectional_rows(rows.chunks)
    edges = rows.first_rows
    if bidirectional:
        edges = np.union1d(edges, [edge for run in bidirectional for edge in (run.start, run.stop)])
    spans, offsets, counts = split_into_tiles(np.append(edges[1:], rows.tokens) - edges, height)
    first_rows = edges[spans] + offsets
    owners = rows.first_rows.searchsorted(first_rows, "right") - 1
    row_to_position = (rows.starts - rows.first_rows)[owners]
    horizons = np.zeros_like(first_rows)
    for run in bidirectional:
        within = (run.start <= first_rows) & (first_rows < run.stop)
        horizons[within] = run.stop + row_to_position[within]
    return AttentionTiles(first_rows, counts, first_rows + row_to_position, owners, horizons)


def long_runs(rows: InputBatch) -> int:
    """A bound on the runs of several rows that `attention_tiles` cuts into tiles. It holds for any height."""
    return int(np.count_nonzero(rows.counts > 1)) + 2 * len(bidirectional_rows(rows.chunks))


def sequence_spans(rows: InputBatch, table_entries: int) -> list[tuple[int, int, int, int]]:
    """`PagedRows.spans`."""
    if bidirectional_rows(rows.chunks):
        return []
    fields = rows.first_rows, rows.counts, rows.starts, rows.batch_slots * table_entries
    return list(zip(*(field.tolist() for field in fields), strict=True))
