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
from polyrank.bench.gpu.plan import LLAMA, Plan, random_quantised
from polyrank.bench.gpu.timing import call_seconds
from polyrank.bench.synthetic_model import SyntheticModel, projections
from polyrank.errors import PolyrankError
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import NO_WINDOW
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
        """Tunes the one entry for `kernel` that `calls` use. They write or add to `outputs`."""
        default_graph, expected = self._try({}, calls, outputs)
        ((key, best),) = ((key, tiles) for key, tiles in self._kernels.tiling.used.items() if key.startswith(kernel))
        best_graph = default_graph
        wrong = []
        too_large = 0
        for setting, values in CHOICES[kernel].items():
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


def tune_attention(plan: Plan, decoding: bool) -> Figures:
    """Tunes paged attention. Decode is timed on a full batch, and on a few long contexts, which are split."""
    model = plan.model(LLAMA, plan.kernels())
    heads = attention_specs(model.decoder.cache_specs)[0].heads
    few = max(1, plan.batch // 8)
    synthetic = SyntheticModel(
        model, plan.batch, 8 * plan.context, plan.context, [], eager=True, kv_tokens=8 * few * plan.context
    )
    if decoding:
        steps = [[(None, plan.context - 1, 1)] * plan.batch, [(None, 8 * plan.context - 1, 1)] * few]
    else:
        steps = [[(None, 2 * plan.context, plan.context // 2)]]  # a longer chunk would go to FlashAttention
    calls: list[Call] = []
    outputs = []
    for sequences in steps:
        batch = synthetic.batch(synthetic.uneven_step(sequences), LEAST_TILE)
        qkv = _noise(plan, len(batch.tokens), projections(model, "qkv")[0].weight.outputs)
        out = _noise(plan, len(batch.tokens), projections(model, "output")[0].weight.inputs)
        outputs.append(out)
        for cache in synthetic.runner.forward.kv:
            calls.append(partial(synthetic.kernels.attention, out, qkv, cache, batch.paged[0], heads, NO_WINDOW))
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
    for rows in LEAST_TILE, min(TALL_TILE, plan.context - 1):
        calls: list[Call] = []
        outputs = []
        for weight_copies in weights:
            x = _noise(plan, rows, weight_copies[0].inputs)
            out = _noise(plan, rows, weight_copies[0].outputs)
            outputs.append(out)
            calls += [partial(kernels.linear, out, x, weight, None) for weight in weight_copies]
        yield from sweep.tune("quantised", calls, outputs)
    sweep.finish()
