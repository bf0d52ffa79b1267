"""Checks each GPU kernel, and replays of captured steps, against the reference back end on a layer or two of a shape.

An error is the largest difference over the largest value, in units of the type's epsilon.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyrank.bench.gpu.parts import Figures
from polyrank.bench.gpu.plan import HYBRID, LLAMA, Plan, quantised_experts, random_routing, random_weight
from polyrank.bench.synthetic_model import SyntheticModel
from polyrank.core.scheduler.output import Chunk, SchedulerOutput
from polyrank.core.worker.batch_descriptor import BatchDescriptor
from polyrank.core.worker.graphs import StepGraphs
from polyrank.core.worker.input_batch import InputBatch
from polyrank.core.worker.self_check import run_sampling_kernels
from polyrank.errors import PolyrankError
from polyrank.kernels.base import Kernels
from polyrank.kernels.reference import relative_error
from polyrank.kernels.triton import TritonKernels
from polyrank.kernels.triton.comparison import compared
from polyrank.layers.cache_spec import attention_specs
from polyrank.lora.memory.slots import Load
from polyrank.lora.weights import LoraWeights, ModuleWeights

KERNEL_ERROR = 2  # the most allowed
# A step has a dozen roundings on the way. In the comparison with gather and bmm, both sides round.
_ALLOWED = {"graph_replay": 4, "gather_and_bmm": 2 * KERNEL_ERROR}
_RANKS = 64, 16, 5  # the first slot is then reloaded with an adapter on the embedding, the head and the norms


def error_figures(plan: Plan, errors: Mapping[str, float]) -> Figures:
    """Yields relative errors in epsilons, and then raises if any is more than is allowed."""
    epsilons = {name: error / torch.finfo(plan.dtype).eps for name, error in errors.items()}
    yield from ((f"{name}_error", error) for name, error in epsilons.items() if math.isfinite(error))
    failed = [f"{name} by {error:.3g}" for name, error in epsilons.items() if error > _ALLOWED.get(name, KERNEL_ERROR)]
    if failed:
        raise PolyrankError(f"Too many epsilons from the reference: {', '.join(failed)}")


def _one_layer_model(plan: Plan, shape: str, kernels: Kernels) -> SyntheticModel:
    model = plan.model(shape, kernels, num_hidden_layers=1)
    synthetic = SyntheticModel(model, plan.batch, 2 * plan.context, 2 * plan.context, _RANKS, eager=True)
    layout = model.layout
    hidden = model.decoder.residual.width
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    tokens = torch.tensor(sorted({1, *synthetic.step([0], 0, 3).chunks[0].tokens}))
    own_rows: dict[str, Any] = {"tokens": tokens, "rows": noise(len(tokens), hidden) * hidden**-0.5}
    updates = {
        target.module: ModuleWeights(shift=noise(hidden) / 4) for target in layout.targets if target.kind == "norm"
    }
    for table in layout.tables.values():
        updates[table.module] = ModuleWeights(
            noise(2, table.inputs), noise(table.outputs, 2), hidden**-0.5 / 4, **own_rows
        )
    packed = layout.pack(LoraWeights(updates))
    synthetic.pool.load(Load(packed, 0, tuple(range(len(packed.pages)))))
    return synthetic


def _chunks(synthetic: SyntheticModel, slots: Sequence[int | None], start: int, tokens: int = 1) -> list[Chunk]:
    chunks = zip(slots, synthetic.step(slots, start, tokens).chunks, strict=True)
    return [chunk._replace(embedding_head_lora=slot == 0) for slot, chunk in chunks]


def _with_a_prompt(plan: Plan, synthetic: SyntheticModel, slots: Sequence[int | None]) -> list[Chunk]:
    """A mixed step: the first sequence computes a chunk of its prompt, and the others decode."""
    decodes = [(slot, plan.context, 1) for slot in slots[1:]]
    return synthetic.uneven_step([(slots[0], 1, plan.arriving_tokens), *decodes]).chunks


class _Replays:
    def __init__(self, synthetic: SyntheticModel) -> None:
        self._forward = synthetic.runner.forward
        self._graphs = StepGraphs(self._forward)

    def logits(self, chunks: Sequence[Chunk], filled: bool = True) -> Tensor:
        """Replays the chunks' graph: on the chunks if `filled`, and otherwise on nothing but padding."""
        self._graphs.replay(self._upload(chunks, filled))
        return self._forward.logits[: len(chunks)]

    def eager_logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """Launches the graph's kernels one by one, and then undoes their changes to the logits and the states."""
        states = self._forward.cache.states.clone()
        self._graphs.run_eagerly(self._upload(chunks, filled=True))
        logits = self._forward.logits[: len(chunks)].to(torch.float32, copy=True)
        self._forward.logits.zero_()
        self._forward.cache.states.copy_(states)
        return logits

    def _upload(self, chunks: Sequence[Chunk], filled: bool) -> BatchDescriptor:
        rows = InputBatch(chunks)
        descriptor = self._graphs.descriptor(rows) or self._forward.describe(rows)
        self._forward.upload(descriptor, rows if filled else InputBatch([]))
        return descriptor


def check_shape(plan: Plan, shape: str) -> Figures:
    kernels = plan.kernels()
    reference = plan.kernels("reference")
    synthetic = _one_layer_model(plan, shape, kernels)
    mixed = [(1, 2, None)[3 * row // plan.batch] for row in range(plan.batch)]
    with compared(kernels) as errors:
        for chunks in (
            _chunks(synthetic, [1], plan.context // 3, plan.context),  # FlashAttention, and tall tiles of adapters
            _chunks(synthetic, [0], plan.context, 3),  # split attention, and embedding and head LoRA
            _chunks(synthetic, mixed, plan.context),
        ):
            synthetic.runner.launch(SchedulerOutput(chunks=chunks))()
        run_sampling_kernels(kernels, synthetic.model.decoder.vocabulary.size)

    reference_model = _one_layer_model(plan, shape, reference)
    worst = 0.0
    reference_model.runner.forward.kv.copy_(synthetic.runner.forward.kv)
    replays = _Replays(synthetic)
    expected = _Replays(reference_model)
    batches: list[Sequence[int | None]] = [[None], mixed, (0, 1, None)[: plan.batch]]
    steps = [_chunks(synthetic, slots, plan.context + number) for number, slots in enumerate(batches, 3)]
    for seed, chunks in enumerate([*steps, _with_a_prompt(plan, synthetic, mixed)], len(_RANKS)):
        replays.logits(chunks, filled=False)
        for model in synthetic, reference_model:  # after the capture
            model.load(1, seed)
        worst = max(worst, relative_error(replays.logits(chunks), expected.logits(chunks)))
    yield from error_figures(plan, errors | {"graph_replay": worst})


def check_fp8_kv(plan: Plan) -> Figures:
    """Replays are left out: the reference would round some of its keys the other way."""
    kernels = plan.kernels(fp8_kv=True)
    model = plan.model(LLAMA, kernels, num_hidden_layers=1)
    scales = attention_specs(model.decoder.cache_specs)[0].scales
    assert scales is not None
    scales.copy_(2.0 ** -(torch.arange(scales.numel()).view_as(scales) % 3))
    synthetic = SyntheticModel(model, plan.batch, 2 * plan.context, 2 * plan.context, [], eager=True)
    with compared(kernels) as errors:
        for step in (
            synthetic.step([None], plan.context // 3, plan.context),
            synthetic.step([None], plan.context, 3),
            synthetic.step([None] * plan.batch, plan.context),
        ):
            synthetic.runner.launch(step)()
    yield from error_figures(plan, {name: errors[name] for name in ("rotate_and_store", "attention")})


def check_format(plan: Plan, form: str) -> Figures:
    kernels = plan.kernels()
    assert isinstance(kernels, TritonKernels)
    reference = plan.kernels("reference")
    worst = 0.0
    for linear in plan.model(LLAMA, kernels, num_hidden_layers=1).decoder.linears():
        weight = random_weight(kernels, linear.weight, form)
        plain = random_weight(reference, linear.weight, form)
        for rows in sorted({1, plan.batch, plan.context, kernels.most_fused_rows + 1}):
            x = torch.randn(rows, weight.inputs, dtype=plan.dtype, device=plan.device)
            out = kernels.empty((rows, weight.outputs), plan.dtype)
            expected = kernels.empty((rows, weight.outputs), torch.float32)
            kernels.linear(out, x, weight, None)
            reference.linear(expected, x.float(), plain, None)
            worst = max(worst, relative_error(out, expected))
    yield from error_figures(plan, {"linear": worst})


def check_family(plan: Plan, shape: str) -> Figures:
    """Checks the kernels of one of `FAMILY_SHAPES`.

    A replay is compared with the same kernels run eagerly: in float32, a router would choose other experts.
    """
    kernels = plan.kernels()
    ranks = plan.rank + 1, 5
    length = plan.context + 2
    synthetic = SyntheticModel(plan.family_model(shape, kernels), plan.batch, length, 2 * length, ranks, eager=True)
    mixed = [(0, 1, None)[3 * row // plan.batch] for row in range(plan.batch)]
    with compared(kernels) as errors:
        for step in (
            synthetic.uneven_step([(0, 1, plan.context), (None, 0, 3)]),  # tall tiles, and the delta rule by chunks
            synthetic.step([None], plan.context),
            synthetic.step(mixed, plan.context),
        ):
            synthetic.runner.launch(step)()

    replays = _Replays(synthetic)
    steps = synthetic.step(mixed, plan.context + 1).chunks, _with_a_prompt(plan, synthetic, mixed)
    worst = 0.0
    for seed, chunks in enumerate(steps, len(ranks)):
        replays.logits(chunks, filled=False)
        synthetic.load(1, seed)  # after the capture
        expected = replays.eager_logits(chunks)
        worst = max(worst, relative_error(replays.logits(chunks), expected))
    yield from error_figures(plan, errors | {"graph_replay": worst})


def check_expert_format(plan: Plan, form: str) -> Figures:
    kernels = plan.kernels()
    reference = plan.kernels("reference")
    like, choices = plan.family_model(HYBRID, kernels).decoder.experts()[0]
    layer = quantised_experts(kernels, like, form)
    plain = quantised_experts(reference, like, form)
    worst = 0.0
    for rows in plan.batch, 2 * plan.context:
        x = torch.randn(rows, layer.down.outputs, dtype=plan.dtype, device=plan.device)
        routing = random_routing(plan, rows, layer.count, choices)
        out = torch.empty_like(x)
        expected = torch.empty_like(x, dtype=torch.float32)
        kernels.experts(out, x, *routing, layer, None)
        reference.experts(expected, x.float(), *routing, plain, None)
        worst = max(worst, relative_error(out, expected))
    yield from error_figures(plan, {"experts": worst})
