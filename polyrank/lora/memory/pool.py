"""The adapters' device memory. Its buffers are allocated once and rewritten in place, so CUDA graphs stay valid."""

import math
import struct
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import ENTRY, MAX_STACK, LoraRows, LoraTable, ceil_div
from polyrank.lora.adapter import Packed
from polyrank.lora.layout import Layout
from polyrank.lora.memory.single_copy import SingleCopy
from polyrank.lora.memory.slots import Load, Stack
from polyrank.lora.targets import Part

_COPY_BYTES = 16 << 20  # an adapter is uploaded in pieces of at most this size, or of one page
_COPIES_IN_FLIGHT = 2  # bounds the pinned memory that they take
_TWO_INTEGERS = struct.Struct("ii")


@lru_cache(maxsize=4096)
def stack_bytes(stack: Stack) -> bytes:
    """Encodes a stack as MAX_STACK slots in int32, followed by their scales in float32."""
    slots, factors = zip(*stack, *[(-1, 0.0)] * (MAX_STACK - len(stack)), strict=True)
    return array("i", slots).tobytes() + array("f", factors).tobytes()


def tile_tables(
    runs: Iterable[tuple[int, int, Stack]], tile_rows: int
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Builds `LoraRows.tiles` and `LoraRows.scales` from runs of (first row, row count, stack)."""
    tiles = bytearray()
    scales = bytearray()
    for first, count, stack in runs:
        encoded = stack_bytes(stack)
        slots = encoded[: 4 * MAX_STACK]
        factors = encoded[4 * MAX_STACK :]
        while count > 0:
            tiles += _TWO_INTEGERS.pack(first, count if count < tile_rows else tile_rows) + slots
            scales += factors
            first += tile_rows
            count -= tile_rows
    return (
        np.frombuffer(tiles, np.int32).reshape(-1, 2 + MAX_STACK),
        np.frombuffer(scales, np.float32).reshape(-1, MAX_STACK),
    )


def empty_table(
    kernels: Kernels, layout: Layout, slots: int, pages: int, max_rank: int, stored_pages: int | None = None
) -> LoraTable:
    """Allocates the buffers of a pool with this many `pages`.

    With fewer `stored_pages` the table takes less memory, but compiles the same kernels.
    """
    targets = len(layout.targets)
    return LoraTable(
        values=kernels.empty((stored_pages or pages, layout.page_size + layout.overhang), layout.dtype),
        page_size=layout.page_size,
        pages=kernels.empty((slots, min(pages, layout.most_pages(max_rank))), torch.int32),
        entries=kernels.empty((slots, targets, len(ENTRY)), torch.int64),
        scales=kernels.empty((slots, targets), torch.float32),
        max_summed_rank=MAX_STACK * max_rank,
    )


class AdapterPool:
    """The adapters on the device. With `single_copy`, which is for a CPU, it frees their copies on the host."""

    def __init__(
        self, kernels: Kernels, layout: Layout, slots: int, pages: int, max_rank: int, single_copy: bool = False
    ) -> None:
        self._kernels = kernels
        self.table = empty_table(kernels, layout, slots, pages, max_rank)
        self._single_copy = SingleCopy(self.table.values) if single_copy else None
        self._parameters: dict[int, Mapping[str, tuple[Part, int, Any]]] = {}  # by slot
        self._copier = ThreadPoolExecutor(1, thread_name_prefix="polyrank-copy")
        self._stream = torch.cuda.Stream(kernels.device) if kernels.device.type == "cuda" else None

    def load(self, load: Load) -> None:
        with self._single_copy.loading(load.packed, load.pages) if self._single_copy else nullcontext():
            self._copy(load)

    def _copy(self, load: Load) -> None:
        table = self.table
        packed = load.packed
        pages = self._upload(torch.tensor(load.pages))
        pages_per_copy = max(1, _COPY_BYTES // table.values[0].nbytes)
        in_flight: deque[torch.cuda.Event] = deque()
        for places, values in zip(pages.split(pages_per_copy), packed.pages.split(pages_per_copy), strict=True):
            if len(in_flight) == _COPIES_IN_FLIGHT:
                in_flight.popleft().synchronize()
            table.values.index_copy_(0, places, self._upload(values))
            if self._stream:
                in_flight.append(torch.cuda.current_stream(self._kernels.device).record_event())
        table.pages[load.slot, : len(pages)] = pages
        table.entries[load.slot] = self._upload(packed.entries)
        table.scales[load.slot] = self._upload(packed.scales)
        self._parameters[load.slot] = packed.parameters

    def _upload(self, values: Tensor) -> Tensor:
        """Copies to a GPU through contiguous pinned memory, which it reads without the host's help."""
        if not self._stream:
            return values
        pinned = torch.empty(values.shape, dtype=values.dtype, pin_memory=True).copy_(values)
        return pinned.to(self._kernels.device, non_blocking=True)

    def load_in_background(self, load: Load, receive: Callable[[], Packed] | None = None) -> Future[None]:
        """Copies an adapter to the device on another thread and stream.

        The copy waits for the steps launched so far, which may still read the adapter that last owned the pages.
        `receive` waits for the weights, if they are yet to come from another process.
        """
        launched = torch.cuda.current_stream(self._kernels.device).record_event() if self._stream else None

        def copy() -> None:
            ready = load.of(receive()) if receive else load
            if self._stream is None or launched is None:
                return self.load(ready)
            torch.cuda.set_device(self._stream.device)  # a new thread is on GPU 0, and would open a context there
            with torch.cuda.stream(self._stream):
                self._stream.wait_event(launched)
                self.load(ready)
            return self._stream.synchronize()

        return self._copier.submit(copy)

    def wait_for_copies(self) -> None:
        self._copier.submit(int).result()

    def vacate(self) -> None:
        """Prepares for the loss of the pool's contents. No copy may be under way."""
        self._parameters.clear()
        if self._single_copy:
            self._single_copy.restore_all()

    def close(self) -> None:
        self._copier.shutdown(cancel_futures=True)

    def parameters(self, stack: Stack, part: Part) -> dict[str, Tensor]:
        """Returns the parameters of a tower or a projector that the stack replaces."""
        table = self.table
        found = {}
        for slot, _ in stack:
            for name, (owner, offset, shape) in self._parameters[slot].items():
                if owner == part:
                    first, start = divmod(offset, table.page_size)
                    stop = start + math.prod(shape)
                    pages = table.pages[slot, first : first + ceil_div(stop, table.page_size)]
                    found[name] = table.values[pages, : table.page_size].flatten()[start:stop].view(shape)
        return found

    def on_all_rows(self, stack: Stack, rows: int) -> LoraRows | None:
        """Returns the kernel arguments that apply one stack to every row, or None if the stack is empty."""
        if not stack:
            return None
        tile_rows = self._kernels.lora_tile_rows(rows)
        tiles, scales = (self._upload(torch.from_numpy(table)) for table in tile_tables([(0, rows, stack)], tile_rows))
        return LoraRows(self.table, tiles, scales, tile_rows)
