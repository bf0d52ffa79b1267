"""Tower features and embeddings on the device, and their way into a step's rows."""

from functools import partial

import torch
from torch import Tensor

from polyrank.core.scheduler.output import Drop, Encode, EncoderOp, Project, Supply
from polyrank.core.worker.batch_descriptor import grid_rotations, media_rows
from polyrank.core.worker.input_batch import PlacedChunks
from polyrank.core.worker.staging import upload
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.memory.slots import Stack
from polyrank.lora.targets import Part, projector_of, tower_of
from polyrank.models.checkpoint import LoadedModel
from polyrank.models.decoder import Workspace
from polyrank.models.encoder import ActiveAdapters


class EncoderRunner:
    def __init__(self, model: LoadedModel, pool: AdapterPool) -> None:
        self._model, self._pool = model, pool
        self._device = model.decoder.kernels.device
        self.features: dict[bytes, list[Tensor]] = {}
        self.embeddings: dict[bytes, Tensor] = {}

    def clear(self) -> None:
        self.features.clear()
        self.embeddings.clear()

    def execute(self, order: EncoderOp) -> None:
        match order:
            case Drop(key):
                self.features.pop(key, None)
                self.embeddings.pop(key, None)
            case Encode(key, modality, pieces, _, stack):
                features = self._model.encoders[modality].run_tower(pieces, self._acting(stack, tower_of(modality)))
                self.features.setdefault(key, []).append(features)
            case Project(key, modality, source, geometry, variant, stack):
                encoder = self._model.encoders[modality]
                features = torch.cat(self.features[source]) if isinstance(source, bytes) else encoder.on_device(source)
                acting = self._acting(stack, projector_of(modality))
                self.embeddings[key] = encoder.run_projector(features, geometry, variant, acting)
            case Supply(key, modality, rows):
                self.embeddings[key] = self._model.encoders[modality].on_device(rows)

    def _acting(self, stack: Stack, part: Part) -> ActiveAdapters:
        return ActiveAdapters(partial(self._pool.on_all_rows, stack), self._pool.parameters(stack, part))

    def place(self, chunks: PlacedChunks, work: Workspace) -> list[list[tuple[Tensor, Tensor]]]:
        """Put media in place of tokens: by position, never by id, as a prompt may hold the placeholder's for its own
        reasons. Returns the rows and values to add to the residual after each of the first layers."""
        decoder = self._model.decoder
        later: list[list[tuple[Tensor, Tensor]]] = []
        for key, first, places in media_rows(chunks):
            rows = upload(places, torch.int64, self._device)
            inputs, *levels = self.embeddings[key][first : first + len(rows)].split(decoder.hidden, dim=1)
            work.residual[rows] = inputs.float()
            later += [[] for _ in levels[len(later) :]]
            for additions, values in zip(later, levels, strict=False):
                additions.append((rows, values))
        return later

    def rotate(self, chunks: PlacedChunks, work: Workspace) -> None:
        """M-RoPE: a picture's rows take their rotations from their places in it."""
        rope = self._model.decoder.rope
        for row, positions in grid_rotations(chunks):
            assert rope.axes is not None
            by_column = upload(positions, torch.int64, self._device)[:, rope.axes]
            work.rotations[0, row : row + len(positions)] = rope.tables[0].gather(0, by_column)
