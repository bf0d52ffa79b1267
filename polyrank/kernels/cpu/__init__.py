"""The CPU back end: checks and records calls for the C++ kernels in csrc/. Activations are float32."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.kernels.cpu import library
from polyrank.kernels.cpu.library import CallList, Field, Op, best_instruction_set, usable_instruction_sets
from polyrank.kernels.interface import (
    MAX_STACK,
    PAGE_TOKENS,
    Gate,
    Heads,
    Kernels,
    LoraRows,
    Norm,
    PagedRows,
    Weight,
    round_up,
)

__all__ = ["CpuKernels", "best_instruction_set", "usable_instruction_sets"]

# These mirror the headers in csrc/.
_STRIP = 32
_HEAD_ALIGN = 16
_LORA_TILE_ROWS = 24

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20


def _checked(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The C++ side trusts its pointers, so this is the only check there is."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError(f"Expected a contiguous {dtype} CPU tensor {shape}, got {tensor.dtype} {tuple(tensor.shape)}")
    return tensor


def _norm_weights(norms: Sequence[Norm | None], rows: int, width: int) -> tuple[list[Tensor | None], int]:
    """And the stride from one row's weights to the next one's."""
    shape = (rows, width) if norms[0] and norms[0].weight.ndim == 2 else (width,)
    return [_checked(norm.weight, *shape) if norm else None for norm in norms], width * (len(shape) - 1)


def _map(size: int) -> Tensor:
    """Bytes that cost memory only once touched, in huge pages where the system has them: weights stream faster."""
    memory = mmap.mmap(-1, round_up(size, _HUGE_PAGE), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class CpuKernels(Kernels):
    """Use an instance from one thread at a time."""

    def __init__(self, dtype: torch.dtype, instruction_set: str) -> None:
        super().__init__(torch.device("cpu"), dtype, torch.float32)
        self.name = f"cpu ({instruction_set})"
        self._library = library.load(instruction_set)
        self._recording: CallList | None = None
        self._arena = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._arena):
            self._arena = _map(max(size, _ARENA_BYTES))
        taken, self._arena = self._arena[:size], self._arena[round_up(size, 64) :]
        return taken.view(dtype).view(*shape)

    def pack(self, weight: Tensor) -> Weight:
        outputs, inputs = weight.shape
        panel, pair = self._library.polyrank_panel(), 2 if self.dtype == torch.bfloat16 else 1
        if inputs % _STRIP or outputs % panel:
            weight = functional.pad(weight, (0, -inputs % _STRIP, 0, -outputs % panel))
        panels = weight.reshape(-1, panel, weight.shape[1] // pair, pair).transpose(1, 2)
        return Weight(self.empty(panels.shape, self.dtype).copy_(panels), outputs, inputs)

    def kv_page_shape(self, heads: Heads) -> tuple[int, ...]:
        return heads.keys, 2, PAGE_TOKENS * round_up(heads.size, _HEAD_ALIGN)

    def lora_tile_rows(self, longest_run: int) -> int:
        return _LORA_TILE_ROWS

    def attention_tile_rows(self, heads: Heads) -> int:
        return 12

    def run(self, calls: Callable[[], None]) -> None:
        self.capture(calls)()

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        self._recording = recording = CallList(self._library, self.dtype)
        try:
            calls()
        finally:
            self._recording = None
        return recording

    def _call(self, op: Op, *fields: Field) -> None:
        if self._recording is None:
            self.run(lambda: self._call(op, *fields))
        else:
            self._recording.add(op, *fields)

    def _checked_cache(self, cache: Tensor, heads: Heads) -> Tensor:
        return _checked(cache, cache.shape[0], *self.kv_page_shape(heads), dtype=self.dtype)

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float = 1.0) -> None:
        rows, width = out.shape[0], weight.inputs
        tensors = _checked(out, rows, width), weight.data, _checked(ids, rows, dtype=torch.int32)
        self._call(Op.EMBED, *tensors, rows, width, float(scale))

    def gather(self, out: Tensor, source: Tensor, index: Tensor) -> None:
        rows, width = out.shape
        tensors = _checked(out, rows, width), _checked(source, source.shape[0], width)
        self._call(Op.GATHER, *tensors, _checked(index, rows, dtype=torch.int32), rows, width)

    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        rows, outputs, inputs = x.shape[0], weight.outputs, weight.inputs
        bias = None if bias is None else _checked(bias, outputs)
        tensors = _checked(out, rows, outputs), _checked(x, rows, inputs), weight.data, bias
        if rows:
            self._call(Op.LINEAR, *tensors, rows, outputs, inputs)

    def _adapt(
        self, op: Op, out: Tensor, x: Tensor | None, inputs: int, rows: LoraRows, target: int, widths: Sequence[int],
        embedding_scale: float = 1.0,
    ) -> None:  # fmt: skip
        table, tiles = rows.table, rows.tiles.shape[0]
        if rows.tile_rows > _LORA_TILE_ROWS or len(widths) > 3 or table.values.dtype != self.dtype:
            raise ValueError("These tiles, slices or adapter values were not made for these kernels")
        self._call(
            op,
            *(_checked(out, out.shape[0], sum(widths)), x),
            _checked(rows.tiles, tiles, 2 + MAX_STACK, dtype=torch.int32),
            _checked(rows.scales, tiles, MAX_STACK),
            *(table.values, table.pages, table.entries, table.scales),
            *(tiles, inputs, out.shape[1], table.page_size.bit_length() - 1, table.values.shape[1]),
            *(table.pages.shape[1], table.entries.shape[1], target, len(widths), *(*widths, 0, 0)[:3]),
            float(embedding_scale),
        )

    def lora(self, out: Tensor, x: Tensor | None, rows: LoraRows, first_target: int, widths: Sequence[int]) -> None:
        inputs = 0 if x is None else _checked(x, out.shape[0], x.shape[1]).shape[1]
        self._adapt(Op.LORA, out, x, inputs, rows, first_target, widths)

    def adapt_embedding(
        self, out: Tensor, ids: Tensor, rows: LoraRows, target: int, vocabulary: int, scale: float
    ) -> None:
        ids = _checked(ids, out.shape[0], dtype=torch.int32)
        self._adapt(Op.ADAPT_EMBEDDING, out, ids, vocabulary, rows, target, out.shape[1:], scale)

    def adapt_head(self, out: Tensor, x: Tensor, rows: LoraRows, target: int) -> None:
        self._adapt(Op.ADAPT_HEAD, out, _checked(x, out.shape[0], x.shape[1]), x.shape[1], rows, target, out.shape[1:])

    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm, delta_norm: Norm | None = None
    ) -> None:
        rows, width = out.shape
        delta = None if delta is None else _checked(delta, rows, width)
        weights, stride = _norm_weights([norm, delta_norm], rows, width)
        tensors = _checked(out, rows, width), _checked(residual, rows, width), delta, *weights
        self._call(Op.ADD_NORM, *tensors, rows, width, stride, float(norm.eps), float((delta_norm or norm).eps))

    def gate(self, out: Tensor, gate_up: Tensor, gate: Gate) -> None:
        rows, width = out.shape
        tensors = _checked(out, rows, width), _checked(gate_up, rows, 2 * width)
        self._call(Op.GATE, *tensors, rows, width, float(gate.linear), float(gate.cubic))

    def rotate_and_store(
        self, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, rotation: Tensor, norms: Sequence[Norm]
    ) -> None:
        height, half = qkv.shape[0], rotation.shape[1] // 2
        weights, stride = _norm_weights(norms or [None, None], height, heads.size)
        self._call(
            Op.ROTATE_AND_STORE,
            _checked(qkv, height, (heads.queries + 2 * heads.keys) * heads.size),
            self._checked_cache(cache, heads),
            _checked(rows.slots, height, dtype=torch.int32),
            _checked(rotation, height, 2 * half),
            *weights,
            *(height, half, stride, heads.queries, heads.keys, heads.size, float(norms[0].eps if norms else 0)),
        )

    def attention(self, out: Tensor, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, window: int) -> None:
        height, tiles = qkv.shape[0], rows.tiles.shape[0]
        self._call(
            Op.ATTENTION,
            _checked(out, height, heads.queries * heads.size),
            _checked(qkv, height, (heads.queries + 2 * heads.keys) * heads.size),
            self._checked_cache(cache, heads),
            _checked(rows.tiles, tiles, 5, dtype=torch.int32),
            _checked(rows.pages, rows.pages.shape[0], dtype=torch.int32),
            *(tiles, window, heads.queries, heads.keys, heads.size),
        )
