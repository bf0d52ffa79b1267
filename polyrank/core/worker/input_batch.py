"""A step's work as columns of integers, so that the host runs no Python for a sequence that is only decoding."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polyrank.core.scheduler.output import LAST_SAMPLED, Chunk, Sample, SchedulerOutput
from polyrank.kernels.interface import MAX_STACK
from polyrank.lora.memory.pool import stack_bytes

Integers = NDArray[np.int64]
PlacedChunks = Sequence[tuple[int, Chunk]]  # each with its first row

# An entry describes a chunk or a decode. It ends with its adapter stack, as int32 slots and float32 scales.
# `_PENDING` says that its token is the batch slot's last sampled one, which only the device has.
_SEQUENCE, _BATCH_SLOT, _START, _COUNT, _ROPE_OFFSET, _PENDING, _SAMPLES, _HEAD_LORA, _SORT_KEY, _STACK = range(10)
_ENTRY_HEAD = struct.Struct(f"{_STACK}q")
_ENTRY_WIDTH = _STACK + MAX_STACK
_NO_ENTRIES = np.zeros((0, _ENTRY_WIDTH), np.int64)


def split_into_tiles(counts: Integers, height: int) -> tuple[Integers, Integers, Integers]:
    """Splits runs of rows into tiles of at most `height`. Returns each tile's run, its offset in that, and its rows."""
    tiles = (counts + (height - 1)) // height
    owners = np.arange(len(counts)).repeat(tiles)
    offsets = (np.arange(len(owners)) - (tiles.cumsum() - tiles)[owners]) * height
    return owners, offsets, np.minimum(counts[owners] - offsets, height)


def _entry_of(chunk: Chunk) -> bytes:
    head = _ENTRY_HEAD.pack(
        chunk.sequence,
        chunk.batch_slot,
        chunk.start,
        len(chunk.tokens),
        chunk.rope_offset,
        chunk.tokens[0] == LAST_SAMPLED,
        chunk.sample is not None,
        chunk.embedding_head_lora,
        hash(chunk.stack),
    )
    return head + stack_bytes(chunk.stack)


class AdapterRuns(NamedTuple):
    """Runs of consecutive rows with the same adapters. The base model's rows are left out."""

    first_rows: Integers
    counts: Integers
    stacks: NDArray[np.int32]


class InputBatch:
    """A step's chunks and decodes, sorted so that those with the same adapters are neighbours and share SGMV tiles.

    Each array has a value for each chunk or decode, in that order.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        decodes: Integers = _NO_ENTRIES,
        grown_tables: Mapping[int, "array[int]"] | None = None,
    ) -> None:
        entries = decodes
        if chunks:
            chunk_entries = np.frombuffer(b"".join(map(_entry_of, chunks)), np.int64).reshape(-1, _ENTRY_WIDTH)
            entries = np.concatenate([chunk_entries, decodes])
        self.entries = entries  # unsorted: the chunks', then the decodes'
        order = entries[:, _SORT_KEY].argsort(kind="stable")
        # By batch slot, the block tables that may have changed. A draft token's is last, and holds the earlier ones.
        self.block_tables = {**(grown_tables or {}), **{chunk.batch_slot: chunk.pages for chunk in chunks}}

        entries = entries.take(order, axis=0)
        self.sequences, self.batch_slots, self.starts, self.counts, self.rope_offsets = entries.T[:_PENDING]
        self.sampling = entries[:, _SAMPLES] != 0
        self.embedding_head_lora = bool(np.count_nonzero(entries[:, _HEAD_LORA]))
        ends = self.counts.cumsum()
        self.first_rows = ends - self.counts
        self.tokens = int(ends[-1]) if len(ends) else 0
        self.has_media = any(chunk.media for chunk in chunks)
        self.decoding = self.tokens == len(entries) and not self.has_media
        self.pending = entries[:, _PENDING].nonzero()[0]  # those whose token is their batch slot's last sampled one

        self.chunks: PlacedChunks = []
        self.samples: dict[int, Sample] = {}  # the chunks', by their row of the logits
        if chunks:
            self._place_chunks(chunks, order)

        stacks = entries[:, _STACK:]
        starts_a_run = np.empty(len(entries), bool)
        starts_a_run[:1] = True
        starts_a_run[1:] = (stacks[1:] != stacks[:-1]).view(np.int32)[:, 0]  # the four flags of a row as one number
        self._run_starts = starts_a_run.nonzero()[0]
        self._stacks = stacks[self._run_starts].view(np.int32)
        self.runs = self._runs(self.counts)

    def output_runs(self) -> AdapterRuns:
        """The runs among the rows that sample."""
        return self._runs(self.sampling.astype(np.int64))

    def _place_chunks(self, chunks: Sequence[Chunk], order: NDArray[np.intp]) -> None:
        places = (order < len(chunks)).nonzero()[0]
        in_order = [chunks[number] for number in order[places].tolist()]
        self.chunks = list(zip(self.first_rows[places].tolist(), in_order, strict=True))
        outputs = (self.sampling.cumsum()[places] - 1).tolist()
        for output, chunk in zip(outputs, in_order, strict=True):
            if sample := chunk.sample:
                self.samples[output] = sample

    def _runs(self, rows: Integers) -> AdapterRuns:
        counts = np.add.reduceat(rows, self._run_starts)
        adapted = (self._stacks[:, 0] >= 0).nonzero()[0]
        return AdapterRuns((counts.cumsum() - counts)[adapted], counts[adapted], self._stacks[adapted])


class BatchSlots:
    """The persistent batch: for each batch slot, the entry of its next decode."""

    def __init__(self, count: int) -> None:
        self._entries = np.zeros((count, _ENTRY_WIDTH), np.int64)

    def input_batch(self, step: SchedulerOutput) -> InputBatch:
        """Spells a step out. It must be called for every step, in order."""
        decode_slots = np.array(step.decode_slots, np.intp)
        rows = InputBatch(step.chunks, self._entries.take(decode_slots, axis=0), step.block_tables)
        self._entries[:, _START][decode_slots] += 1
        for index, chunk in enumerate(step.chunks):
            self._entries[chunk.batch_slot] = rows.entries[index]
            self._entries[chunk.batch_slot, _START] = chunk.end
            self._entries[chunk.batch_slot, _COUNT] = 1
            self._entries[chunk.batch_slot, _PENDING] = True
        return rows
