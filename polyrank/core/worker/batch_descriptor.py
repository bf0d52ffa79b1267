"""Lays a step out as one table of int32, which is all that is uploaded for its forward pass."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyrank.core.kv_cache.groups import NULL_PAGE
from polyrank.core.scheduler.output import LAST_SAMPLED
from polyrank.core.worker.attention_metadata import attention_tiles, in_column, sequence_spans
from polyrank.core.worker.input_batch import AdapterRuns, InputBatch, Integers, split_into_tiles
from polyrank.kernels.interface import MAX_STACK, PAGE_TOKENS, LoraRows, LoraTable, PagedRows, RecurrentRows, round_up
from polyrank.layers.batch import Batch, EmbeddingHeadLora

_Table = NDArray[np.int32]
_ATTENTION_TILE_WIDTH = 5
_SPAN_WIDTH = 4
_LORA_TILE_WIDTH = 2 + MAX_STACK


@dataclass(frozen=True, kw_only=True)
class BatchDescriptor:
    """The sizes of the table's sections, which are all that a captured step knows of it.

    It may be larger than its step. The surplus rows hold token 0 and write to the null page, and the surplus tiles are
    empty. The block tables come last, and only they vary in length.
    """

    rows: int
    outputs: int
    attention_tiles: int
    attention_tile_rows: int
    lora_tiles: int
    lora_tile_rows: int
    head_tiles: int  # only a step with some has an `EmbeddingHeadLora`
    kv_columns: int
    recurrent_spans: int

    @classmethod
    def fitting(
        cls, rows: InputBatch, attention_tile_rows: int, lora_tile_rows: int, kv_columns: int, recurrent: bool = False
    ) -> "BatchDescriptor":
        return cls(
            rows=rows.tokens,
            outputs=int(rows.sampling.sum()),
            attention_tiles=len(attention_tiles(rows, attention_tile_rows).first_rows),
            attention_tile_rows=attention_tile_rows,
            lora_tiles=int((-(-rows.runs.counts // lora_tile_rows)).sum()),
            lora_tile_rows=lora_tile_rows,
            head_tiles=len(rows.counts) if rows.embedding_head_lora else 0,
            kv_columns=kv_columns,
            recurrent_spans=len(rows.counts) if recurrent else 0,
        )

    def table_size(self, pages: int) -> int:
        return int(self._sections["pages"].start) + pages

    def fill(self, rows: InputBatch) -> _Table:
        """Returns the table. It starts with the tokens; one that is still on the device is `LAST_SAMPLED - slot`."""
        table = np.zeros(self.table_size(len(rows.pages)), np.int32)
        by_row = rows.starts, rows.first_pages, rows.rope_offsets, rows.batch_slots
        if rows.decoding:
            positions, first_pages, rope_offsets, batch_slots = by_row
        else:
            positions, first_pages, rope_offsets, batch_slots = (values.repeat(rows.counts) for values in by_row)
            positions += np.arange(rows.tokens) - rows.first_rows.repeat(rows.counts)

        rope_rows = rope_offsets + positions
        self._put(table, "tokens", LAST_SAMPLED - batch_slots)
        for row, chunk in rows.chunks:
            if chunk.tokens[0] != LAST_SAMPLED:
                table[row : row + len(chunk.tokens)] = chunk.tokens
            for _, item in chunk.media:
                for run in item.grids_within(chunk.start, chunk.end):
                    rope_rows[row + run.stop - chunk.start : row + len(chunk.tokens)] -= item.run_shift
        self._put(table, "positions", rope_rows)
        self._put(table, "outputs", rows.first_rows[rows.sampling] + rows.counts[rows.sampling] - 1)

        self._fill_attention(table, rows, positions, first_pages)
        if self.recurrent_spans:
            spans = np.stack([rows.first_rows, rows.counts, rows.batch_slots, rows.starts], axis=1)
            self._put(table, "recurrent spans", spans.ravel())
        if self.lora_tiles:
            self._fill_lora(table, "lora", rows.runs)
        if self.head_tiles:
            self._fill_lora(table, "head", rows.output_runs())
        return table

    def view(self, table: Tensor, adapters: LoraTable, rows: InputBatch | None = None) -> Batch:
        """The batch that reads whatever `table`, on the device, holds when it runs; or only these `rows`."""
        section = {name: table[place] for name, place in self._sections.items()}
        paged = [
            PagedRows(
                slots=section[f"slots {column}"],
                tiles=section[f"attention tiles {column}"].view(-1, _ATTENTION_TILE_WIDTH),
                pages=section["pages"],
                tile_rows=self.attention_tile_rows,
                spans=sequence_spans(rows, column, self.kv_columns) if rows else (),
            )
            for column in range(self.kv_columns)
        ]

        def lora_rows(kind: str) -> LoraRows:
            tiles = section[f"{kind} tiles"].view(-1, _LORA_TILE_WIDTH)
            scales = section[f"{kind} scales"].view(torch.float32).view(-1, MAX_STACK)
            return LoraRows(adapters, tiles, scales, self.lora_tile_rows)

        embedding_head_lora = None
        if self.head_tiles:
            embedding_head_lora = EmbeddingHeadLora(lora_rows("lora"), lora_rows("head"), section["zeros"])
        recurrent = None
        if self.recurrent_spans:
            recurrent = RecurrentRows(section["recurrent spans"].view(-1, _SPAN_WIDTH), self.attention_tile_rows == 1)
        return Batch(
            tokens=section["tokens"],
            positions=section["positions"],
            paged=paged,
            adapters=lora_rows("lora") if self.lora_tiles else None,
            outputs=section["outputs"],
            embedding_head_lora=embedding_head_lora,
            recurrent=recurrent,
        )

    @cached_property
    def _sections(self) -> dict[str, slice]:
        sizes = {
            "tokens": self.rows,
            "positions": self.rows,
            "outputs": self.outputs,
            "lora tiles": self.lora_tiles * _LORA_TILE_WIDTH,
            "lora scales": self.lora_tiles * MAX_STACK,
            "head tiles": self.head_tiles * _LORA_TILE_WIDTH,
            "head scales": self.head_tiles * MAX_STACK,
            "zeros": self.rows if self.head_tiles else 0,
            "recurrent spans": self.recurrent_spans * _SPAN_WIDTH,
        }
        for column in range(self.kv_columns):
            sizes[f"slots {column}"] = self.rows
            sizes[f"attention tiles {column}"] = self.attention_tiles * _ATTENTION_TILE_WIDTH
        sections = {}
        start = 0
        for name, size in sizes.items():
            sections[name] = slice(start, start + size)
            start += round_up(size, 4)  # Triton compiles again for a pointer that is not aligned to 16 bytes
        sections["pages"] = slice(start, None)
        return sections

    def _put(self, table: _Table, name: str, values: NDArray[Any]) -> None:
        start = self._sections[name].start
        table[start : start + len(values)] = values

    def _fill_attention(self, table: _Table, rows: InputBatch, positions: Integers, first_pages: Integers) -> None:
        columns = self.kv_columns
        entries, offsets = np.divmod(positions, PAGE_TOKENS)
        places = first_pages + entries * columns
        tiles = attention_tiles(rows, self.attention_tile_rows)
        self._put(table, "pages", rows.pages.reshape(-1, columns).T.ravel())
        for column in range(columns):
            table[self._sections[f"slots {column}"]] = NULL_PAGE * PAGE_TOKENS
            self._put(table, f"slots {column}", rows.pages[column:][places] * PAGE_TOKENS + offsets)
            section = table[self._sections[f"attention tiles {column}"]]
            own = section.reshape(-1, _ATTENTION_TILE_WIDTH)[: len(tiles.first_rows)]
            own[:, 0] = tiles.first_rows
            own[:, 1] = tiles.counts
            own[:, 2] = tiles.positions
            own[:, 3] = in_column(rows, tiles.first_pages, column, columns)
            own[:, 4] = tiles.horizons

    def _fill_lora(self, table: _Table, kind: str, runs: AdapterRuns) -> None:
        owners, offsets, counts = split_into_tiles(runs.counts, self.lora_tile_rows)
        stacks = runs.stacks[owners]
        tiles = table[self._sections[f"{kind} tiles"]].reshape(-1, _LORA_TILE_WIDTH)[: len(owners)]
        tiles[:, 0] = runs.first_rows[owners] + offsets
        tiles[:, 1] = counts
        tiles[:, 2:] = stacks[:, :MAX_STACK]
        self._put(table, f"{kind} scales", stacks[:, MAX_STACK:].ravel())
