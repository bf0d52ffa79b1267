"""The tensors that pass between ranks, through torch.distributed: NCCL on GPUs, gloo on CPUs.

The groups are the engine's own, so a program may have several engines, or a default group for its training.
"""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from polyrank.models.placement import Placement

_dist: Any = torch.distributed  # its stubs leave out most of a group's methods
_MEETING = timedelta(minutes=2)
_NEVER = timedelta(days=7)  # a stall is the watchdog's business, and a rank that dies closes its connections


def _group(store: Any, name: str, rank: int, size: int, device: torch.device) -> Any:
    store = _dist.PrefixStore(name, store)
    if device.type == "cuda":
        return _dist.ProcessGroupNCCL(store, rank, size, _dist.ProcessGroupNCCL.Options())
    options = _dist.ProcessGroupGloo._Options()
    options._devices = [_dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout, options._threads = _MEETING, 1
    return _dist.ProcessGroupGloo(store, rank, size, options)


class ProcessGroups:
    """All ranks make theirs at once, and find each other through the file `meeting`.

    Each pair of neighbouring stages has a group of its own, or NCCL would queue a rank's receiving behind its sending.
    """

    def __init__(self, placement: Placement, device: torch.device, meeting: str) -> None:
        store, stage, part = _dist.FileStore(meeting, -1), placement.stage, placement.tp_rank
        self._on_gpu, self._part = device.type == "cuda", part
        self._parts: Any = placement.tp_size > 1 and _group(store, f"stage {stage}", part, placement.tp_size, device)
        self._before: Any = not placement.first and _group(store, f"part {part} into {stage}", 1, 2, device)
        self._after: Any = not placement.last and _group(store, f"part {part} into {stage + 1}", 0, 2, device)
        self._sending: Any = None
        self._sum, self._broadcast, self._gather = (
            _dist.AllreduceOptions(),
            _dist.BroadcastOptions(),
            _dist.GatherOptions(),
        )
        for options in self._sum, self._broadcast, self._gather:
            options.timeout = _NEVER

    def all_reduce(self, tensor: Tensor) -> None:
        """In place, over the parts of the stage."""
        self._parts.allreduce([tensor], self._sum).wait()

    def broadcast(self, tensor: Tensor) -> None:
        """From the first part to the others."""
        self._parts.broadcast([tensor], self._broadcast).wait()

    def gather(self, own: Tensor, into: Iterable[Tensor]) -> None:
        """To the first part."""
        self._parts.gather([] if self._part else [list(into)], [own], self._gather).wait()

    def send(self, tensor: Tensor) -> None:
        """To the next stage. A copy is sent, so that this stage can start on the next step meanwhile."""
        if self._sending:
            self._wait(self._sending)
        self._sending = self._after.send([tensor.clone()], 1, 0)

    def receive(self, tensor: Tensor) -> None:
        self._wait(self._before.recv([tensor], 0, 0))

    def abort(self) -> None:
        """From any thread. Unlike gloo, NCCL does not notice that a peer has gone."""
        for group in filter(None, (self._parts, self._before, self._after)) if self._on_gpu else ():
            group.abort()

    def _wait(self, work: Any) -> None:
        """On a GPU the stream waits. A time limit would make the host wait as well."""
        work.wait(*() if self._on_gpu else (_NEVER,))
