"""Sweeps the Triton kernels' tile choices, one setting at a time, and adds the fastest to the GPU model's table.

A timing is a graph over many layers' weights, so that nothing stays in the device's cache. A choice counts only if it
gives the default's result.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from polyrank.bench.gpu.kernel_checks import KERNEL_ERROR
from polyrank.bench.gpu.parts import Figures
from polyrank.bench.gpu.plan import HYBRID, LLAMA, Plan, quantised_experts, random_quantised, random_routing
from polyrank.bench.gpu.timing import call_seconds
from polyrank.bench.synthetic_model import SyntheticModel, projections
from polyrank.errors import PolyrankError
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import NO_WINDOW, ExpertsLayer, LoraRows
from polyrank.kernels.reference import relative_error
from polyrank.kernels.triton import TritonKernels
from polyrank.kernels.triton.tile_tables import add_to_table
from polyrank.kernels.triton.tiling import CHOICES, LEAST_TILE, TALL_TILE, Tiling
from polyrank.layers.cache_spec import attention_specs

_LEAST_GAIN = 1.03  # a smaller one may be noise
_WEIGHT_COPIES = 8

Call = Callable[[], None]


class Sweep:
    """Tunes one entry of the table after another. Each starts from what has been found so far."""

    def __init__(self, plan: Plan, kernels: Kernels) -> None:
        assert isinstance(kernels, TritonKernels)
        self._plan = plan
        self._kernels = kernels
        self._table: dict[str, dict[str, int]] = {}
        self._graphs: list[Call] = []  # all are kept: torch cannot capture into a pool whose graphs have gone
        self._wrong: list[str] = []

    def tune(self, kernel: str, calls: Sequence[Call], outputs: Sequence[Tensor]) -> Figures:
        """Tunes each entry for `kernel` that `calls` use. They write or add to `outputs`."""
        self._try({}, calls, outputs)
        keys = [key for key in self._kernels.tiling.used if key.partition(" ")[0] == kernel]
        assert keys, f"The calls do not use {kernel}"
        for key in keys:
            yield from self._tune_entry(key, calls, outputs)

    def _tune_entry(self, key: str, calls: Sequence[Call], outputs: Sequence[Tensor]) -> Figures:
        default_graph, expected = self._try({}, calls, outputs)
        best = self._kernels.tiling.used[key]
        choices = CHOICES[key.partition(" ")[0]]
        best_graph = default_graph
        wrong = []
        too_large = 0
        for setting, values in choices.items():
            if setting == "depth" and key.startswith("experts") and "16-bit" not in key:
                continue  # quantised weights have their depth from their layout
            for value in [value for value in values if value != best[setting]]:
                candidate = best | {setting: value}
                try:
                    graph, actual = self._try({key: candidate}, calls, outputs)
                except OutOfResources:
                    too_large += 1
                    continue
                best_seconds, seconds = call_seconds(self._plan, best_graph, graph)
                if relative_error(actual, expected) > 2 * KERNEL_ERROR * torch.finfo(self._plan.dtype).eps:
                    wrong.append(f"{key}: {candidate}")
                elif seconds * _LEAST_GAIN < best_seconds:
                    best = candidate
                    best_graph = graph

        default_seconds, best_seconds = call_seconds(self._plan, default_graph, best_graph)
        yield f"{key}: speed_over_default", default_seconds / best_seconds
        yield f"{key}: choices_too_large", too_large
        self._wrong += wrong
        if not wrong:
            self._table[key] = best
            add_to_table(self._plan.tiles_folder, self._plan.device_name, {key: best})

    def finish(self) -> None:
        """Raises if any choice changed the result, which shows a fault in the kernel, such as a race."""
        if self._wrong:
            raise PolyrankError(f"{len(self._wrong)} choices do not give the default's result: {self._wrong}")

    def _try(
        self, entries: dict[str, dict[str, int]], calls: Sequence[Call], outputs: Sequence[Tensor]
    ) -> tuple[Call, Tensor]:
        """Returns the graph of the calls under these entries, and its result."""

        def run() -> None:
            for call in calls:
                call()

        self._kernels.tiling = Tiling(self._plan.dtype, self._table | entries)
        graph = self._kernels.capture(run)
        self._graphs.append(graph)
        for output in outputs:
            output.zero_()
        graph()
        return graph, torch.cat([output.flatten() for output in outputs]).float()


def _noise(plan: Plan, rows: int, width: int) -> Tensor:
    return torch.randn(rows, width, dtype=plan.dtype, device=plan.device)


def tune_sgmv(plan: Plan, decoding: bool) -> Figures:
    model = plan.model(LLAMA, plan.kernels())
    if decoding:
        synthetic = SyntheticModel(model, plan.batch, 1, plan.batch, [plan.rank] * plan.adapters, eager=True)
        step = synthetic.step(plan.slots(), 0)
    else:
        synthetic = SyntheticModel(model, 2, plan.prompt, 2 * plan.prompt, [plan.rank] * 2, eager=True)
        step = synthetic.step([0, 1], 0, plan.prompt)
    batch = synthetic.batch(step, LEAST_TILE if decoding else TALL_TILE)
    sweep = Sweep(plan, synthetic.kernels)
    cases = ("shrink", "qkv"), ("shrink", "down"), ("expand", "qkv"), ("expand", "down"), ("expand", "gate_up")
    for kernel, projection in cases:
        linears = projections(model, projection)
        x = _noise(plan, len(batch.tokens), linears[0].weight.inputs)
        out = _noise(plan, len(batch.tokens), linears[0].weight.outputs)
        yield from sweep.tune(kernel, [partial(linear.adapt, out, x, batch.adapters) for linear in linears], [out])
    sweep.finish()


def tune_attention(plan: Plan, decoding: bool, fp8_kv: bool = False) -> Figures:
    """Tunes paged attention. Decode is timed on a full batch, and on a few long contexts, which are split.

    Prefill is timed together with decoding sequences, which share its launch in a mixed step.
    """
    model = plan.model(LLAMA, plan.kernels(fp8_kv=fp8_kv))
    spec = attention_specs(model.decoder.cache_specs)[0]
    few = max(1, plan.batch // 8)
    synthetic = SyntheticModel(
        model, plan.batch, 8 * plan.context, plan.context, [], eager=True, kv_tokens=8 * few * plan.context
    )
    if decoding:
        steps = [[(None, plan.context - 1, 1)] * plan.batch, [(None, 8 * plan.context - 1, 1)] * few]
    else:
        chunk = None, 2 * plan.context, plan.context // 2  # a longer one would go to FlashAttention
        steps = [[chunk, *[(None, plan.context - 1, 1)] * (plan.batch // 2)]]
    calls: list[Call] = []
    outputs = []
    for sequences in steps:
        batch = synthetic.batch(synthetic.uneven_step(sequences), LEAST_TILE)
        qkv = _noise(plan, len(batch.tokens), projections(model, "qkv")[0].weight.outputs)
        out = _noise(plan, len(batch.tokens), projections(model, "output")[0].weight.inputs)
        outputs.append(out)
        for cache in synthetic.runner.forward.kv:
            arguments = out, qkv, cache, batch.paged[0], spec.heads, NO_WINDOW
            calls.append(partial(synthetic.kernels.attention, *arguments, kv_scales=spec.scales))
    sweep = Sweep(plan, synthetic.kernels)
    yield from sweep.tune("attention", calls, outputs)
    sweep.finish()


def tune_quantised(plan: Plan, form: str) -> Figures:
    kernels = plan.kernels()
    qkv, _, _, down = plan.model(LLAMA, kernels, num_hidden_layers=1).decoder.linears()
    matrices = [random_quantised(linear.weight, form) for linear in (qkv, down)]
    copies = min(_WEIGHT_COPIES, plan.config(LLAMA).num_hidden_layers)
    weights = [[kernels.pack_quantised(matrix) for _ in range(copies)] for matrix in matrices]
    sweep = Sweep(plan, kernels)
    for rows in sorted({LEAST_TILE, min(TALL_TILE, plan.context - 1), plan.context - 1}):
        calls: list[Call] = []
        outputs = []
        for weight_copies in weights:
            x = _noise(plan, rows, weight_copies[0].inputs)
            out = _noise(plan, rows, weight_copies[0].outputs)
            outputs.append(out)
            calls += [partial(kernels.linear, out, x, weight, None) for weight in weight_copies]
        yield from sweep.tune("quantised", calls, outputs)
    sweep.finish()


def tune_experts(plan: Plan, decoding: bool) -> Figures:
    """Tunes the grouped products of two layers, and then their LoRA, which runs beside them."""
    model = plan.family_model(HYBRID, plan.kernels())
    ranks = [plan.rank] * plan.expert_adapters
    slots = plan.slots(adapters=plan.expert_adapters)
    if decoding:
        synthetic = SyntheticModel(model, plan.batch, 1, plan.batch, ranks, eager=True)
        step = synthetic.step(slots, 0)
    else:
        synthetic = SyntheticModel(model, 2, plan.prompt, 2 * plan.prompt, ranks, eager=True)
        step = synthetic.step([slots[0], slots[-1]], 0, plan.prompt)
    batch = synthetic.batch(step, LEAST_TILE if decoding else TALL_TILE)
    sweep = Sweep(plan, synthetic.kernels)
    for kernel, adapters in ("experts", None), ("expert_lora", batch.adapters):
        calls, outputs = _expert_calls(plan, synthetic.kernels, model.decoder.experts(), len(batch.tokens), adapters)
        yield from sweep.tune(kernel, calls, outputs)
    sweep.finish()


def tune_quantised_experts(plan: Plan, form: str) -> Figures:
    """Tunes the grouped products of a decode step."""
    kernels = plan.kernels()
    plain = plan.family_model(HYBRID, kernels).decoder.experts()
    layers = [(quantised_experts(kernels, layer, form), choices) for layer, choices in plain]
    sweep = Sweep(plan, kernels)
    yield from sweep.tune("experts", *_expert_calls(plan, kernels, layers, plan.batch, None))
    sweep.finish()


def _expert_calls(
    plan: Plan, kernels: Kernels, layers: Sequence[tuple[ExpertsLayer, int]], rows: int, adapters: LoraRows | None
) -> tuple[list[Call], list[Tensor]]:
    calls: list[Call] = []
    outputs = []
    for layer, choices in layers:
        x = _noise(plan, rows, layer.down.outputs)
        outputs.append(torch.empty_like(x))
        routing = random_routing(plan, rows, layer.count, choices)
        calls.append(partial(kernels.experts, outputs[-1], x, *routing, layer, adapters))
    return calls, outputs
