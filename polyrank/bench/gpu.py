"""Measures the GPU back end on random weights. Nothing is timed before it has been checked."""

import dataclasses
import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from polyrank.bench.client import Report
from polyrank.bench.gpu_checks import KERNEL_ERROR, Errors, check_format, check_shape
from polyrank.bench.gpu_plan import FORMATS, PROJECTIONS, SHAPES, Figures, Plan, random_quantised
from polyrank.bench.rig import Rig, Work, random_changes
from polyrank.core.step import Step
from polyrank.kernels.interface import LoraRows
from polyrank.lora.pool import tile_tables
from polyrank.models.checkpoint import Model

logger = logging.getLogger(__name__)


def _medians(plan: Plan, *timings: Callable[[], float]) -> list[float]:
    """They take turns, so that a change of clock speed falls on all."""
    rounds = [[timing() for timing in timings] for _ in range(plan.rounds)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def _call_seconds(plan: Plan, *calls: Callable[[], object]) -> list[float]:
    def timing(call: Callable[[], object]) -> float:
        call()
        torch.get_device_module(plan.device).synchronize(plan.device)
        start = time.perf_counter()
        for _ in range(plan.steps):
            call()
        torch.get_device_module(plan.device).synchronize(plan.device)
        return (time.perf_counter() - start) / plan.steps

    return _medians(plan, *(partial(timing, call) for call in calls))


def _step_seconds(plan: Plan, rig: Rig, repeats: int, *steps: Step) -> list[float]:
    return _medians(plan, *(partial(rig.seconds, step, repeats) for step in steps))


def _rates(plan: Plan) -> Work:
    """The faster of reading and copying far more than the caches hold, and cuBLAS on large squares."""
    source, copy = torch.randn(2, 8, plan.side, plan.side, dtype=plan.dtype, device=plan.device)
    calls = source.sum, partial(copy.copy_, source), partial(torch.mm, source[0], source[1], out=copy[0])
    reading, copying, product = _call_seconds(plan, *calls)
    return Work(source.nbytes / min(reading, copying / 2), 2 * plan.side**3 / product)


def _decode_rig(plan: Plan, model: Model) -> Rig:
    return Rig(model, plan.batch, plan.context, plan.batch, [plan.rank] * plan.adapters)


def _decode(plan: Plan, rig: Rig, rates: Work) -> Figures:
    batches: list[Sequence[int | None]] = [[None] * plan.batch, plan.slots(), [None]]
    steps = [rig.step(slots, plan.context - 1) for slots in batches]
    base, adapted, single = _step_seconds(plan, rig, plan.steps, *steps)
    yield "tokens_per_second", plan.batch / base
    yield "share_of_memory_roofline", sum(rig.work(steps[0]).values(), Work()).bytes / rates.bytes / base
    yield "with_adapters_tokens_per_second", plan.batch / adapted
    yield "with_adapters_share_of_base", base / adapted
    yield "one_sequence_tokens_per_second", 1 / single


def _prefill(plan: Plan, model: Model, rates: Work) -> Figures:
    rig = Rig(model, 2, plan.prompt, 2 * plan.prompt, [plan.rank] * 2, eager=True)
    steps = rig.step([None, None], 0, plan.prompt), rig.step([0, 1], 0, plan.prompt)
    base, adapted = _step_seconds(plan, rig, min(2, plan.steps), *steps)
    yield "prefill_tokens_per_second", 2 * plan.prompt / base
    yield "prefill_share_of_arithmetic_peak", sum(rig.work(steps[0]).values(), Work()).flops / rates.flops / base
    yield "prefill_with_adapters_share_of_base", base / adapted


def _gather_and_bmm(out: Tensor, x: Tensor, a: Tensor, b: Tensor, slots: Tensor) -> None:
    """`a` and `b` are [adapters, rank, width]."""
    out += torch.bmm(torch.bmm(x[:, None], a.index_select(0, slots).mT), b.index_select(0, slots))[:, 0]


def _sgmv(plan: Plan, rig: Rig) -> Figures:
    """All the adapters' work in one decode step, both ways, as graphs."""
    kernels, targets, slots = rig.kernels, rig.model.layout.targets, plan.slots()
    runs = [(slots.index(slot), slots.count(slot), ((slot, 1.0),)) for slot in range(plan.adapters)]
    tiles, factors = (torch.from_numpy(each).to(plan.device) for each in tile_tables(runs, kernels.lora_tile_rows(1)))
    rows, index = LoraRows(rig.pool.table, tiles, factors, kernels.lora_tile_rows(1)), tiles.new_tensor(slots).long()
    adapters = [random_changes(targets, plan.rank, slot).updates for slot in range(plan.adapters)]

    def stacked(target: int, field: str) -> Tensor:
        updates = [each[targets[target].module] for each in adapters]
        matrices = [each.tensors["a"] if field == "a" else each.tensors["b"].T * each.scale for each in updates]
        return torch.stack([each.to(plan.device) for each in matrices]).to(plan.dtype)

    ours, theirs, outs = [], [], []
    for name in PROJECTIONS:
        linears = [getattr(layer, name) for layer in rig.model.decoder.layers]
        x = torch.randn(plan.batch, linears[0].weight.inputs, dtype=plan.dtype, device=plan.device)
        outs.append([x.new_zeros(plan.batch, linears[0].weight.outputs) for _ in range(2)])
        for linear in linears:
            ours.append(partial(linear.adapt, outs[-1][0], x, rows))
            for target, columns in enumerate(outs[-1][1].split(linear.widths, 1), linear.first_target):
                theirs.append(partial(_gather_and_bmm, columns, x, stacked(target, "a"), stacked(target, "b"), index))
        if name == PROJECTIONS[0]:  # both ways must compute the same
            for call in ours[0], *theirs[: len(linears[0].widths)]:
                call()
            (errors := Errors(plan.dtype, 2 * KERNEL_ERROR)).note("gather_and_bmm", outs[0][1], outs[0][0].float())
            yield from errors.figures()

    def run(calls: Sequence[Callable[[], None]]) -> None:
        for call in calls:
            call()

    own, baseline = _call_seconds(plan, *(kernels.capture(partial(run, calls)) for calls in (ours, theirs)))
    yield "sgmv_milliseconds_per_step", 1e3 * own
    yield "sgmv_speed_over_gather_and_bmm", baseline / own


def _loading(plan: Plan, rig: Rig) -> Figures:
    assert rig.runner.graphs
    before = rig.runner.graphs.captures
    rig.load(0, seed=plan.adapters)
    rig.runner.launch(rig.step(plan.slots(), plan.context - 1))()
    yield "captures_from_loading_an_adapter", rig.runner.graphs.captures - before


def _quantised(plan: Plan, model: Model, form: str, rates: Work) -> Figures:
    """Replaces the weights of the model's layers."""
    for layer, name in itertools.product(model.decoder.layers, PROJECTIONS):
        linear = getattr(layer, name)
        weight = linear.kernels.pack_quantised(random_quantised(linear.weight, form))
        setattr(layer, name, dataclasses.replace(linear, weight=weight))
    yield from _decode(plan, _decode_rig(plan, model), rates)
    yield from _prefill(plan, model, rates)


def _shape_parts(plan: Plan, shape: str, rates: Work, formats: Sequence[str]) -> Iterator[tuple[str, Figures]]:
    yield f"{shape} checks", check_shape(plan, shape)
    if shape in plan.untimed:
        return
    model = plan.model(shape, plan.kernels())
    rig = _decode_rig(plan, model)  # kept to the end: torch cannot capture into a pool whose graphs have all gone
    yield f"{shape} decode", itertools.chain(_decode(plan, rig, rates), _sgmv(plan, rig), _loading(plan, rig))
    yield f"{shape} prefill", _prefill(plan, model, rates)
    for form in formats:
        yield f"{shape} {form} checks", check_format(plan, model.decoder, form)
        if form not in plan.untimed:
            yield f"{shape} {form}", _quantised(plan, model, form, rates)


def _parts(plan: Plan) -> Iterator[tuple[str, Figures]]:
    """The most wanted first."""
    rates = _rates(plan)
    name = torch.cuda.get_device_name(plan.device) if plan.device.type == "cuda" else "CPU (interpreter)"
    yield name, iter([("memory_gigabytes_per_second", rates.bytes / 1e9), ("teraflops", rates.flops / 1e12)])
    for number, shape in enumerate(SHAPES):
        yield from _shape_parts(plan, shape, rates, [] if number else list(FORMATS))


def measure(plan: Plan, seconds: float) -> Report:
    """After `seconds`, it finishes the part that it is in and leaves the rest out."""
    report: Report = {}
    start, complete = time.monotonic(), True
    for part, figures in _parts(plan):
        if report and time.monotonic() - start > seconds:
            logger.warning("Out of time before %s; raise --seconds for the rest", part)
            complete = False
            break
        logger.info("Measuring %s", part)
        report[part] = dict(figures)
    return report | {"run": {"seconds": time.monotonic() - start, "complete": int(complete)}}
