"""Turns a step's rows into the one table of integers that is uploaded for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyrank.core.kv_cache.radix import NULL_PAGE
from polyrank.core.scheduler.output import LAST_SAMPLED
from polyrank.core.worker.input_batch import InputBatch, Integers, PlacedChunks, cut
from polyrank.kernels.interface import MAX_STACK, PAGE_TOKENS, LoraRows, LoraTable, PagedRows, round_up
from polyrank.models.decoder import Batch, EmbeddingHeadLora


def media_rows(chunks: PlacedChunks) -> Iterator[tuple[bytes, int, list[int]]]:
    """For each item in the chunks: its key, the first of its embeddings that they need, and the rows for them."""
    for row, chunk in chunks:
        for key, positions in chunk.media:
            rows = [row + position - chunk.start for position in positions.within(chunk.start, chunk.end)]
            yield key, positions.count_before(chunk.start), rows


def grid_rotations(chunks: PlacedChunks) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """M-RoPE. For each picture in the chunks: its first row there, and its rows' time, line and column, [rows, 3]."""
    for row, chunk in chunks:
        offset = chunk.rope_offset
        for _, positions in chunk.media:
            if positions.grid:
                start, stop = max(chunk.start, positions.start), min(chunk.end, positions.stop)
                lines, columns = np.divmod(np.arange(start, stop) - positions.start, positions.grid[1])
                yield row + start - chunk.start, positions.start + offset + np.stack([0 * lines, lines, columns], 1)
                offset -= positions.shift


def _blocks(chunks: PlacedChunks) -> list[range]:
    """The rows that attend to each other both ways."""
    return [
        range(row + block.start - chunk.start, row + block.stop - chunk.start)
        for row, chunk in chunks
        for _, positions in chunk.media
        for block in positions.blocks
        if chunk.start <= block.start < chunk.end
    ]


def _spans(rows: InputBatch) -> list[tuple[int, int, int, int]]:
    if _blocks(rows.chunks):
        return []
    columns = rows.first_rows, rows.counts, rows.starts, rows.first_pages
    return list(zip(*(each.tolist() for each in columns), strict=True))


def _attention_tiles(rows: InputBatch, height: int) -> tuple[Integers | int, ...]:
    """Their first rows, rows, positions, first pages and horizons. No tile crosses the edge of a block."""
    if rows.decoding:
        return rows.first_rows, rows.counts, rows.starts, rows.first_pages, 0
    firsts, blocks = rows.first_rows, _blocks(rows.chunks)
    if blocks:
        firsts = np.union1d(firsts, [edge for block in blocks for edge in (block.start, block.stop)])
    spans, offsets, counts = cut(np.append(firsts[1:], rows.tokens) - firsts, height)
    tops = firsts[spans] + offsets
    owners = rows.first_rows.searchsorted(tops, "right") - 1
    shifts, horizons = (rows.starts - rows.first_rows)[owners], np.zeros_like(tops)
    for block in blocks:
        within = (block.start <= tops) & (tops < block.stop)
        horizons[within] = block.stop + shifts[within]
    return tops, counts, tops + shifts, rows.first_pages[owners], horizons


@dataclass(frozen=True)
class BatchDescriptor:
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
    head_tiles: int = 0  # only a step with some has `EmbeddingHeadLora`

    @classmethod
    def fitting(cls, rows: InputBatch, attention_tile_rows: int, lora_tile_rows: int) -> "BatchDescriptor":
        return cls(
            rows=rows.tokens,
            outputs=int(rows.drawing.sum()),
            attention_tiles=np.size(_attention_tiles(rows, attention_tile_rows)[0]),
            attention_tile_rows=attention_tile_rows,
            lora_tiles=int((-(-rows.runs.counts // lora_tile_rows)).sum()),
            lora_tile_rows=lora_tile_rows,
            head_tiles=len(rows.counts) if rows.extras else 0,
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

    def fill(self, rows: InputBatch) -> NDArray[np.int32]:
        """Tokens come first. One that is still on the device is written as `LAST_SAMPLED - seat`."""
        table, sections = np.zeros(self.size(len(rows.pages)), np.int32), self._sections
        table[sections["slots"]] = NULL_PAGE * PAGE_TOKENS

        def put(name: str, values: NDArray[Any]) -> None:
            start = sections[name].start
            table[start : start + len(values)] = values

        by_row = rows.starts, rows.first_pages, rows.rope_offsets, rows.batch_slots
        if rows.decoding:
            positions, first_pages, rotations, batch_slots = by_row
        else:
            positions, first_pages, rotations, batch_slots = (each.repeat(rows.counts) for each in by_row)
            positions += np.arange(rows.tokens) - rows.first_rows.repeat(rows.counts)
        rotations, (pages, places) = rotations + positions, np.divmod(positions, PAGE_TOKENS)
        put("tokens", LAST_SAMPLED - batch_slots)
        for row, chunk in rows.chunks:
            if chunk.tokens[0] != LAST_SAMPLED:
                table[row : row + len(chunk.tokens)] = chunk.tokens
            for _, item in chunk.media:
                rotations[row + item.stop - chunk.start : row + len(chunk.tokens)] -= item.shift
        put("rotations", rotations)
        put("slots", rows.pages[first_pages + pages] * PAGE_TOKENS + places)
        put("outputs", rows.first_rows[rows.drawing] + rows.counts[rows.drawing] - 1)
        put("pages", rows.pages)

        fields = _attention_tiles(rows, self.attention_tile_rows)
        tiles = table[sections["attention_tiles"]].reshape(-1, 5)[: np.size(fields[0])]
        for column, values in enumerate(fields):
            tiles[:, column] = values
        for kind in ("lora",) * bool(self.lora_tiles) + ("head",) * bool(self.head_tiles):
            runs = rows.runs if kind == "lora" else rows.output_runs()
            owners, offsets, counts = cut(runs.counts, self.lora_tile_rows)
            tiles, stacks = table[sections[f"{kind}_tiles"]].reshape(-1, 2 + MAX_STACK), runs.stacks[owners]
            tiles = tiles[: len(owners)]
            tiles[:, 0], tiles[:, 1], tiles[:, 2:] = runs.first_rows[owners] + offsets, counts, stacks[:, :MAX_STACK]
            put(f"{kind}_scales", stacks[:, MAX_STACK:].ravel())
        return table

    def view(self, table: Tensor, adapters: LoraTable, only: InputBatch | None = None) -> Batch:
        """The batch that reads whatever `table`, on the device, holds when it runs; or `only` these rows."""
        part = {name: table[section] for name, section in self._sections.items()}
        tiles, spans = part["attention_tiles"].view(-1, 5), _spans(only) if only else []
        paged = PagedRows(part["slots"], tiles, part["pages"], self.attention_tile_rows, spans)

        def rows(kind: str) -> LoraRows:
            tiles, scales = part[f"{kind}_tiles"], part[f"{kind}_scales"].view(torch.float32)
            return LoraRows(adapters, tiles.view(-1, 2 + MAX_STACK), scales.view(-1, MAX_STACK), self.lora_tile_rows)

        extras = EmbeddingHeadLora(rows("lora"), rows("head"), part["zeros"]) if self.head_tiles else None
        return Batch(
            part["tokens"], part["rotations"], paged, rows("lora") if self.lora_tiles else None, part["outputs"], extras
        )
