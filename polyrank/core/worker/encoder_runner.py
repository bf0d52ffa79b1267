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
        self.features: dict[bytes, list[Tensor]] = {}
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
                self.features.setdefault(key, []).append(features)
            case Project(key, modality, source, geometry, variant, stack):
                encoder = self._encoders[modality]
                features = torch.cat(self.features[source]) if isinstance(source, bytes) else encoder.on_device(source)
                adapters = self._active(stack, projector_of(modality))
                self.embeddings[key] = encoder.run_projector(features, geometry, variant, adapters)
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
        """The M-RoPE positions of the chunks' images."""
        grids = []
        for row, chunk in chunks:
            rope_offset = chunk.rope_offset
            for _, item in chunk.media:
                if not item.grid:
                    continue
                start = max(chunk.start, item.start)
                stop = min(chunk.end, item.stop)
                lines, columns = np.divmod(np.arange(start, stop) - item.start, item.grid[1])
                positions = item.start + rope_offset + np.stack([np.zeros_like(lines), lines, columns], axis=1)
                grids.append(GridRows(row + start - chunk.start, upload(positions, torch.int64, self._device)))
                rope_offset -= item.shift
        return grids

    def _active(self, stack: Stack, part: Part) -> ActiveAdapters:
        return ActiveAdapters(partial(self._pool.on_all_rows, stack), self._pool.parameters(stack, part))
