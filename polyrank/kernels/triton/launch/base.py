"""What all launches share: the device, its streams and graphs, and the tile choices."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels.base import Kernels
from polyrank.kernels.cuda import TOKEN_BUCKETS, GraphRecorder, decode_bucket
from polyrank.kernels.interface import LoraRows
from polyrank.kernels.scratch import SCRATCH_BYTES
from polyrank.kernels.triton.tile_tables import find_table
from polyrank.kernels.triton.tiling import Tiling

ROW_BLOCK = 1024  # the columns that a program takes of one row


class Launcher(Kernels):
    needs_warm_up = True
    processors = 1  # streaming multiprocessors; the interpreter runs one program at a time
    is_hopper = True  # the interpreter takes the tiles of an H100
    has_fp8 = True  # instructions that convert and multiply it
    scratch_bytes = SCRATCH_BYTES
    token_buckets = TOKEN_BUCKETS

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise ConfigError("On a CPU the Triton kernels run only in the interpreter: set TRITON_INTERPRET=1")
        super().__init__(device, dtype, dtype)
        self._capturing = False
        # What one launch works out for the later ones of the same `run` or graph. Outside those it is None.
        self._step_tensors: dict[Hashable, Tensor] | None = None
        self._recorder: GraphRecorder | None = None
        self._warm: set[tuple[object, ...]] = set()  # the kinds of layer that have been compiled
        self.tiling = Tiling(dtype, {})
        self._streams: Any = torch.cpu  # the same interface as torch.cuda's, with nothing behind it
        self._side: Any = torch.cpu.Stream()
        if device.type == "cuda":
            self.processors = torch.cuda.get_device_properties(device).multi_processor_count
            self.is_hopper = torch.cuda.get_device_capability(device)[0] == 9
            self.has_fp8 = torch.cuda.get_device_capability(device) >= (8, 9)
            self.tiling = Tiling(dtype, find_table(torch.cuda.get_device_name(device)))
            self._recorder = GraphRecorder(device)
            self._streams = torch.cuda
            self._side = torch.cuda.Stream(device, priority=-1)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: float) -> None:
        """Launches a Triton kernel. Every launch passes through here, so that tests can record or compile it."""
        kernel[grid](*arguments, **constants)

    def bucket(self, rows: int) -> int:
        return decode_bucket(rows)

    def run(self, calls: Callable[[], None]) -> None:
        self._step_tensors = {}
        try:
            calls()
        finally:
            self._step_tensors = None

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        self._capturing = True
        try:
            return self.record(partial(self.run, calls))
        finally:
            self._capturing = False

    def forget_captures(self) -> None:
        if self._recorder:
            self._recorder.start_new_pool()

    def record(self, calls: Callable[[], None]) -> Callable[[], None]:
        return self._recorder.record(calls) if self._recorder else calls

    def _in_parallel(self, main: Callable[[], None], side: Callable[[], None]) -> None:
        """Runs two independent groups of launches. In a graph, `side` runs on a stream of its own.

        Outside a graph, forking the stream would cost the host too much.

        `side` must allocate nothing. It is joined before anything is freed, so the allocator need not know its stream.
        """
        if not self._capturing:
            main()
            side()
            return
        main_stream = self._streams.current_stream(self.device)
        self._side.wait_stream(main_stream)
        with self._streams.stream(self._side):
            side()
        main()
        main_stream.wait_stream(self._side)

    def _scratch(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def _adapter_arguments(self, rows: LoraRows, target: int) -> tuple[tuple[Tensor, ...], dict[str, int]]:
        """Returns the arguments and constants of every kernel that reads adapters."""
        table = rows.table
        constants = {
            "TARGETS": table.entries.shape[1],
            "SLOT_PAGES": table.pages.shape[1],
            "PAGE_SIZE": table.page_size,
            "PAGE_STRIDE": table.values.shape[1],
            "ROWS": rows.tile_rows,
        }
        if self.dtype == torch.float32:
            constants["maxnreg"] = 255  # left to itself, the assembler spills to stay within a smaller budget
        return (table.values, table.pages, table.entries[0, target:]), constants
