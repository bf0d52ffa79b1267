"""Times the decoder's steps, without scheduler or HTTP. Each ratio comes from interleaved timings."""

import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from polyrank.bench.gpu.kernel_checks import error_figures
from polyrank.bench.gpu.parts import Figures
from polyrank.bench.gpu.plan import LLAMA, Plan, random_weight
from polyrank.bench.gpu.timing import call_seconds, medians, step_seconds
from polyrank.bench.synthetic_model import PROJECTIONS, SyntheticModel, Work, projections, random_lora_weights
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.output import Sample, SchedulerOutput
from polyrank.kernels.interface import LoraRows
from polyrank.kernels.reference import relative_error
from polyrank.lora.memory.pool import tile_tables
from polyrank.models.checkpoint import LoadedModel

_TOP_P = Sample(SamplingParams(temperature=0.7, top_p=0.9), seed=0, index=0, banned=(), history=None)


def _rates(plan: Plan) -> Work:
    """Measures the device's memory bandwidth and arithmetic rate.

    The first is the faster of reading and copying far more than the caches hold. The second is cuBLAS on large squares.
    """
    source, copy = torch.randn(2, 8, plan.side, plan.side, dtype=plan.dtype, device=plan.device)
    calls = source.sum, partial(copy.copy_, source), partial(torch.mm, source[0], source[1], out=copy[0])
    reading, copying, matmul = call_seconds(plan, *calls)
    return Work(source.nbytes / min(reading, copying / 2), 2 * plan.side**3 / matmul)


def _decode_model(plan: Plan, model: LoadedModel) -> SyntheticModel:
    return SyntheticModel(model, plan.batch, plan.context, plan.batch, [plan.rank] * plan.adapters)


def _decode(plan: Plan, synthetic: SyntheticModel, rates: Work) -> Figures:
    batches: list[Sequence[int | None]] = [[None] * plan.batch, plan.slots(), [None]]
    steps = [synthetic.step(slots, plan.context - 1) for slots in batches]
    base, adapted, single = step_seconds(plan, synthetic, plan.steps, *steps)
    yield "tokens_per_second", plan.batch / base
    yield "share_of_memory_roofline", sum(synthetic.work(steps[0]).values(), Work()).bytes / rates.bytes / base
    yield "with_adapters_tokens_per_second", plan.batch / adapted
    yield "with_adapters_share_of_base", base / adapted
    yield "one_sequence_tokens_per_second", 1 / single


def _prefill(plan: Plan, model: LoadedModel, rates: Work) -> Figures:
    synthetic = SyntheticModel(model, 2, plan.prompt, 2 * plan.prompt, [plan.rank] * 2, eager=True)
    steps = synthetic.step([None, None], 0, plan.prompt), synthetic.step([0, 1], 0, plan.prompt)
    base, adapted = step_seconds(plan, synthetic, min(2, plan.steps), *steps)
    yield "prefill_tokens_per_second", 2 * plan.prompt / base
    yield "prefill_share_of_arithmetic_peak", sum(synthetic.work(steps[0]).values(), Work()).flops / rates.flops / base
    yield "prefill_with_adapters_share_of_base", base / adapted


def _gather_and_bmm(out: Tensor, x: Tensor, a: Tensor, b: Tensor, slots: Tensor) -> None:
    """Adds LoRA's output the baseline way, in plain torch. `a` and `b` are [adapters, rank, width]."""
    out += torch.bmm(torch.bmm(x[:, None], a.index_select(0, slots).mT), b.index_select(0, slots))[:, 0]


def _sgmv(plan: Plan, synthetic: SyntheticModel) -> Figures:
    """Times all the adapters' work in one decode step as a graph, with SGMV and with gather and bmm."""
    kernels = synthetic.kernels
    targets = synthetic.model.layout.targets
    slots = plan.slots()
    runs = [(slots.index(slot), slots.count(slot), ((slot, 1.0),)) for slot in range(plan.adapters)]
    tile_rows = kernels.lora_tile_rows(1)
    tiles, factors = (torch.from_numpy(table).to(plan.device) for table in tile_tables(runs, tile_rows))
    rows = LoraRows(synthetic.pool.table, tiles, factors, tile_rows)
    index = tiles.new_tensor(slots).long()
    adapters = [random_lora_weights(targets, plan.rank, slot).updates for slot in range(plan.adapters)]

    def stacked(target: int, field: str) -> Tensor:
        modules = [adapter[targets[target].module] for adapter in adapters]
        if field == "a":
            matrices = [module.tensors["a"] for module in modules]
        else:
            matrices = [module.tensors["b"].T * module.scale for module in modules]
        return torch.stack([matrix.to(plan.device) for matrix in matrices]).to(plan.dtype)

    ours = []
    theirs = []
    outs = []
    for name in PROJECTIONS:
        linears = projections(synthetic.model, name)
        x = torch.randn(plan.batch, linears[0].weight.inputs, dtype=plan.dtype, device=plan.device)
        outs.append([x.new_zeros(plan.batch, linears[0].weight.outputs) for _ in range(2)])
        for linear in linears:
            ours.append(partial(linear.adapt, outs[-1][0], x, rows))
            for target, columns in enumerate(outs[-1][1].split(linear.widths, 1), linear.first_target):
                theirs.append(partial(_gather_and_bmm, columns, x, stacked(target, "a"), stacked(target, "b"), index))
        if name == PROJECTIONS[0]:  # both ways must compute the same
            for call in ours[0], *theirs[: len(linears[0].widths)]:
                call()
            error = relative_error(outs[0][1], outs[0][0].float())

    def run(calls: Sequence[Callable[[], None]]) -> None:
        for call in calls:
            call()

    own, baseline = call_seconds(plan, *(kernels.capture(partial(run, calls)) for calls in (ours, theirs)))
    yield "sgmv_milliseconds_per_step", 1e3 * own
    yield "sgmv_speed_over_gather_and_bmm", baseline / own
    yield from error_figures(plan, {"gather_and_bmm": error})


def _loading(plan: Plan, synthetic: SyntheticModel) -> Figures:
    assert synthetic.runner.graphs
    before = synthetic.runner.graphs.captures
    synthetic.load(0, seed=plan.adapters)
    synthetic.runner.launch(synthetic.step(plan.slots(), plan.context - 1))()
    yield "captures_from_loading_an_adapter", synthetic.runner.graphs.captures - before


def _milliseconds_and_roofline(
    name: str, synthetic: SyntheticModel, step: SchedulerOutput, seconds: float, rates: Work
) -> Figures:
    yield f"{name}_milliseconds", 1e3 * seconds
    yield f"{name}_share_of_roofline", sum(synthetic.work(step).values(), Work()).seconds(rates) / seconds


def device_rates(plan: Plan) -> Figures:
    rates = _rates(plan)
    yield "memory_gigabytes_per_second", rates.bytes / 1e9
    yield "teraflops", rates.flops / 1e12


def decode(plan: Plan, shape: str) -> Figures:
    synthetic = _decode_model(plan, plan.model(shape, plan.kernels()))
    yield from _decode(plan, synthetic, _rates(plan))
    yield from _sgmv(plan, synthetic)
    yield from _loading(plan, synthetic)  # last, since it replaces an adapter


def prefill(plan: Plan, shape: str) -> Figures:
    yield from _prefill(plan, plan.model(shape, plan.kernels()), _rates(plan))


def quantised(plan: Plan, form: str) -> Figures:
    model = plan.model(LLAMA, plan.kernels())
    for linear in model.decoder.linears():
        linear.weight = random_weight(linear.kernels, linear.weight, form)
    rates = _rates(plan)
    yield from _decode(plan, _decode_model(plan, model), rates)
    yield from _prefill(plan, model, rates)


def fp8_kv(plan: Plan) -> Figures:
    model = plan.model(LLAMA, plan.kernels(fp8_kv=True))
    yield from _decode(plan, _decode_model(plan, model), _rates(plan))


def mixed_steps(plan: Plan) -> Figures:
    """Times a step in which a prompt takes the place of one decoding sequence, beside a step without it.

    The runner has as many batch slots as a server's, since a mixed graph is padded to hold them.
    """
    synthetic = SyntheticModel(
        plan.model(LLAMA, plan.kernels()),
        sequences=plan.large_batch,
        length=plan.context,
        step_tokens=plan.large_batch + plan.arriving_tokens,
        ranks=[plan.rank] * plan.adapters,
        kv_tokens=plan.batch * plan.context,
    )
    decoding = [(slot, plan.context - 1, 1) for slot in plan.slots()]
    mixed = synthetic.uneven_step([(0, 0, plan.arriving_tokens), *decoding[1:]])
    mixed_seconds, decode_seconds = step_seconds(plan, synthetic, plan.steps, mixed, synthetic.uneven_step(decoding))
    yield from _milliseconds_and_roofline("mixed_step", synthetic, mixed, mixed_seconds, _rates(plan))
    yield "mixed_step_over_decode_step", mixed_seconds / decode_seconds
    assert synthetic.runner.graphs
    yield "eager_steps", synthetic.runner.steps_by_adapters.total() - synthetic.runner.graphs.replays


def large_batch(plan: Plan) -> Figures:
    """Times decode steps of the base model, with adapters, and with adapters and top-p."""
    model = plan.model(LLAMA, plan.kernels())
    synthetic = SyntheticModel(model, plan.large_batch, plan.context, plan.large_batch, [plan.rank] * plan.adapters)
    base = synthetic.step([None] * plan.large_batch, plan.context - 1)
    adapted = synthetic.step(plan.slots(plan.large_batch), plan.context - 1)
    sampled = dataclasses.replace(adapted, chunks=[chunk._replace(output=_TOP_P) for chunk in adapted.chunks])
    base_seconds, adapted_seconds, sampled_seconds = step_seconds(plan, synthetic, plan.steps, base, adapted, sampled)
    yield "tokens_per_second", plan.large_batch / base_seconds
    yield from _milliseconds_and_roofline("step", synthetic, base, base_seconds, _rates(plan))
    yield "with_adapters_share_of_base", base_seconds / adapted_seconds
    yield "with_top_p_share_of_greedy", adapted_seconds / sampled_seconds


def uneven_contexts(plan: Plan) -> Figures:
    """Times a decode step in which one context is long, beside a step in which none is."""
    model = plan.model(LLAMA, plan.kernels())
    kv_tokens = plan.batch * plan.context + plan.long_context
    synthetic = SyntheticModel(model, plan.batch, plan.long_context, plan.batch, [], kv_tokens=kv_tokens)
    even = [(None, plan.context - 1, 1)] * plan.batch
    uneven = synthetic.uneven_step([(None, plan.long_context - 1, 1), *even[1:]])
    uneven_seconds, even_seconds = step_seconds(plan, synthetic, plan.steps, uneven, synthetic.uneven_step(even))
    yield from _milliseconds_and_roofline("uneven_step", synthetic, uneven, uneven_seconds, _rates(plan))
    yield "uneven_step_over_even_step", uneven_seconds / even_seconds


def adapter_uploads(plan: Plan) -> Figures:
    """Times an adapter's copy to the device, and how much continuous copying slows decoding with other adapters."""
    model = plan.model(LLAMA, plan.kernels())
    synthetic = SyntheticModel(model, plan.batch, plan.context, plan.batch, [plan.rank] * (plan.adapters + 1))
    step = synthetic.step(plan.slots(), plan.context - 1)
    load = synthetic.adapter(plan.adapters, seed=0)

    def upload_seconds() -> float:
        start = time.perf_counter()
        synthetic.pool.load_in_background(load).result()
        return time.perf_counter() - start

    def step_seconds_while_uploading() -> float:
        done = threading.Event()

        def upload_until_done() -> None:
            while not done.is_set():
                upload_seconds()

        with ThreadPoolExecutor(1) as thread:
            uploading = thread.submit(upload_until_done)
            try:
                return synthetic.seconds(step, plan.steps)
            finally:
                done.set()
                uploading.result()

    upload, quiet, busy = medians(
        plan, upload_seconds, partial(synthetic.seconds, step, plan.steps), step_seconds_while_uploading
    )
    yield "megabytes", load.packed.pages.nbytes / 1e6
    yield "upload_milliseconds", 1e3 * upload
    yield "decode_while_uploading_share_of_quiet", quiet / busy


def expert_adapters(plan: Plan) -> Figures:
    """Times the hybrid's decode and prefill, alone and under adapters on all its experts and linear layers."""
    model = plan.hybrid_model(plan.kernels())
    synthetic = SyntheticModel(
        model,
        plan.batch,
        max(plan.context, plan.prompt),
        max(plan.batch, 2 * plan.prompt),
        [plan.rank] * plan.expert_adapters,
    )
    slots = plan.slots(adapters=plan.expert_adapters)
    steps = synthetic.step([None] * plan.batch, plan.context - 1), synthetic.step(slots, plan.context - 1)
    base, adapted = step_seconds(plan, synthetic, plan.steps, *steps)
    yield "tokens_per_second", plan.batch / base
    yield "with_adapters_tokens_per_second", plan.batch / adapted
    yield "with_adapters_share_of_base", base / adapted

    # A step's time follows the experts that it reads, so the ratio means little unless both steps read as many.
    (chosen,) = {buffer for buffer in model.decoder.buffers() if buffer.name == "chosen experts"}
    for name, step in zip(("last_layer", "with_adapters_last_layer"), steps, strict=True):
        synthetic.runner.launch(step)()
        yield f"{name}_experts_hit", len(synthetic.runner.forward.work[chosen][: plan.batch].cpu().unique())

    steps = synthetic.step([None, None], 0, plan.prompt), synthetic.step([slots[0], slots[-1]], 0, plan.prompt)
    base, adapted = step_seconds(plan, synthetic, min(2, plan.steps), *steps)
    yield "prefill_tokens_per_second", 2 * plan.prompt / base
    yield "prefill_with_adapters_share_of_base", base / adapted
