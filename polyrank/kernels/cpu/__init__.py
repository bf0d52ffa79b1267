"""The CPU back end: checks and records calls for the C++ kernels in csrc/. Activations are float32."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels.base import Kernels
from polyrank.kernels.cpu import library, packing
from polyrank.kernels.cpu.library import CallList, Field, Op, best_instruction_set, usable_instruction_sets
from polyrank.kernels.interface import (
    GROUP_ALIGN,
    MAX_STACK,
    PAGE_TOKENS,
    Gate,
    Heads,
    LoraRows,
    Norm,
    PagedRows,
    Quantised,
    Weight,
    ceil_div,
    round_up,
)
from polyrank.kernels.sampling import SamplingInputs

__all__ = ["CpuKernels", "best_instruction_set", "usable_instruction_sets"]

# These mirror the headers in csrc/.
_HEAD_ALIGN = 16
_LORA_TILE_ROWS = 24

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20


def _checked(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns the tensor if it has this shape and type. The C++ side trusts its pointers, so this is the only check."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError(f"Expected a contiguous {dtype} CPU tensor {shape}, got {tensor.dtype} {tuple(tensor.shape)}")
    return tensor


def _norm_weights(norms: Sequence[Norm | None], rows: int, width: int) -> tuple[list[Tensor | None], int]:
    """Returns the norms' checked weights, and the stride from one row's weights to the next row's."""
    shape = (rows, width) if norms[0] and norms[0].weight.ndim == 2 else (width,)
    weights = [_checked(norm.weight, *shape) if norm else None for norm in norms]
    return weights, width * (len(shape) - 1)


def _map(size: int) -> Tensor:
    """Maps bytes that cost memory only once touched. Weights stream faster from huge pages, so it asks for those."""
    memory = mmap.mmap(-1, round_up(size, _HUGE_PAGE), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class CpuKernels(Kernels):
    """Runs the compiled C++ kernels. Use an instance from one thread at a time."""

    times_itself = True
    attends_for_towers = True

    def __init__(self, dtype: torch.dtype, instruction_set: str) -> None:
        super().__init__(torch.device("cpu"), dtype, torch.float32)
        self.name = f"cpu ({instruction_set})"
        self._library = library.load(instruction_set)
        self._panel: int = self._library.polyrank_panel()
        self._recording: CallList | None = None
        # The finished segments of the capture in progress: call lists, and the graph breaks between them.
        self._segments: list[Callable[[], None]] = []
        self._arena = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._arena):
            self._arena = _map(max(size, _ARENA_BYTES))
        taken = self._arena[:size]
        self._arena = self._arena[round_up(size, 64) :]
        return taken.view(dtype).view(*shape)

    def pack(self, weight: Tensor) -> Weight:
        panels = packing.panels(weight, self._panel, paired=self.dtype == torch.bfloat16)
        return Weight(self._copy_to_arena(panels, self.dtype), *weight.shape)

    def pack_quantised(self, weight: Quantised) -> Weight:
        paired = self.dtype == torch.bfloat16 and self._library.polyrank_multiplies_bfloat16()
        codes, scales, zeros = packing.quantised_panels(weight, self._panel, paired)
        scales = self._copy_to_arena(scales, torch.float32)
        if zeros is not None:
            zeros = self._copy_to_arena(zeros, torch.uint8)
        outputs, inputs = weight.codes.shape
        return Weight(
            data=self._copy_to_arena(codes, codes.dtype),
            outputs=outputs,
            inputs=inputs,
            scales=scales,
            zeros=zeros,
            group=round_up(weight.group, GROUP_ALIGN),
        )

    def _copy_to_arena(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return self.empty(values.shape, dtype).copy_(values)

    def kv_page_shape(self, heads: Heads) -> tuple[int, ...]:
        if heads.size % 2:
            raise ConfigError(f"The CPU kernels need heads of an even size, not {heads.size}")
        return heads.keys, 2, PAGE_TOKENS * round_up(heads.size, _HEAD_ALIGN)

    def lora_tile_rows(self, longest_run: int) -> int:
        return _LORA_TILE_ROWS

    def attention_tile_rows(self, heads: Heads) -> int:
        return 12

    def run(self, calls: Callable[[], None]) -> None:
        self.capture(calls)()

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        self._recording = CallList(self._library, self.dtype)
        try:
            calls()
            segments: list[Callable[[], None]] = [*self._segments, self._recording]
        finally:
            self._recording = None
            self._segments = []

        def replay() -> None:
            for segment in segments:
                segment()

        return replay if len(segments) > 1 else segments[0]

    def graph_break(self, operation: Callable[[], None]) -> None:
        if self._recording is None:
            operation()
        else:
            self._segments += [self._recording, operation]
            self._recording = CallList(self._library, self.dtype)

    def _call(self, op: Op, *fields: Field) -> None:
        if self._recording is None:
            self.run(lambda: self._call(op, *fields))
        else:
            self._recording.add(op, *fields)

    def _checked_cache(self, cache: Tensor, heads: Heads) -> Tensor:
        return _checked(cache, cache.shape[0], *self.kv_page_shape(heads), dtype=self.dtype)

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float = 1.0) -> None:
        rows = out.shape[0]
        width = weight.inputs
        _checked(out, rows, width)
        _checked(ids, rows, dtype=torch.int32)
        self._call(Op.EMBED, out, weight.data, ids, rows, width, float(scale))

    def gather(self, out: Tensor, source: Tensor, index: Tensor) -> None:
        rows, width = out.shape
        _checked(out, rows, width)
        _checked(source, source.shape[0], width)
        _checked(index, rows, dtype=torch.int32)
        self._call(Op.GATHER, out, source, index, rows, width)

    def _linear_fields(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> tuple[Field, ...]:
        rows = x.shape[0]
        outputs = weight.outputs
        inputs = weight.inputs
        bias = None if bias is None else _checked(bias, outputs)
        return (
            _checked(out, rows, outputs),
            _checked(x, rows, inputs),
            weight.data,
            bias,
            weight.scales,
            weight.zeros,
            rows,
            outputs,
            inputs,
            weight.group,
            packing.FORMATS.get(weight.data.dtype, 0),
        )

    def _lora_fields(
        self,
        out: Tensor,
        x: Tensor | None,
        inputs: int,
        rows: LoraRows,
        target: int,
        widths: Sequence[int],
        embedding_scale: float = 1.0,
    ) -> tuple[Field, ...]:
        table = rows.table
        tiles = rows.tiles.shape[0]
        three_widths = (*widths, 0, 0)[:3]
        if rows.tile_rows > _LORA_TILE_ROWS or len(widths) > 3 or table.values.dtype != self.dtype:
            raise ValueError("These tiles, slices or adapter values were not made for these kernels")
        return (
            _checked(out, out.shape[0], sum(widths)),
            x,
            _checked(rows.tiles, tiles, 2 + MAX_STACK, dtype=torch.int32),
            _checked(rows.scales, tiles, MAX_STACK),
            table.values,
            table.pages,
            table.entries,
            table.scales,
            tiles,
            inputs,
            out.shape[1],
            table.page_size.bit_length() - 1,
            table.values.shape[1],
            table.pages.shape[1],
            table.entries.shape[1],
            target,
            len(widths),
            *three_widths,
            float(embedding_scale),
        )

    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        if x.shape[0]:
            self._call(Op.LINEAR, *self._linear_fields(out, x, weight, bias))

    def adapted_linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        rows: LoraRows,
        first_target: int,
        widths: Sequence[int],
    ) -> None:
        if not x.shape[0] or any(width % self._panel for width in widths[:-1]):
            return super().adapted_linear(out, x, weight, bias, rows, first_target, widths)
        adapters = self._lora_fields(out, x, weight.inputs, rows, first_target, widths)
        return self._call(Op.ADAPTED_LINEAR, *self._linear_fields(out, x, weight, bias), *adapters)

    def lora(self, out: Tensor, x: Tensor | None, rows: LoraRows, first_target: int, widths: Sequence[int]) -> None:
        inputs = 0 if x is None else _checked(x, out.shape[0], x.shape[1]).shape[1]
        self._call(Op.LORA, *self._lora_fields(out, x, inputs, rows, first_target, widths))

    def adapt_embedding(
        self, out: Tensor, ids: Tensor, rows: LoraRows, target: int, vocabulary: int, scale: float
    ) -> None:
        ids = _checked(ids, out.shape[0], dtype=torch.int32)
        self._call(Op.ADAPT_EMBEDDING, *self._lora_fields(out, ids, vocabulary, rows, target, out.shape[1:], scale))

    def adapt_head(self, out: Tensor, x: Tensor, rows: LoraRows, target: int) -> None:
        inputs = _checked(x, out.shape[0], x.shape[1]).shape[1]
        self._call(Op.ADAPT_HEAD, *self._lora_fields(out, x, inputs, rows, target, out.shape[1:]))

    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm, delta_norm: Norm | None = None
    ) -> None:
        rows, width = out.shape
        delta = None if delta is None else _checked(delta, rows, width)
        weights, stride = _norm_weights([norm, delta_norm], rows, width)
        self._call(
            Op.ADD_NORM,
            _checked(out, rows, width),
            _checked(residual, rows, width),
            delta,
            *weights,
            rows,
            width,
            stride,
            float(norm.eps),
            float((delta_norm or norm).eps),
        )

    def gate(self, out: Tensor, gate_up: Tensor, gate: Gate) -> None:
        rows, width = out.shape
        _checked(out, rows, width)
        _checked(gate_up, rows, 2 * width)
        self._call(Op.GATE, out, gate_up, rows, width, float(gate.linear), float(gate.cubic))

    def rotate_and_store(
        self, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, rotation: Tensor, norms: Sequence[Norm]
    ) -> None:
        height = qkv.shape[0]
        half = rotation.shape[1] // 2
        weights, stride = _norm_weights(norms or [None, None], height, heads.size)
        self._call(
            Op.ROTATE_AND_STORE,
            _checked(qkv, height, (heads.queries + 2 * heads.keys) * heads.size),
            self._checked_cache(cache, heads),
            _checked(rows.slots, height, dtype=torch.int32),
            _checked(rotation, height, 2 * half),
            *weights,
            height,
            half,
            stride,
            heads.queries,
            heads.keys,
            heads.size,
            float(norms[0].eps if norms else 0),
        )

    def attention(
        self, out: Tensor, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, window: int, soft_cap: float = 0.0
    ) -> None:
        height = qkv.shape[0]
        tiles = rows.tiles.shape[0]
        self._call(
            Op.ATTENTION,
            _checked(out, height, heads.queries * heads.size),
            _checked(qkv, height, (heads.queries + 2 * heads.keys) * heads.size),
            self._checked_cache(cache, heads),
            _checked(rows.tiles, tiles, 5, dtype=torch.int32),
            _checked(rows.pages, rows.pages.shape[0], dtype=torch.int32),
            tiles,
            window,
            heads.queries,
            heads.keys,
            heads.size,
            float(soft_cap),
        )

    def sample(self, tokens: Tensor, logits: Tensor, inputs: SamplingInputs) -> None:
        rows, width = logits.shape
        _checked(tokens, rows, dtype=torch.int32)
        _checked(logits, rows, width)
        mask_fields: tuple[Field, ...] = (None, None, 0, 0)
        if inputs.masks:
            masked_rows, bitmasks = inputs.masks
            count = len(masked_rows)
            words = max(bitmasks.shape[1], ceil_div(width, 32))
            _checked(masked_rows, count, dtype=torch.int64)
            _checked(bitmasks, count, words, dtype=torch.int32)
            mask_fields = masked_rows, bitmasks, count, words
        settings = _checked(inputs.settings, rows, 5, dtype=torch.float64)
        self._call(Op.DRAW, tokens, logits, settings, rows, width, *mask_fields)

    def probe_memory(self, memory: Tensor, streams: int, ahead: int) -> None:
        """Read these bytes as fast as possible. Each thread follows some `streams`, and fetches `ahead` bytes early."""
        self._call(Op.PROBE_MEMORY, _checked(memory, len(memory), dtype=torch.uint8), len(memory), streams, ahead)

    def probe_arithmetic(self, flops: int) -> None:
        """Multiply and add in registers, with the instruction that `linear` uses."""
        self._call(Op.PROBE_ARITHMETIC, flops)
