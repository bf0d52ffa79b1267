"""Manages graph captures and cached memory, which CUDA keeps for a whole process and engines therefore share."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from polyrank.kernels.interface import power_of_two, round_up

# The sizes at which steps with prompt tokens are captured.
# Padding costs little while the weights' bytes bound a step, up to about 256 rows. Beyond, it adds under 25%.
TOKEN_BUCKETS = (16, *range(32, 256, 32), *range(256, 512, 64), *range(512, 1024 + 1, 128))

# Held during a capture, and while memory goes back to the driver, which would invalidate another thread's capture.
_lock = threading.RLock()
_engines = 0


def decode_bucket(rows: int) -> int:
    """The size at which a decode step of `rows` rows is captured."""
    if rows <= 8:
        return power_of_two(rows)
    return round_up(rows, 8 if rows <= 64 else 16)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses garbage collection. It could destroy old graphs, which CUDA forbids on a thread that is capturing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphRecorder:
    """Captures CUDA graphs that share one pool of scratch memory, and so must not run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # torch's own would be on whichever device captured first

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        calls()  # compiles the kernels and creates cuBLAS's handle; neither may happen during capture
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        own_stream = torch.cuda.current_stream()
        with _lock, _collector_paused():
            try:
                with capturing:
                    calls()
            except RuntimeError:
                self._abandon_capture(own_stream)
                raise
        return graph.replay

    def start_new_pool(self) -> None:
        """For after all graphs have been dropped: torch cannot capture into a pool that has lost its last graph."""
        self._pool = torch.cuda.graph_pool_handle()

    def _abandon_capture(self, own_stream: torch.cuda.Stream) -> None:
        """Cleans up after CUDA refuses a capture: torch would stay on its stream and keep allocating from its pool."""
        torch.cuda.set_stream(own_stream)
        with suppress(RuntimeError):  # raised if the capture did end, and the calls themselves failed
            torch._C._cuda_endAllocateToPool(self._stream.device_index, self._pool)
            torch._C._cuda_releasePool(self._stream.device_index, self._pool)


def cache_one_block(device: torch.device, size: int) -> None:
    """Leaves a free block in torch's cache, from which tensors of any smaller size are then cut.

    Otherwise each tensor that is larger than all before it gets a new block from the driver, and torch keeps them all.
    """
    torch.empty(size, dtype=torch.uint8, device=device)


def release_cached_memory() -> None:
    """Gives the driver all the device memory that torch holds and nothing uses."""
    with _lock:
        gc.collect()
        torch.cuda.empty_cache()


def release_idle_memory() -> None:
    """The same for an engine that has dropped its graphs, and with cuBLAS's workspaces if no other engine runs."""
    with _lock:
        if _engines <= 1:
            torch._C._cuda_clearCublasWorkspaces()
        release_cached_memory()


@contextmanager
def engine_memory() -> Iterator[None]:
    """Surrounds an engine's life. At its end, whatever the engine has let go of returns to the driver."""
    global _engines
    with _lock:
        _engines += 1
    try:
        release_cached_memory()  # of an engine that failed to start, and whose exception kept it until now
        yield
    finally:
        with _lock:
            _engines -= 1
            if not _engines:  # torch can only drop them all, and another engine's graphs would still use theirs
                torch._C._cuda_clearCublasWorkspaces()
            release_cached_memory()
