"""Finds the compiled kernels for this processor and hands them lists of calls."""

import ctypes
import enum
import importlib.util
import os
import struct
from functools import cache
from typing import Any

import torch
from torch import Tensor

from polyrank import tracing
from polyrank.errors import ConfigError

INSTRUCTION_SETS = ("amx", "avx512_bf16", "avx512", "avx2", "portable")  # fastest first
_ONLY_FOR_BFLOAT16 = ("amx", "avx512_bf16")

# These mirror csrc/library.cpp.
Op = enum.IntEnum(
    "Op",
    "EMBED GATHER LINEAR ADAPTED_LINEAR GATED_LINEAR LORA ADAPT_EMBEDDING ADAPT_HEAD ADD_NORM GATE "
    "ROTATE_AND_STORE ATTENTION NORMALISE SELECT_COLUMNS ROUTE EXPERTS CONVOLVE DELTA_RULE DRAW PROBE_MEMORY "
    "PROBE_ARITHMETIC",
    start=0,
)
_NAMES = [op.name.lower() for op in Op]
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_CALL_BYTES = 56 * 8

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
    library.polyrank_pairs_codes.argtypes = [ctypes.c_int64]
    library.polyrank_pairs_codes.restype = ctypes.c_bool
    library.polyrank_has_vnni.restype = ctypes.c_bool
    number = ctypes.c_int64
    address = ctypes.c_void_p
    library.polyrank_run.argtypes = [ctypes.c_char_p, number, number, address, number, address]
    library.polyrank_run.restype = ctypes.c_int32
    return library


def usable_instruction_sets() -> list[str]:
    """Returns the instruction sets that were built and that this processor has, fastest first."""
    if _path("portable") is None:
        return []
    return [name for name in INSTRUCTION_SETS if _path(name) and load("portable").polyrank_supports(name.encode())]


def instruction_set_for(dtype: torch.dtype, best: str) -> str:
    """Returns the instruction set that weights of this type run on, given the best that may be used."""
    return "avx512" if best in _ONLY_FOR_BFLOAT16 and dtype != torch.bfloat16 else best


def best_instruction_set() -> str | None:
    usable = usable_instruction_sets()
    wanted = os.environ.get("POLYRANK_CPU_ISA")
    if wanted and wanted not in usable:
        raise ConfigError(f"POLYRANK_CPU_ISA is {wanted!r}, but this machine can run: {', '.join(usable) or 'none'}")
    return wanted or next(iter(usable), None)


def uses_vnni(instruction_set: str) -> bool:
    """Whether integer products use VNNI. The libraries for bfloat16 have no other way."""
    turned_off = os.environ.get("POLYRANK_CPU_VNNI") == "0" and instruction_set not in _ONLY_FOR_BFLOAT16
    return bool(load(instruction_set).polyrank_has_vnni()) and not turned_off


@cache
def _parallel_for() -> ctypes.c_void_p:
    """Returns torch's thread pool, through its stable C interface. A second pool would compete for the cores."""
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)


@cache
def _layout(kinds: tuple[type, ...]) -> tuple[struct.Struct, list[int]]:
    """Returns the struct layout of a call with fields of these types, and the indices of those that are pointers."""
    formats = "".join("d" if kind is float else "q" for kind in kinds)
    pointers = [index for index, kind in enumerate(kinds) if not issubclass(kind, (int, float))]
    return struct.Struct(f"q{formats}{_CALL_BYTES - 8 - 8 * len(kinds)}x"), pointers


class CallList:
    """Kernel calls with their arguments frozen, as in a CUDA graph. Running it is one native call, without the GIL."""

    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._library = library
        self._type = _TYPES.index(dtype)
        self._names: list[str] = []
        self._calls: list[bytes] = []
        self._fields: list[tuple[Field, ...]] = []  # keeps the addresses valid

    def add(self, op: Op, *fields: Field) -> None:
        """`fields` are those of the op's struct, in order."""
        layout, pointers = _layout(tuple(map(type, fields)))
        values: list[Any] = list(fields)
        for index in pointers:
            values[index] = 0 if values[index] is None else values[index].data_ptr()
        self._names.append(_NAMES[op])
        self._calls.append(layout.pack(op, *values))
        self._fields.append(fields)

    def __call__(self) -> None:
        count = len(self._calls)
        recording = tracing.recording()
        times = (ctypes.c_int64 * (1 + count))() if recording else None
        calls = b"".join(self._calls)
        failed = self._library.polyrank_run(calls, count, self._type, _parallel_for(), torch.get_num_threads(), times)
        if failed:
            raise MemoryError("The CPU kernels could not get their scratch memory or their threads")
        if recording and times:
            recording.add_series(self._names, "kernel", times)
