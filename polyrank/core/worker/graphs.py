"""Decode steps, captured once for each batch bucket and replayed: as CUDA graphs, or as lists of CPU kernel calls.

A graph reads the step's table and the adapter pool from fixed addresses, so it holds for any requests and for adapters
loaded later. Each bucket has three: without SGMV, with it on the linear layers, and on embedding, norms and head too.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from polyrank.core.worker.batch_descriptor import BatchDescriptor
from polyrank.kernels.interface import LoraTable
from polyrank.models.decoder import Decoder, Workspace

logger = logging.getLogger(__name__)


class DecodeGraphs:
    """The captured steps. With `may_fall_back`, a capture that fails leads to eager steps, and not to an error."""

    def __init__(
        self,
        decoder: Decoder,
        work: Workspace,
        kv: Tensor,
        table: Tensor,
        adapters: LoraTable,
        most_rows: int,
        may_fall_back: bool = False,
    ) -> None:
        self._may_fall_back = may_fall_back
        self._decoder, self._work, self._kv, self._table, self._adapters = decoder, work, kv, table, adapters
        self._most_rows = most_rows
        self._graphs: dict[BatchDescriptor, Callable[[], None]] = {}
        self._shapes: dict[
            BatchDescriptor, BatchDescriptor
        ] = {}  # one of each, since a shape keeps its sections once it has found them
        self.captures = 0
        self.replays = 0
        self.fell_back = False

    def shape(self, rows: int, adapted: bool, extras: bool) -> BatchDescriptor:
        kernels = self._decoder.kernels
        rows = min(kernels.bucket(rows), self._most_rows)
        shape = BatchDescriptor(
            rows, rows, rows, 1, rows if adapted else 0, kernels.lora_tile_rows(1), rows if extras else 0
        )
        return self._shapes.setdefault(shape, shape)

    def shapes(self) -> list[BatchDescriptor]:
        """All of them, largest first, so that the smaller graphs reuse the memory of the larger."""
        sizes, kinds = range(self._most_rows, 0, -1), ((True, True), (True, False), (False, False))
        return list(dict.fromkeys(self.shape(rows, *kind) for rows in sizes for kind in kinds))

    def replay(self, shape: BatchDescriptor) -> None:
        """Run the step that the table now holds, capturing its graph if this is the first of its shape."""
        if shape not in self._graphs and not self.fell_back:
            self._capture(shape)
        if self.fell_back:
            self.run_eagerly(shape)
        else:
            self._graphs[shape]()
            self.replays += 1

    def _capture(self, shape: BatchDescriptor) -> None:
        try:
            self._graphs[shape] = self._decoder.kernels.capture(self._step(shape))
            self.captures += 1
        except RuntimeError as error:
            # Tensor-parallel ranks would lose step. If the fault is not the capture's, the eager step raises it again.
            if not self._may_fall_back or self._decoder.all_reduce:
                raise
            self.fall_back(f"it cannot be captured: {error.__context__ or error}")

    def run_eagerly(self, shape: BatchDescriptor) -> None:
        """Run the step that the table now holds, launching each kernel from the host."""
        self._decoder.kernels.run(self._step(shape))

    def fall_back(self, reason: str) -> None:
        """Run every step eagerly from now on. Steps keep their padded shapes, which other pipeline stages expect."""
        gpu = torch.cuda.get_device_name(self._decoder.kernels.device)
        logger.warning("A CUDA graph has failed the self-check on %s, so steps will run eagerly: %s", gpu, reason)
        self.fell_back = True
        self._graphs.clear()

    def close(self) -> None:
        """Let go of the graphs and of the buffers that they use. The counts remain."""
        del self._graphs, self._decoder, self._work, self._kv, self._table, self._adapters

    def _step(self, shape: BatchDescriptor) -> Callable[[], None]:
        batch = shape.view(self._table, self._adapters)
        work = self._work.first(shape.rows, shape.outputs)
        decoder = self._decoder
        kv = self._kv

        def calls() -> None:
            decoder.embed(batch, work)
            decoder.forward(batch, work, kv)

        return calls
