"""The CPU back end: checks and records calls for the C++ kernels in csrc/. Activations are float32."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels.base import Kernels
from polyrank.kernels.cpu import fields, library, packing
from polyrank.kernels.cpu.fields import checked
from polyrank.kernels.cpu.library import CallList, Field, Op, best_instruction_set, usable_instruction_sets
from polyrank.kernels.interface import (
    GROUP_ALIGN,
    PAGE_TOKENS,
    Convolution,
    DeltaRule,
    ExpertsLayer,
    Gate,
    Heads,
    LoraRows,
    Norm,
    PagedRows,
    Quantised,
    RecurrentRows,
    Weight,
    ceil_div,
    round_up,
)
from polyrank.kernels.sampling import SamplingInputs

__all__ = ["CpuKernels", "best_instruction_set", "usable_instruction_sets"]

_HEAD_ALIGN = 16  # mirrors csrc/kv_pages.h

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20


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
        instruction_set = library.instruction_set_for(dtype, instruction_set)
        self.name = f"cpu ({instruction_set})"
        self._library = library.load(instruction_set)
        self._panel: int = self._library.polyrank_panel()
        self._vnni = library.uses_vnni(instruction_set)
        self._attention_tile_rows = 16 if instruction_set == "amx" else 12  # AMX takes 16 queries at once, others 6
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
        return self.pack_stacked([weight])

    def pack_stacked(self, matrices: Sequence[Tensor]) -> Weight:
        """Copies each matrix straight to its place, since joining them first would take as long again."""
        paired = self.dtype == torch.bfloat16
        runs = packing.in_whole_panels(matrices, self._panel)
        sources = [packing.panels(run.contiguous(), self._panel, paired) for run in runs]
        counts = [len(source) for source in sources]
        data = self.empty((sum(counts), *sources[0].shape[1:]), self.dtype)
        for source, place in zip(sources, data.split(counts), strict=True):
            if paired and source.dtype == self.dtype and source.storage_offset() % 2 == 0:
                place.view(torch.int32).copy_(source.view(torch.int32))  # five times as fast as their halves
            else:
                place.copy_(source)
        return Weight(data, sum(map(len, matrices)), matrices[0].shape[1])

    def pack_quantised(self, weight: Quantised) -> Weight:
        paired = self.dtype == torch.bfloat16 and self._library.polyrank_pairs_codes(packing.format_of_codes(weight))
        codes, scales, zeros = packing.quantised_panels(weight, self._panel, paired)
        scales = self._copy_to_arena(scales, scales.dtype)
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

    def pack_w8a8(self, weight: Tensor) -> Weight:
        panels = packing.w8a8_panels(super().pack_w8a8(weight), self._panel)
        outputs, inputs = weight.shape
        return Weight(self._copy_to_arena(panels, panels.dtype), outputs, inputs, w8a8=True)

    def _copy_to_arena(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return self.empty(values.shape, dtype).copy_(values)

    def kv_page_shape(self, heads: Heads) -> tuple[int, ...]:
        if heads.size % 2:
            raise ConfigError(f"The CPU kernels need heads of an even size, not {heads.size}")
        return heads.keys, 2, PAGE_TOKENS * round_up(heads.size, _HEAD_ALIGN)

    def lora_tile_rows(self, longest_run: int) -> int:
        return fields.LORA_TILE_ROWS

    def attention_tile_rows(self, heads: Heads) -> int:
        return self._attention_tile_rows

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
            calls = CallList(self._library, self.dtype)
            calls.add(op, *fields)
            calls()
        else:
            self._recording.add(op, *fields)

    def _heads_fields(self, cache: Tensor, heads: Heads) -> fields.Fields:
        stride = fields.stride_of(cache, cache.shape[0], *self.kv_page_shape(heads), dtype=self.dtype)
        return heads.queries, heads.keys, heads.size, stride

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float = 1.0) -> None:
        rows = out.shape[0]
        width = weight.inputs
        checked(out, rows, width)
        checked(ids, rows, dtype=torch.int32)
        self._call(Op.EMBED, out, weight.data, ids, rows, width, packing.format_of(weight, self._vnni), float(scale))

    def gather(self, out: Tensor, source: Tensor, index: Tensor) -> None:
        rows, width = out.shape
        checked(out, rows, width)
        checked(source, source.shape[0], width)
        checked(index, rows, dtype=torch.int32)
        self._call(Op.GATHER, out, source, index, rows, width)

    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        if x.shape[0]:
            self._call(Op.LINEAR, *fields.linear(out, x, weight, bias, self._vnni))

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
        if not self._fuses(x, weight, widths[:-1]):
            return super().adapted_linear(out, x, weight, bias, rows, first_target, widths)
        adapters = fields.lora(out, x, weight.inputs, rows, self.dtype, first_target, widths)
        return self._call(Op.ADAPTED_LINEAR, *fields.linear(out, x, weight, bias, self._vnni), *adapters)

    def gated_linear(
        self,
        out: Tensor,
        projected: Tensor,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        rows: LoraRows | None,
        first_target: int,
        widths: Sequence[int],
        gate: Gate,
    ) -> None:
        if not self._fuses(x, weight, [out.shape[1], *widths]):
            return super().gated_linear(out, projected, x, weight, bias, rows, first_target, widths, gate)
        product = fields.gated_linear(out, x, weight, bias, self._vnni)
        adapters = fields.NO_LORA
        if rows:
            adapters = fields.lora(projected, x, weight.inputs, rows, self.dtype, first_target, widths)
        return self._call(Op.GATED_LINEAR, *product, *adapters, *fields.activation(gate))

    def _fuses(self, x: Tensor, weight: Weight, widths: Sequence[int]) -> bool:
        """Whether a product can take SGMV or an activation in. Its slices of these `widths` must be whole panels."""
        return bool(x.shape[0]) and not weight.is_mxfp4 and not any(width % self._panel for width in widths)

    def lora(self, out: Tensor, x: Tensor | None, rows: LoraRows, first_target: int, widths: Sequence[int]) -> None:
        inputs = 0 if x is None else checked(x, out.shape[0], x.shape[1]).shape[1]
        self._call(Op.LORA, *fields.lora(out, x, inputs, rows, self.dtype, first_target, widths))

    def adapt_embedding(
        self, out: Tensor, ids: Tensor, rows: LoraRows, target: int, vocabulary: int, scale: float
    ) -> None:
        ids = checked(ids, out.shape[0], dtype=torch.int32)
        self._call(
            Op.ADAPT_EMBEDDING, *fields.lora(out, ids, vocabulary, rows, self.dtype, target, out.shape[1:], scale)
        )

    def adapt_head(self, out: Tensor, x: Tensor, rows: LoraRows, target: int) -> None:
        inputs = checked(x, out.shape[0], x.shape[1]).shape[1]
        self._call(Op.ADAPT_HEAD, *fields.lora(out, x, inputs, rows, self.dtype, target, out.shape[1:]))

    def add_norm(
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm,
        delta_norm: Norm | None = None,
        delta_scale: float = 1.0,
        sum_scale: float = 1.0,
    ) -> None:
        rows, width = out.shape
        weights, stride = fields.norm_weights([norm, delta_norm], rows, width)
        self._call(
            Op.ADD_NORM,
            checked(out, rows, width),
            checked(residual, rows, width),
            fields.optional(delta, rows, width),
            *weights,
            rows,
            width,
            stride,
            float(norm.eps),
            float((delta_norm or norm).eps),
            float(delta_scale),
            float(sum_scale),
        )

    def normalise(self, out: Tensor, x: Tensor, norm: Norm, add: bool = False) -> None:
        rows = out.shape[0]
        size = norm.weight.shape[-1]
        width = round_up(out.shape[1], size)
        weights, stride = fields.norm_weights([norm], rows, size)
        buffers = checked(out, rows, width), checked(x, rows, width)
        self._call(Op.NORMALISE, *buffers, *weights, rows, width, size, stride, int(add), float(norm.eps))

    def select_columns(self, out: Tensor, x: Tensor, columns: Tensor) -> None:
        rows, outputs = out.shape
        inputs = x.shape[1]
        buffers = checked(out, rows, outputs), checked(x, rows, inputs)
        self._call(Op.SELECT_COLUMNS, *buffers, checked(columns, outputs, dtype=torch.int32), rows, outputs, inputs)

    def gate(self, out: Tensor, gates: Tensor, values: Tensor, gate: Gate) -> None:
        rows, width = out.shape
        strides = fields.stride_of(gates, rows, width), fields.stride_of(values, rows, width)
        self._call(Op.GATE, checked(out, rows, width), gates, values, rows, width, *strides, *fields.activation(gate))

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        rows: PagedRows,
        heads: Heads,
        rotation: Tensor,
        norms: Sequence[Norm],
        normalise_values: bool = False,
        query_scales: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> None:
        height = qkv.shape[0]
        half = rotation.shape[1] // 2
        weights, stride = fields.norm_weights(norms or [None, None], height, heads.size)
        self._call(
            Op.ROTATE_AND_STORE,
            checked(qkv, height, (heads.queries + 2 * heads.keys) * heads.size),
            cache,
            checked(rows.slots, height, dtype=torch.int32),
            checked(rotation, height, 2 * half),
            *weights,
            fields.optional(query_scales, height, 1),
            height,
            half,
            stride,
            int(normalise_values),
            *self._heads_fields(cache, heads),
            float(norms[0].eps if norms else 0),
        )

    def attention(
        self,
        out: Tensor,
        qkv: Tensor,
        cache: Tensor,
        rows: PagedRows,
        heads: Heads,
        window: int,
        soft_cap: float = 0.0,
        sinks: Tensor | None = None,
        causal: bool = False,
        kv_scales: Tensor | None = None,
    ) -> None:
        height = qkv.shape[0]
        tiles = rows.tiles.shape[0]
        self._call(
            Op.ATTENTION,
            checked(out, height, heads.queries * heads.size),
            checked(qkv, height, (heads.queries + 2 * heads.keys) * heads.size),
            cache,
            checked(rows.tiles, tiles, 5, dtype=torch.int32),
            checked(rows.pages, rows.pages.shape[0], dtype=torch.int32),
            fields.optional(sinks, heads.queries),
            tiles,
            window,
            int(causal),
            *self._heads_fields(cache, heads),
            float(soft_cap),
        )

    def route(
        self, chosen: Tensor, weights: Tensor, logits: Tensor, renormalise: bool, expert_scales: Tensor | None = None
    ) -> None:
        rows, choices = chosen.shape
        shared = int(weights.shape[1] > choices)
        experts = max(choices, logits.shape[1] - shared)
        self._call(
            Op.ROUTE,
            checked(chosen, rows, choices, dtype=torch.int32),
            checked(weights, rows, choices + shared),
            checked(logits, rows, experts + shared),
            fields.optional(expert_scales, experts),
            rows,
            experts,
            choices,
            shared,
            int(renormalise),
        )

    def experts(
        self, out: Tensor, x: Tensor, chosen: Tensor, weights: Tensor, layer: ExpertsLayer, rows: LoraRows | None
    ) -> None:
        height, choices = chosen.shape
        shared = int(weights.shape[1] > choices)
        self._call(
            Op.EXPERTS,
            *fields.expert_linear(None, x, layer.gate_up, layer.count, height, self._vnni),
            *fields.expert_linear(out, None, layer.down, layer.count, height, self._vnni),
            checked(chosen, height, choices, dtype=torch.int32),
            checked(weights, height, choices + shared),
            layer.count,
            choices,
            shared,
            *fields.activation(layer.activation),
            *(fields.lora(out, None, 0, rows, self.dtype, layer.first_target, out.shape[1:]) if rows else ()),
        )

    def convolve(self, out: Tensor, x: Tensor, state: Tensor, rows: RecurrentRows, convolution: Convolution) -> None:
        height = out.shape[0]
        spans = rows.spans.shape[0]
        taps, channels = convolution.weight.shape
        inputs = 3 * channels if convolution.gated else max(channels, x.shape[1])
        self._call(
            Op.CONVOLVE,
            checked(out, height, channels),
            checked(x, height, inputs),
            state,
            checked(rows.spans, spans, 4, dtype=torch.int32),
            checked(convolution.weight, taps, channels),
            fields.optional(convolution.bias, channels),
            spans,
            fields.stride_of(state, state.shape[0], convolution.state_size),
            inputs,
            taps,
            channels,
            int(convolution.gated),
        )

    def delta_rule(
        self, out: Tensor, qkv: Tensor, gates: Tensor, state: Tensor, rows: RecurrentRows, rule: DeltaRule
    ) -> None:
        height = out.shape[0]
        spans = rows.spans.shape[0]
        value_width = rule.value_heads * rule.value_size
        self._call(
            Op.DELTA_RULE,
            checked(out, height, value_width),
            checked(qkv, height, 2 * rule.key_heads * rule.key_size + value_width),
            checked(gates, height, 2 * rule.value_heads),
            state,
            checked(rows.spans, spans, 4, dtype=torch.int32),
            checked(rule.decay_rates, rule.value_heads),
            checked(rule.decay_bias, rule.value_heads),
            spans,
            fields.stride_of(state, state.shape[0], rule.state_size),
            rule.key_heads,
            rule.key_size,
            rule.value_heads,
            rule.value_size,
        )

    def sample(self, tokens: Tensor, logits: Tensor, inputs: SamplingInputs) -> None:
        rows, width = logits.shape
        checked(tokens, rows, dtype=torch.int32)
        checked(logits, rows, width)
        mask_fields: tuple[Field, ...] = (None, None, 0, 0)
        if inputs.masks:
            masked_rows, bitmasks = inputs.masks
            count = len(masked_rows)
            words = max(bitmasks.shape[1], ceil_div(width, 32))
            checked(masked_rows, count, dtype=torch.int64)
            checked(bitmasks, count, words, dtype=torch.int32)
            mask_fields = masked_rows, bitmasks, count, words
        settings = checked(inputs.settings, rows, 5, dtype=torch.float64)
        self._call(Op.DRAW, tokens, logits, settings, rows, width, *mask_fields)

    def probe_memory(self, memory: Tensor, streams: int, ahead: int) -> None:
        """Read these bytes as fast as possible. Each thread follows some `streams`, and fetches `ahead` bytes early."""
        self._call(Op.PROBE_MEMORY, checked(memory, len(memory), dtype=torch.uint8), len(memory), streams, ahead)

    def probe_arithmetic(self, flops: int) -> None:
        """Multiply and add in registers, with the instruction that `linear` uses."""
        self._call(Op.PROBE_ARITHMETIC, flops)
