"""Turns a step's chunks into the one table of integers that is uploaded for it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyrank.core.step import LAST_SAMPLED, NULL_PAGE, Chunk
from polyrank.kernels.interface import MAX_STACK, PAGE_TOKENS, LoraRows, LoraTable, PagedRows, ceil_div, round_up
from polyrank.lora.pool import tile_tables
from polyrank.lora.slots import Stack
from polyrank.models.decoder import Batch, Extras


def stack_runs(chunks: Sequence[Chunk], outputs: bool = False) -> list[tuple[int, int, Stack]]:
    """(first row, rows, stack) for each run of chunks that have the same adapters: of their tokens, or their logits."""
    runs, row = [], 0
    for stack, group in itertools.groupby(chunks, key=lambda chunk: chunk.stack):
        rows = sum(chunk.draw is not None if outputs else len(chunk.tokens) for chunk in group)
        if stack and rows:
            runs.append((row, rows, stack))
        row += rows
    return runs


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
    def fitting(cls, chunks: Sequence[Chunk], attention_tile_rows: int, lora_tile_rows: int) -> "Shape":
        return cls(
            rows=sum(len(chunk.tokens) for chunk in chunks),
            outputs=sum(chunk.draw is not None for chunk in chunks),
            attention_tiles=sum(len(_attention_tiles(chunk, attention_tile_rows)) for chunk in chunks),
            attention_tile_rows=attention_tile_rows,
            lora_tiles=sum(ceil_div(rows, lora_tile_rows) for _, rows, _ in stack_runs(chunks)),
            lora_tile_rows=lora_tile_rows,
            head_tiles=len(chunks) if any(chunk.extras for chunk in chunks) else 0,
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

    def fill(self, chunks: Sequence[Chunk]) -> NDArray[np.int32]:
        """A token that is still on the device is written as `LAST_SAMPLED - seat`."""
        tokens: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        tiles: list[int] = []
        first_pages = list(itertools.accumulate((len(chunk.pages) for chunk in chunks), initial=0))
        for chunk, first_page in zip(chunks, first_pages, strict=False):
            for position, rows, horizon in _attention_tiles(chunk, self.attention_tile_rows):
                tiles += len(tokens) + position - chunk.start, rows, position, first_page, horizon
            tokens += [LAST_SAMPLED - chunk.seat] if chunk.tokens[0] == LAST_SAMPLED else chunk.tokens
            positions += range(chunk.start, chunk.end)
            if chunk.draw:
                outputs.append(len(tokens) - 1)

        lengths = np.array([len(chunk.tokens) for chunk in chunks], np.int32)
        pages = np.frombuffer(b"".join(chunk.pages for chunk in chunks), np.int32)
        page_numbers, places = np.divmod(np.array(positions, np.int32), PAGE_TOKENS)
        slots = pages[np.repeat(np.array(first_pages[:-1], np.int32), lengths) + page_numbers] * PAGE_TOKENS + places
        rotations = np.repeat(np.array([chunk.rope_offset for chunk in chunks], np.int32), lengths)
        rotations += np.array(positions, np.int32)
        for row, chunk in _first_rows(chunks):
            for _, item in chunk.media:
                rotations[row + item.stop - chunk.start : row + len(chunk.tokens)] -= item.shift
        lora_tiles, lora_scales = tile_tables(stack_runs(chunks), self.lora_tile_rows)
        contents: dict[str, Sequence[int] | NDArray[np.int32]] = {
            "tokens": tokens,
            "rotations": rotations,
            "slots": slots,
            "outputs": outputs,
            "attention_tiles": tiles,
            "lora_tiles": lora_tiles.ravel(),
            "lora_scales": lora_scales.ravel().view(np.int32),
            "pages": pages,
        }
        if self.head_tiles:
            head_tiles, head_scales = tile_tables(stack_runs(chunks, outputs=True), self.lora_tile_rows)
            contents |= {"head_tiles": head_tiles.ravel(), "head_scales": head_scales.ravel().view(np.int32)}
        table = np.zeros(self.size(len(pages)), np.int32)
        table[self._sections["slots"]] = NULL_PAGE * PAGE_TOKENS
        for name, values in contents.items():
            table[self._sections[name]][: len(values)] = values
        return table

    def view(self, table: Tensor, adapters: LoraTable, chunks: Sequence[Chunk] = ()) -> Batch:
        """The batch that reads whatever `table`, on the device, holds when it runs. With `chunks`, it is only theirs."""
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
