"""Steps that are captured once for each bucket of sizes, and replayed: as CUDA graphs, or as lists of CPU kernel calls.

A graph reads the step's table, the block tables and the adapter pool from fixed addresses, so it holds for any requests
and for adapters loaded later. A decode step has one row for each sequence or draft token. Any other step is mixed, and
has a graph if the back end has `token_buckets`. Each bucket has three graphs: without SGMV, with it on the linear
layers, and on embedding, norms and head too.
"""

import bisect
import itertools
import logging
from collections.abc import Callable

import torch

from polyrank.core.worker.attention_metadata import long_runs
from polyrank.core.worker.batch_descriptor import BatchDescriptor
from polyrank.core.worker.forward_pass import MOST_LONG_RUNS, ForwardPass
from polyrank.core.worker.input_batch import InputBatch

logger = logging.getLogger(__name__)

_MODES = (True, True), (True, False), (False, False)  # `adapted` and `embedding_head_lora`


class StepGraphs:
    """The captured steps. With `may_fall_back`, a capture that fails leads to eager steps, and not to an error."""

    def __init__(self, forward: ForwardPass, may_fall_back: bool = False) -> None:
        self._forward = forward
        self._kernels = forward.model.kernels
        self._token_buckets = sorted({min(bucket, forward.max_rows) for bucket in self._kernels.token_buckets})
        self._may_fall_back = may_fall_back
        self._graphs: dict[BatchDescriptor, Callable[[], None]] = {}
        self._descriptors: dict[tuple[int, bool, bool, bool], BatchDescriptor] = {}
        self.captures = 0
        self.replays = 0
        self.fell_back = False

    def descriptor(self, rows: InputBatch) -> BatchDescriptor | None:
        """The padded descriptor of the graph that runs these rows, if one does. Every rank chooses the same bucket."""
        mode = len(rows.runs.counts) > 0, rows.embedding_head_lora
        if rows.decoding:
            return self._padded(self._decode_bucket(rows.tokens), False, *mode) if rows.tokens else None
        index = bisect.bisect_left(self._token_buckets, rows.tokens)
        if index == len(self._token_buckets) or long_runs(rows) > MOST_LONG_RUNS:
            return None
        return self._padded(self._token_buckets[index], True, *mode)

    def capture_all(self) -> None:
        """Captures every graph on padding, largest first, so that the smaller graphs reuse the memory of the larger."""
        buckets = {(self._decode_bucket(rows), False) for rows in range(1, self._forward.max_outputs + 1)}
        buckets |= {(tokens, True) for tokens in self._token_buckets}
        for bucket, mode in itertools.product(sorted(buckets, reverse=True), _MODES):
            descriptor = self._padded(*bucket, *mode)
            self._forward.upload(descriptor, InputBatch([]))
            self._capture(descriptor)
            if self.fell_back:
                return
            if self._kernels.device.type == "cuda":  # its first launch copies a graph to the device
                self._graphs[descriptor]()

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

    def drop_all(self) -> None:
        """Frees the graphs, whose addresses are about to change. They did capture, so a later failure is an error."""
        self._graphs.clear()
        self._may_fall_back = False
        self._kernels.forget_captures()

    def close(self) -> None:
        """Lets go of the graphs and of the buffers that they use. The counts remain."""
        del self._graphs, self._forward, self._kernels

    def _decode_bucket(self, rows: int) -> int:
        return min(self._kernels.bucket(rows), self._forward.max_outputs)

    def _padded(self, rows: int, mixed: bool, adapted: bool, embedding_head_lora: bool) -> BatchDescriptor:
        key = rows, mixed, adapted, embedding_head_lora
        if key not in self._descriptors:
            if mixed:
                descriptor = self._forward.padded_mixed(rows, adapted, embedding_head_lora)
            else:
                descriptor = self._forward.padded(rows, self._kernels.lora_tile_rows(1), adapted, embedding_head_lora)
            self._descriptors[key] = descriptor
        return self._descriptors[key]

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
