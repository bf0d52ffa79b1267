"""Gives a sleeping engine's memory back to the system, and takes it again.

The tensors stay, and so does every view of them. On a GPU their storages shrink to nothing, and come back at other
addresses. On a CPU the caches' pages leave resident memory, and the weights are where they would go anyway.
"""

import gc
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from polyrank.core.worker import host_limits
from polyrank.errors import UnavailableError
from polyrank.kernels.cuda import release_idle_memory
from polyrank.kernels.host_memory import release_pages

WEIGHTS = "weights"
KV_CACHE = "kv_cache"
_CONTAINERS = dict, list, tuple, set, frozenset, partial, types.MethodType, types.CellType


def _tensors_within(owners: Iterable[object]) -> Iterator[Tensor]:
    """Finds the tensors that these objects hold, at any depth, so that a model family need not list its own.

    It does not enter classes, modules, loggers, threads and the like, through which the whole process is in reach.
    """
    pending: list[Any] = list(owners)
    seen: dict[int, object] = {}
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, (type, types.ModuleType)):
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, types.FunctionType):
            pending += value.__closure__ or ()
        elif isinstance(value, _CONTAINERS) or type(value).__module__.split(".")[0] not in sys.stdlib_module_names:
            pending += gc.get_referents(value)


def _gpu_storages(tensors: Iterable[Tensor]) -> dict[int, UntypedStorage]:
    """The distinct storages that take GPU memory now, by address."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cuda)
    return {storage.data_ptr(): storage for storage in storages if storage.nbytes()}


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class ReleasedMemory:
    """What one rank has given up. Both methods may be repeated, and go on from where a failed call has stopped."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._weights: list[tuple[UntypedStorage, Tensor]] = []  # each with its bytes on the host
        self._caches: list[tuple[UntypedStorage, int]] = []  # each with its size

    def release(self, owners: Iterable[object], caches: Iterable[Tensor]) -> None:
        """Frees `caches`, whose contents are lost. Every other GPU tensor of `owners` moves to host memory."""
        if self._device.type == "cpu":
            for cache in caches:
                release_pages(cache.data_ptr(), cache.nbytes)
            return
        try:
            for storage in _gpu_storages(caches).values():
                self._caches.append((storage, storage.nbytes()))
                storage.resize_(0)
            self._move_to_host(list(_gpu_storages(_tensors_within(owners)).values()))
        finally:
            release_idle_memory()

    def restore(self, parts: Collection[str]) -> None:
        """Takes back `WEIGHTS`, `KV_CACHE` or both. The caches come back as zeros."""
        while WEIGHTS in parts and self._weights:
            storage, saved = self._weights[-1]
            storage.resize_(len(saved))
            _bytes_of(storage).copy_(saved)
            self._weights.pop()
        while KV_CACHE in parts and self._caches:
            storage, size = self._caches[-1]
            storage.resize_(size)
            _bytes_of(storage).zero_()
            self._caches.pop()

    def _move_to_host(self, storages: list[UntypedStorage]) -> None:
        needed = sum(storage.nbytes() for storage in storages)
        free = host_limits.free_bytes()
        if needed > free:
            raise UnavailableError(
                f"The caches are freed, but the weights stay on {self._device}: "
                f"they take {needed:,} bytes, and the host has {free:,} free"
            )
        for storage in storages:
            self._weights.append((storage, _bytes_of(storage).cpu()))
            storage.resize_(0)
