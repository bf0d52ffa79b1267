"""Lays a step out as one table of int32, which with the block tables is all that its forward pass reads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyrank.core.kv_cache.groups import NULL_PAGE
from polyrank.core.scheduler.output import LAST_SAMPLED
from polyrank.core.worker import media_metadata
from polyrank.core.worker.attention_metadata import attention_tiles, sequence_spans
from polyrank.core.worker.block_tables import BlockTables
from polyrank.core.worker.input_batch import AdapterRuns, InputBatch, split_into_tiles
from polyrank.kernels.interface import MAX_STACK, PAGE_TOKENS, LoraRows, LoraTable, PagedRows, RecurrentRows, round_up
from polyrank.layers.batch import Batch, EmbeddingHeadLora, MediaRows

_Table = NDArray[np.int32]
_ATTENTION_TILE_WIDTH = 5
_SPAN_WIDTH = 4
_LORA_TILE_WIDTH = 2 + MAX_STACK


@dataclass(frozen=True, kw_only=True)
class BatchDescriptor:
    """The sizes of the table's sections, which are all that a captured step knows of it.

    It may be larger than its step. The surplus rows hold token 0 and write to the null page, and the surplus tiles are
    empty.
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
    single_row_tiles: int = 0  # the first attention tiles, which are kept for the sequences that have one row
    media: bool = False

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
            media=rows.has_media,
        )

    @cached_property
    def table_size(self) -> int:
        return max(int(section.stop) for section in self._sections.values())

    def fill(self, rows: InputBatch, block_tables: BlockTables) -> _Table:
        """Returns the table. It starts with the tokens; one that is still on the device is 0."""
        table = np.zeros(self.table_size, np.int32)
        by_row = rows.starts, rows.rope_offsets, rows.batch_slots
        if rows.decoding:
            positions, rope_offsets, batch_slots = by_row
        else:
            positions, rope_offsets, batch_slots = (values.repeat(rows.counts) for values in by_row)
            positions += np.arange(rows.tokens) - rows.first_rows.repeat(rows.counts)

        for row, chunk in rows.chunks:
            if chunk.tokens[0] != LAST_SAMPLED:
                table[row : row + len(chunk.tokens)] = chunk.tokens
        rope_rows = rope_offsets + positions
        if self.media:
            media_metadata.shift_text_after_grids(rows.chunks, rope_rows)
            self._put(table, "media flags", media_metadata.media_flags(rows.chunks, rows.tokens))
            self._put(table, "grid positions", media_metadata.grid_positions(rows.chunks, rope_rows).ravel())
        self._put(table, "positions", rope_rows)
        self._put(table, "outputs", (rows.first_rows + rows.counts - 1)[rows.sampling])

        for column, slots in enumerate(block_tables.slots(batch_slots, positions)):
            table[self._sections[f"slots {column}"]] = NULL_PAGE * PAGE_TOKENS
            self._put(table, f"slots {column}", slots)
        self._fill_attention_tiles(table, rows, block_tables.entries)
        if self.recurrent_spans:
            spans = np.stack([rows.first_rows, rows.counts, rows.batch_slots, rows.starts], axis=1)
            self._put(table, "recurrent spans", spans.ravel())
        if self.lora_tiles:
            self._fill_lora(table, "lora", rows.runs)
        if self.head_tiles:
            self._fill_lora(table, "head", rows.output_runs())
        return table

    def view(
        self,
        table: Tensor,
        block_tables: BlockTables,
        adapters: LoraTable,
        media_embeddings: Tensor | None = None,
        rows: InputBatch | None = None,
    ) -> Batch:
        """The batch that reads whatever the tensors, on the device, hold when it runs; or only these `rows`."""
        section = {name: table[place] for name, place in self._sections.items()}
        spans = sequence_spans(rows, block_tables.entries) if rows else ()
        paged = [
            PagedRows(
                slots=section[f"slots {column}"],
                tiles=section["attention tiles"].view(-1, _ATTENTION_TILE_WIDTH),
                pages=pages,
                tile_rows=self.attention_tile_rows,
                spans=spans,
                single_row_tiles=self.single_row_tiles,
            )
            for column, pages in enumerate(block_tables.pages)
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
        media = None
        if self.media and media_embeddings is not None:
            media = MediaRows(section["media flags"], media_embeddings[: self.rows])
        return Batch(
            tokens=section["tokens"],
            positions=section["positions"],
            paged=paged,
            adapters=lora_rows("lora") if self.lora_tiles else None,
            outputs=section["outputs"],
            embedding_head_lora=embedding_head_lora,
            recurrent=recurrent,
            media=media,
            grid_positions=section["grid positions"].view(-1, 3) if self.media else None,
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
            "media flags": self.rows if self.media else 0,
            "grid positions": 3 * self.rows if self.media else 0,
            "attention tiles": self.attention_tiles * _ATTENTION_TILE_WIDTH,
        }
        for column in range(self.kv_columns):
            sizes[f"slots {column}"] = self.rows
        sections = {}
        start = 0
        for name, size in sizes.items():
            sections[name] = slice(start, start + size)
            start += round_up(size, 4)  # Triton compiles again for a pointer that is not aligned to 16 bytes
        return sections

    def _put(self, table: _Table, name: str, values: NDArray[Any]) -> None:
        start = self._sections[name].start
        table[start : start + len(values)] = values

    def _fill_attention_tiles(self, table: _Table, rows: InputBatch, table_entries: int) -> None:
        tiles = attention_tiles(rows, self.attention_tile_rows)
        fields = np.empty((len(tiles.owners), _ATTENTION_TILE_WIDTH), np.int32)
        fields[:, 0] = tiles.first_rows
        fields[:, 1] = tiles.counts
        fields[:, 2] = tiles.positions
        fields[:, 3] = rows.batch_slots[tiles.owners] * table_entries
        fields[:, 4] = tiles.horizons
        section = table[self._sections["attention tiles"]].reshape(-1, _ATTENTION_TILE_WIDTH)
        if self.single_row_tiles:
            is_single = rows.counts[tiles.owners] == 1
            single = fields[is_single]
            section[: len(single)] = single
            section = section[self.single_row_tiles :]
            fields = fields[~is_single]
        section[: len(fields)] = fields

    def _fill_lora(self, table: _Table, kind: str, runs: AdapterRuns) -> None:
        owners, offsets, counts = split_into_tiles(runs.counts, self.lora_tile_rows)
        stacks = runs.stacks[owners]
        tiles = table[self._sections[f"{kind} tiles"]].reshape(-1, _LORA_TILE_WIDTH)[: len(owners)]
        tiles[:, 0] = runs.first_rows[owners] + offsets
        tiles[:, 1] = counts
        tiles[:, 2:] = stacks[:, :MAX_STACK]
        self._put(table, f"{kind} scales", stacks[:, MAX_STACK:].ravel())
