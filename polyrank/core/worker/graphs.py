"""Decode steps, captured once for each batch bucket and replayed: as CUDA graphs, or as lists of CPU kernel calls.

A graph reads the step's table and the adapter pool from fixed addresses, so it holds for any requests and for adapters
loaded later. Each bucket has three: without SGMV, with it on the linear layers, and on embedding, norms and head too.
"""

import logging
from collections.abc import Callable

import torch

from polyrank.core.worker.batch_descriptor import BatchDescriptor
from polyrank.core.worker.forward_pass import ForwardPass

logger = logging.getLogger(__name__)


class DecodeGraphs:
    """The captured steps. With `may_fall_back`, a capture that fails leads to eager steps, and not to an error."""

    def __init__(self, forward: ForwardPass, max_rows: int, may_fall_back: bool = False) -> None:
        self._forward = forward
        self._kernels = forward.model.kernels
        self._max_rows = max_rows
        self._may_fall_back = may_fall_back
        self._graphs: dict[BatchDescriptor, Callable[[], None]] = {}
        self._descriptors: dict[tuple[int, bool, bool], BatchDescriptor] = {}
        self.captures = 0
        self.replays = 0
        self.fell_back = False

    def descriptor(self, rows: int, adapted: bool, embedding_head_lora: bool) -> BatchDescriptor:
        """The padded descriptor of the graph that runs such a step."""
        bucket = min(self._kernels.bucket(rows), self._max_rows)
        key = bucket, adapted, embedding_head_lora
        if key not in self._descriptors:
            self._descriptors[key] = self._forward.padded(
                bucket, self._kernels.lora_tile_rows(1), adapted, embedding_head_lora
            )
        return self._descriptors[key]

    def descriptors(self) -> list[BatchDescriptor]:
        """Those of all graphs, largest first, so that the smaller graphs reuse the memory of the larger."""
        modes = (True, True), (True, False), (False, False)
        return list(
            dict.fromkeys(self.descriptor(rows, *mode) for rows in range(self._max_rows, 0, -1) for mode in modes)
        )

    def replay(self, descriptor: BatchDescriptor) -> None:
        """Runs the step that the table now holds, and captures its graph if this is the first of its descriptor."""
        if descriptor not in self._graphs and not self.fell_back:
            self._capture(descriptor)
        if self.fell_back:
            self.run_eagerly(descriptor)
        else:
            self._graphs[descriptor]()
            self.replays += 1

    def run_eagerly(self, descriptor: BatchDescriptor) -> None:
        """Runs the step that the table now holds, launching each kernel from the host."""
        self._kernels.run(self._calls(descriptor))

    def fall_back(self, reason: str) -> None:
        """Runs every step eagerly from now on. Steps keep their padding, which other pipeline stages expect."""
        gpu = torch.cuda.get_device_name(self._kernels.device)
        logger.warning("A CUDA graph has failed the self-check on %s, so steps will run eagerly: %s", gpu, reason)
        self.fell_back = True
        self._graphs.clear()

    def close(self) -> None:
        """Lets go of the graphs and of the buffers that they use. The counts remain."""
        del self._graphs, self._forward, self._kernels

    def _capture(self, descriptor: BatchDescriptor) -> None:
        try:
            self._graphs[descriptor] = self._kernels.capture(self._calls(descriptor))
            self.captures += 1
        except RuntimeError as error:
            # Tensor-parallel ranks would lose step. If the fault is not the capture's, the eager step raises it again.
            if not self._may_fall_back or self._forward.model.all_reduce:
                raise
            self.fall_back(f"it cannot be captured: {error.__context__ or error}")

    def _calls(self, descriptor: BatchDescriptor) -> Callable[[], None]:
        return self._forward.calls(self._forward.batch(descriptor))
