"""Finds the compiled kernels for this processor and hands them lists of calls."""

import ctypes
import enum
import importlib.util
import os
import struct
from functools import cache

import torch
from torch import Tensor

from polyrank.errors import ConfigError

INSTRUCTION_SETS = ("avx512_bf16", "avx512", "avx2", "portable")  # fastest first

# These mirror csrc/library.cpp.
Op = enum.IntEnum(
    "Op", "EMBED GATHER LINEAR LORA ADAPT_EMBEDDING ADAPT_HEAD ADD_NORM GATE ROTATE_AND_STORE ATTENTION", start=0
)
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_CALL_BYTES = 24 * 8

Field = Tensor | int | float | None


def _path(instruction_set: str) -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._{instruction_set}")
    return spec.origin if spec else None


@cache
def load(instruction_set: str) -> ctypes.CDLL:
    path = _path(instruction_set)
    if path is None:
        raise ConfigError(f"The {instruction_set} kernels were not built")
    library = ctypes.CDLL(path)
    library.polyrank_panel.restype = ctypes.c_int64
    library.polyrank_supports.argtypes = [ctypes.c_char_p]
    library.polyrank_supports.restype = ctypes.c_bool
    library.polyrank_run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64]
    library.polyrank_run.restype = ctypes.c_int32
    return library


def usable_instruction_sets() -> list[str]:
    """Those that were built and that this processor has, fastest first."""
    if _path("portable") is None:
        return []
    return [name for name in INSTRUCTION_SETS if _path(name) and load("portable").polyrank_supports(name.encode())]


def best_instruction_set() -> str | None:
    usable = usable_instruction_sets()
    wanted = os.environ.get("POLYRANK_CPU_ISA")
    if wanted and wanted not in usable:
        raise ConfigError(f"POLYRANK_CPU_ISA is {wanted!r}, but this machine can run: {', '.join(usable) or 'none'}")
    return wanted or next(iter(usable), None)


@cache
def _parallel_for() -> ctypes.c_void_p:
    """torch's thread pool, through its stable C interface. A pool of our own would fight it for the cores."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)


class CallList:
    """Kernel calls with their arguments frozen, as in a CUDA graph. Running it is one native call, without the GIL."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._library = library
        self._type = _TYPES.index(dtype)
        self._calls: list[bytes] = []
        self._tensors: list[Tensor] = []  # keeps the addresses valid

    def add(self, op: Op, *fields: Field) -> None:
        """`fields` are those of the op's struct, in order."""
        layout = "q"
        values: list[float] = [op]
        for field in fields:
            layout += "d" if type(field) is float else "q"
            if field is None or isinstance(field, (int, float)):
                values.append(field or 0)
            else:
                self._tensors.append(field)
                values.append(field.data_ptr())
        self._calls.append(struct.pack(layout, *values).ljust(_CALL_BYTES, b"\0"))

    def __call__(self) -> None:
        calls = b"".join(self._calls)
        if self._library.polyrank_run(calls, len(self._calls), self._type, _parallel_for(), torch.get_num_threads()):
            raise MemoryError("The CPU kernels could not get their scratch memory or their threads")
