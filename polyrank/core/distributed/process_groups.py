"""Passes tensors between ranks, through torch.distributed: NCCL on GPUs, gloo on CPUs.

The groups are the engine's own, so a program may have several engines, or a default group for its training.
"""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from polyrank.models.placement import Placement

_dist: Any = torch.distributed  # its stubs leave out most of a group's methods
_RENDEZVOUS_TIMEOUT = timedelta(minutes=2)
_NEVER = timedelta(days=7)  # the watchdog reports stalls, and a rank that dies closes its connections


def _group(store: Any, name: str, rank: int, size: int, device: torch.device) -> Any:
    store = _dist.PrefixStore(name, store)
    if device.type == "cuda":
        return _dist.ProcessGroupNCCL(store, rank, size, _dist.ProcessGroupNCCL.Options())
    options = _dist.ProcessGroupGloo._Options()
    options._devices = [_dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = _RENDEZVOUS_TIMEOUT
    options._threads = 1
    return _dist.ProcessGroupGloo(store, rank, size, options)


class ProcessGroups:
    """One rank's process groups: with the other TP ranks of its stage, and with the stages before and after it.

    All ranks create theirs at once, and find each other through the file `rendezvous`.

    Each pair of neighbouring stages has a group of its own, or NCCL would queue a rank's receiving behind its sending.
    """

    def __init__(self, placement: Placement, device: torch.device, rendezvous: str) -> None:
        store = _dist.FileStore(rendezvous, -1)
        stage = placement.stage
        tp_rank = placement.tp_rank
        self._on_gpu = device.type == "cuda"
        self._tp_rank = tp_rank
        self._tp_group: Any = None
        self._previous_stage: Any = None
        self._next_stage: Any = None
        if placement.tp_size > 1:
            self._tp_group = _group(store, f"stage {stage}", tp_rank, placement.tp_size, device)
        if not placement.first:
            self._previous_stage = _group(store, f"TP rank {tp_rank} into {stage}", 1, 2, device)
        if not placement.last:
            self._next_stage = _group(store, f"TP rank {tp_rank} into {stage + 1}", 0, 2, device)
        self._sending: Any = None
        self._all_reduce_options = _dist.AllreduceOptions()
        self._broadcast_options = _dist.BroadcastOptions()
        self._gather_options = _dist.GatherOptions()
        for options in self._all_reduce_options, self._broadcast_options, self._gather_options:
            options.timeout = _NEVER

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums the tensor in place over the TP ranks of the stage."""
        self._tp_group.allreduce([tensor], self._all_reduce_options).wait()

    def broadcast(self, tensor: Tensor) -> None:
        """Copies the tensor from the first TP rank to the others."""
        self._tp_group.broadcast([tensor], self._broadcast_options).wait()

    def gather(self, own: Tensor, into: Iterable[Tensor]) -> None:
        """Collects each TP rank's `own` in `into` on the first TP rank."""
        outputs = [list(into)] if self._tp_rank == 0 else []
        self._tp_group.gather(outputs, [own], self._gather_options).wait()

    def send(self, tensor: Tensor) -> None:
        """Sends a copy of the tensor to the next stage, so that this stage can start on the next step meanwhile."""
        if self._sending:
            self._wait(self._sending)
        self._sending = self._next_stage.send([tensor.clone()], 1, 0)

    def receive(self, tensor: Tensor) -> None:
        self._wait(self._previous_stage.recv([tensor], 0, 0))

    def abort(self) -> None:
        """Aborts the NCCL groups, from any thread. Unlike gloo, NCCL does not notice that a peer has gone."""
        if not self._on_gpu:
            return
        for group in self._tp_group, self._previous_stage, self._next_stage:
            if group:
                group.abort()

    def _wait(self, work: Any) -> None:
        """Waits for a send or a receive. On a GPU only the stream waits; a timeout would make the host wait as well."""
        if self._on_gpu:
            work.wait()
        else:
            work.wait(_NEVER)
