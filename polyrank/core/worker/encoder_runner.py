"""Runs towers and projectors, keeps their outputs on the device, and hands them to the steps that need them."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from polyrank.core.scheduler.output import Drop, Encode, EncoderOp, Project, Supply
from polyrank.core.worker.input_batch import PlacedChunks
from polyrank.core.worker.staging import upload
from polyrank.layers.batch import GridRows, MediaRows
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.memory.slots import Stack
from polyrank.lora.targets import Part, projector_of, tower_of
from polyrank.models.encoder import ActiveAdapters, Encoder


class EncoderRunner:
    """The tensors of the scheduler's encoder cache, by its keys."""

    def __init__(self, encoders: Mapping[str, Encoder], pool: AdapterPool, device: torch.device) -> None:
        self._encoders = encoders
        self._pool = pool
        self._device = device
        self.features: dict[bytes, list[Tensor]] = {}  # in as many parts as tiles: by tile, if those are of one size
        self.embeddings: dict[bytes, Tensor] = {}

    def clear(self) -> None:
        self.features.clear()
        self.embeddings.clear()

    def execute(self, op: EncoderOp) -> None:
        match op:
            case Drop(key):
                self.features.pop(key, None)
                self.embeddings.pop(key, None)
            case Encode(key, modality, tiles, _, stack):
                features = self._encoders[modality].run_tower(tiles, self._active(stack, tower_of(modality)))
                self.features.setdefault(key, []).extend(features.tensor_split(len(tiles)))
            case Project():
                self._project(op)
            case Supply(key, modality, rows):
                self.embeddings[key] = self._encoders[modality].on_device(rows)

    def media_rows(self, chunks: PlacedChunks) -> list[MediaRows]:
        """The chunks' embeddings. They are placed by position, since a prompt may hold a placeholder's id as text."""
        media = []
        for row, chunk in chunks:
            for key, positions in chunk.media:
                rows = [row + position - chunk.start for position in positions.within(chunk.start, chunk.end)]
                first = positions.count_before(chunk.start)
                embeddings = self.embeddings[key][first : first + len(rows)]
                media.append(MediaRows(upload(rows, torch.int64, self._device), embeddings))
        return media

    def grid_rows(self, chunks: PlacedChunks) -> list[GridRows]:
        """The M-RoPE positions of the chunks' images and videos."""
        grids = []
        for row, chunk in chunks:
            rope_offset = chunk.rope_offset
            for _, item in chunk.media:
                if not item.grid:
                    continue
                for run in item.grids_within(chunk.start, chunk.end):
                    start = max(chunk.start, run.start)
                    offsets = np.arange(start, min(chunk.end, run.stop)) - run.start
                    frames, lines, columns = np.unravel_index(offsets, (len(item.times), *item.grid))
                    axes = np.stack([np.take(item.times, frames), lines, columns], axis=1)
                    positions = upload(run.start + rope_offset + axes, torch.int64, self._device)
                    grids.append(GridRows(row + start - chunk.start, positions))
                    rope_offset -= item.run_shift
        return grids

    def _project(self, op: Project) -> None:
        encoder = self._encoders[op.modality]
        is_whole = len(op.tiles) == op.tile_count
        if isinstance(op.features, bytes):
            parts = self.features[op.features]
            features = torch.cat(parts if is_whole else parts[op.tiles.start : op.tiles.stop])
        else:
            features = encoder.on_device(op.features)
        adapters = self._active(op.stack, projector_of(op.modality))
        rows = encoder.run_projector(features, op.geometry, op.variant, adapters)
        if is_whole:
            self.embeddings[op.key] = rows
            return
        tile_rows = len(rows) // len(op.tiles)
        if not op.tiles.start:
            self.embeddings[op.key] = rows.new_empty(op.tile_count * tile_rows, rows.shape[1])
        self.embeddings[op.key][op.tiles.start * tile_rows : op.tiles.stop * tile_rows] = rows

    def _active(self, stack: Stack, part: Part) -> ActiveAdapters:
        return ActiveAdapters(partial(self._pool.on_all_rows, stack), self._pool.parameters(stack, part))
