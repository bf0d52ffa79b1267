"""Turns a step's chunks into the one table of integers that is uploaded for it."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyrank.core.step import LAST_SAMPLED, NULL_PAGE, Chunk
from polyrank.kernels.interface import MAX_STACK, PAGE_TOKENS, LoraRows, LoraTable, PagedRows, ceil_div, round_up
from polyrank.lora.pool import tile_tables
from polyrank.lora.slots import Stack
from polyrank.models.decoder import Batch, Extras

Run = tuple[int, int, Stack]  # first row, rows, and their adapters


class Rows:
    """A step's chunks, ordered so that rows with the same adapters share tiles, and their fields by column."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        groups: defaultdict[Stack, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            groups[chunk.stack].append(chunk)
        self._groups = groups
        self.chunks = list(itertools.chain.from_iterable(groups.values()))
        columns: list[Sequence[Any]] = list(zip(*self.chunks, strict=True)) or [()] * len(Chunk._fields)
        self.sequences, self.seats, self.starts, tokens, self.pages, self.rope_offsets, _, media, *rest = columns
        self.draws, self.extras, self.media = rest[0], any(rest[1]), any(media)
        self.tokens = list(itertools.chain.from_iterable(tokens))
        self.decoding = len(self.tokens) == len(self.chunks) and not self.media
        self.runs = self._runs(len if self.decoding else lambda group: sum(len(chunk.tokens) for chunk in group))

    def _runs(self, rows_of: Callable[[list[Chunk]], int]) -> list[Run]:
        counts = list(map(rows_of, self._groups.values()))
        runs = zip(itertools.accumulate(counts, initial=0), counts, self._groups, strict=False)
        return [run for run in runs if run[1] and run[2]]

    def output_runs(self) -> list[Run]:
        return self._runs(lambda group: sum(chunk.draw is not None for chunk in group))


def _integers(values: Iterable[int]) -> NDArray[np.int32]:
    return np.frombuffer(array("i", values), np.int32)


def _first_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[int, Chunk]]:
    return zip(itertools.accumulate((len(chunk.tokens) for chunk in chunks), initial=0), chunks, strict=False)


def media_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[bytes, int, list[int]]]:
    """For each item in the chunks: its key, the first of its embeddings that they need, and the rows for them."""
    for row, chunk in _first_rows(chunks):
        for key, positions in chunk.media:
            rows = [row + position - chunk.start for position in positions.within(chunk.start, chunk.end)]
            yield key, positions.count_before(chunk.start), rows


def grid_rotations(chunks: Sequence[Chunk]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """M-RoPE. For each picture in the chunks: its first row there, and its rows' time, line and column, [rows, 3]."""
    for row, chunk in _first_rows(chunks):
        offset = chunk.rope_offset
        for _, positions in chunk.media:
            if positions.grid:
                start, stop = max(chunk.start, positions.start), min(chunk.end, positions.stop)
                lines, columns = np.divmod(np.arange(start, stop) - positions.start, positions.grid[1])
                yield row + start - chunk.start, positions.start + offset + np.stack([0 * lines, lines, columns], 1)
                offset -= positions.shift


def _spans(chunks: Sequence[Chunk]) -> list[tuple[int, int, int, int]]:
    if any(positions.blocks for chunk in chunks for _, positions in chunk.media):
        return []
    first_pages = itertools.accumulate((len(chunk.pages) for chunk in chunks), initial=0)
    return [
        (row, len(chunk.tokens), chunk.start, first_page)
        for (row, chunk), first_page in zip(_first_rows(chunks), first_pages, strict=False)
    ]


def _attention_tiles(chunk: Chunk, height: int) -> list[tuple[int, int, int]]:
    """(position, rows, horizon). No tile crosses the edge of a block that attends both ways."""
    spans: list[tuple[int, int, int]] = []
    at = chunk.start
    for block in (block for _, positions in chunk.media for block in positions.blocks):
        if chunk.start <= block.start < chunk.end:
            spans += (at, block.start, 0), (block.start, block.stop, block.stop)
            at = block.stop
    return [
        (position, min(height, stop - position), horizon)
        for start, stop, horizon in (*spans, (at, chunk.end, 0))
        for position in range(start, stop, height)
    ]


@dataclass(frozen=True)
class Shape:
    """The sizes of a table's sections, which are all that a captured step knows of it.

    A shape may be larger than its chunks. The surplus rows hold token 0 and write to the null page; the surplus tiles
    are empty. The page lists come last, and only they vary in length.
    """

    rows: int
    outputs: int
    attention_tiles: int
    attention_tile_rows: int
    lora_tiles: int
    lora_tile_rows: int
    head_tiles: int = 0  # only a step with some has `Extras`

    @classmethod
    def fitting(cls, rows: Rows, attention_tile_rows: int, lora_tile_rows: int) -> "Shape":
        return cls(
            rows=len(rows.tokens),
            outputs=sum(draw is not None for draw in rows.draws),
            attention_tiles=sum(len(_attention_tiles(chunk, attention_tile_rows)) for chunk in rows.chunks),
            attention_tile_rows=attention_tile_rows,
            lora_tiles=sum(ceil_div(count, lora_tile_rows) for _, count, _ in rows.runs),
            lora_tile_rows=lora_tile_rows,
            head_tiles=len(rows.chunks) if rows.extras else 0,
        )

    @cached_property
    def _sections(self) -> dict[str, slice]:
        sizes = {
            **dict.fromkeys(("tokens", "rotations", "slots"), self.rows),
            "outputs": self.outputs,
            "attention_tiles": self.attention_tiles * 5,
            "lora_tiles": self.lora_tiles * (2 + MAX_STACK),
            "lora_scales": self.lora_tiles * MAX_STACK,
            "head_tiles": self.head_tiles * (2 + MAX_STACK),
            "head_scales": self.head_tiles * MAX_STACK,
            "zeros": self.rows if self.head_tiles else 0,
        }
        sections, start = {}, 0
        for name, size in sizes.items():
            sections[name] = slice(start, start + size)
            start += round_up(size, 4)  # Triton compiles again for a pointer that is not aligned to 16 bytes
        return {**sections, "pages": slice(start, None)}

    def size(self, pages: int) -> int:
        return int(self._sections["pages"].start) + pages

    def fill(self, rows: Rows) -> NDArray[np.int32]:
        """Tokens come first. One that is still on the device is written as `LAST_SAMPLED - seat`."""
        chunks, tokens = rows.chunks, _integers(rows.tokens)
        pages, page_counts = np.frombuffer(b"".join(rows.pages), np.int32), _integers(map(len, rows.pages))
        first_pages = page_counts.cumsum() - page_counts
        by_row = _integers(rows.starts), first_pages, _integers(rows.rope_offsets), _integers(rows.seats)
        if rows.decoding:
            positions, own_pages, rotations, seats = by_row
            last_rows = np.arange(len(chunks))
            tiles = np.stack([last_rows, np.ones_like(seats), positions, own_pages, np.zeros_like(seats)], axis=1)
        else:
            lengths = _integers(len(chunk.tokens) for chunk in chunks)
            last_rows = lengths.cumsum() - 1
            positions, own_pages, rotations, seats = (np.repeat(each, lengths) for each in by_row)
            positions += np.arange(len(tokens)) - np.repeat(last_rows + 1 - lengths, lengths)
            tiles = _integers(
                field
                for (row, chunk), first_page in zip(_first_rows(chunks), first_pages.tolist(), strict=True)
                for position, count, horizon in _attention_tiles(chunk, self.attention_tile_rows)
                for field in (row + position - chunk.start, count, position, first_page, horizon)
            )
        rotations = rotations + positions
        for row, chunk in _first_rows(chunks) if rows.media else ():
            for _, item in chunk.media:
                rotations[row + item.stop - chunk.start : row + len(chunk.tokens)] -= item.shift
        lora_tiles, lora_scales = tile_tables(rows.runs, self.lora_tile_rows)
        contents: dict[str, NDArray[Any]] = {
            "tokens": np.where(tokens == LAST_SAMPLED, LAST_SAMPLED - seats, tokens),
            "rotations": rotations,
            "slots": pages[own_pages + positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS,
            "outputs": last_rows if all(rows.draws) else last_rows[[draw is not None for draw in rows.draws]],
            "attention_tiles": tiles.ravel(),
            "lora_tiles": lora_tiles.ravel(),
            "lora_scales": lora_scales.ravel().view(np.int32),
            "pages": pages,
        }
        if self.head_tiles:
            head_tiles, head_scales = tile_tables(rows.output_runs(), self.lora_tile_rows)
            contents |= {"head_tiles": head_tiles.ravel(), "head_scales": head_scales.ravel().view(np.int32)}
        table = np.zeros(self.size(len(pages)), np.int32)
        table[self._sections["slots"]] = NULL_PAGE * PAGE_TOKENS
        for name, values in contents.items():
            table[self._sections[name]][: len(values)] = values
        return table

    def view(self, table: Tensor, adapters: LoraTable, chunks: Sequence[Chunk] = ()) -> Batch:
        """The batch that reads whatever `table`, on the device, holds when it runs; with `chunks`, only those."""
        part = {name: table[section] for name, section in self._sections.items()}
        tiles = part["attention_tiles"].view(-1, 5)
        paged = PagedRows(part["slots"], tiles, part["pages"], self.attention_tile_rows, _spans(chunks))

        def rows(kind: str) -> LoraRows:
            tiles, scales = part[f"{kind}_tiles"], part[f"{kind}_scales"].view(torch.float32)
            return LoraRows(adapters, tiles.view(-1, 2 + MAX_STACK), scales.view(-1, MAX_STACK), self.lora_tile_rows)

        extras = Extras(rows("lora"), rows("head"), part["zeros"]) if self.head_tiles else None
        return Batch(
            part["tokens"], part["rotations"], paged, rows("lora") if self.lora_tiles else None, part["outputs"], extras
        )
