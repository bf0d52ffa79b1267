"""A step's work as columns of integers, so that the host spends no Python on a sequence that only goes on."""

import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polyrank.core.scheduler.output import LAST_SAMPLED, Chunk, Sample, SchedulerOutput
from polyrank.kernels.interface import MAX_STACK
from polyrank.lora.memory.pool import stack_bytes

Integers = NDArray[np.int64]
PlacedChunks = Sequence[tuple[int, Chunk]]  # each with its first row

# An entry describes a chunk or a repeat. It ends with its stack, as int32 slots and float32 scales.
_SEQUENCE, _BATCH_SLOT, _START, _COUNT, _ROPE_OFFSET, _PAGES, _DRAWS, _EXTRAS, _ORDER, _STACK = range(10)
_HEAD, _WIDTH = struct.Struct(f"{_STACK}q"), _STACK + MAX_STACK
_NONE = np.zeros((0, _WIDTH), np.int64)


def cut(counts: Integers, height: int) -> tuple[Integers, Integers, Integers]:
    """Runs of rows as tiles of at most `height`: each tile's run, its first row within that, and its rows."""
    tiles = (counts + (height - 1)) // height
    owners = np.arange(len(counts)).repeat(tiles)
    offsets = (np.arange(len(owners)) - (tiles.cumsum() - tiles)[owners]) * height
    return owners, offsets, np.minimum(counts[owners] - offsets, height)


def _entries(chunks: Sequence[Chunk]) -> Integers:
    packed = b"".join(
        _HEAD.pack(
            sequence, batch_slot, start, len(tokens), rope_offset, len(pages), draw is not None, extras, hash(stack)
        )
        + stack_bytes(stack)
        for sequence, batch_slot, start, tokens, pages, rope_offset, stack, _, draw, extras, _, _ in chunks
    )
    return np.frombuffer(packed, np.int64).reshape(-1, _WIDTH)


class Runs(NamedTuple):
    """Of rows with the same adapters. The base model's are left out."""

    first_rows: Integers
    counts: Integers
    stacks: NDArray[np.int32]


class InputBatch:
    """The entries of some chunks and repeats, ordered so that those with the same adapters share tiles."""

    def __init__(self, chunks: Sequence[Chunk], repeats: Integers = _NONE, pages: Sequence["array[int]"] = ()) -> None:
        self.own = _entries(chunks)
        entries = np.concatenate([self.own, repeats]) if chunks else repeats
        order, page_counts = entries[:, _ORDER].argsort(kind="stable"), entries[:, _PAGES]
        self.pages = np.frombuffer(b"".join([*(chunk.pages for chunk in chunks), *pages]), np.int32)
        self.first_pages = (page_counts.cumsum() - page_counts)[order]
        entries = entries.take(order, axis=0)
        self.sequences, self.batch_slots, self.starts, self.counts, self.rope_offsets = entries.T[:_PAGES]
        self.drawing, self.extras = entries[:, _DRAWS] != 0, bool(entries[:, _EXTRAS].any())
        ends = self.counts.cumsum()
        self.first_rows, self.tokens = ends - self.counts, int(ends[-1]) if len(ends) else 0
        self.decoding = self.tokens == len(entries) and not any(chunk.media for chunk in chunks)
        self.fed_back = len(repeats) > 0 or any(chunk.tokens[0] == LAST_SAMPLED for chunk in chunks)

        self.chunks: PlacedChunks = []
        self.draws: dict[int, Sample] = {}  # the chunks', by their place among the entries that draw
        if chunks:
            places = (order < len(chunks)).nonzero()[0]
            own = [chunks[number] for number in order[places].tolist()]
            self.chunks = list(zip(self.first_rows[places].tolist(), own, strict=True))
            outputs = (self.drawing.cumsum()[places] - 1).tolist()
            self.draws = {output: chunk.draw for output, chunk in zip(outputs, own, strict=True) if chunk.draw}

        stacks, new = entries[:, _STACK:], np.ones(len(entries), bool)
        new[1:] = (stacks[1:] != stacks[:-1]).view(np.int32)[:, 0]  # the four flags of a row as one number
        self._run_starts = new.nonzero()[0]
        self._stacks = stacks[self._run_starts].view(np.int32)
        self.runs = self._runs(self.counts)

    def _runs(self, rows: Integers) -> Runs:
        counts = np.add.reduceat(rows, self._run_starts)
        kept = (self._stacks[:, 0] >= 0).nonzero()[0]
        return Runs((counts.cumsum() - counts)[kept], counts[kept], self._stacks[kept])

    def output_runs(self) -> Runs:
        return self._runs(self.drawing.astype(np.int64))


class BatchSlots:
    """For each seat, the entry and the pages that a repeat stands for."""

    def __init__(self, count: int) -> None:
        self._entries = np.zeros((count, _WIDTH), np.int64)
        self._pages = [array("i")] * count

    def rows(self, step: SchedulerOutput) -> InputBatch:
        """Steps must come in order."""
        for batch_slot, pages in step.grown.items():
            self._pages[batch_slot], self._entries[batch_slot, _PAGES] = pages, len(pages)
        batch_slots = np.array(step.repeats, np.intp)
        rows = InputBatch(
            step.chunks,
            self._entries.take(batch_slots, axis=0),
            [self._pages[batch_slot] for batch_slot in step.repeats],
        )
        self._entries[:, _START][batch_slots] += 1
        for chunk, entry in zip(step.chunks, rows.own, strict=True):
            self._pages[chunk.batch_slot], self._entries[chunk.batch_slot] = chunk.pages, entry
            self._entries[chunk.batch_slot, _START : _COUNT + 1] = chunk.end, 1
        return rows
