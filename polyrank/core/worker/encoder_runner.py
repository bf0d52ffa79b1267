"""Runs towers and projectors, keeps their outputs on the device, and hands them to the steps that need them."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.core.scheduler.output import Drop, Encode, EncoderOp, Project, Supply
from polyrank.core.worker.input_batch import PlacedChunks
from polyrank.core.worker.media_metadata import rows_of_item
from polyrank.core.worker.staging import upload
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

    def place_embeddings(self, out: Tensor, chunks: PlacedChunks) -> None:
        """Writes the chunks' embeddings to their rows of `out`. Levels that an embedding lacks are zeros."""
        for first_row, chunk in chunks:
            for key, item in chunk.media:
                rows = upload(rows_of_item(first_row, chunk, item), torch.int64, self._device)
                first = item.count_before(chunk.start)
                embeddings = self.embeddings[key][first : first + len(rows)].to(out.dtype)
                out.index_copy_(0, rows, functional.pad(embeddings, (0, out.shape[1] - embeddings.shape[1])))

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
