"""`polyrank bench roofline`: what this processor can do, and how much of that each kernel and each step reaches."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

import torch
from rich.table import Table

from polyrank import tracing
from polyrank.bench.serving.client import BenchError, Report
from polyrank.bench.synthetic_model import SyntheticModel, Work
from polyrank.core.config import EngineConfig
from polyrank.core.scheduler.output import SchedulerOutput
from polyrank.core.worker import host_limits, memory_plan
from polyrank.kernels import select_kernels
from polyrank.kernels.cpu import CpuKernels

# The `mixed` workload, halfway through an answer.
BATCH = 16
PROMPT = 128
CONTEXT = 160
RANK = 16
_PROBE_BYTES = 1 << 30
_PROBE_FLOPS = 10**10
_READERS = (
    (1, 0),
    (1, 2048),
    (1, 8192),
    (2, 0),
    (2, 4096),
    (4, 0),
    (4, 1024),
    (8, 0),
)  # streams, and bytes fetched ahead
_KINDS = {"adapted_linear": "linear", "gated_linear": "linear", "lora": "linear"}


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Probes:
    def __init__(self, kernels: CpuKernels, fraction: float) -> None:
        self._kernels = kernels
        self._flops = int(_PROBE_FLOPS * fraction)
        huge_pages = max(1, int(fraction * _PROBE_BYTES) >> 21)
        self._memory = kernels.empty((huge_pages << 21,), torch.uint8).fill_(1)

    def rates(self) -> Work:
        """Measures bandwidth and arithmetic. Each is the best of several tries, or of several ways to read."""
        reading = min(
            _seconds(partial(self._kernels.probe_memory, self._memory, streams, ahead)) for streams, ahead in _READERS
        )
        multiplying = min(_seconds(partial(self._kernels.probe_arithmetic, self._flops)) for _ in range(3))
        return Work(len(self._memory) / reading, self._flops / multiplying)


def _profile(synthetic: SyntheticModel, step: SchedulerOutput, repeats: int) -> dict[str, float]:
    """Returns the median seconds of the whole step from launch to tokens, and of each kind of kernel in it."""
    synthetic.runner.launch(step)()
    runs = []
    for _ in range(repeats):
        with tracing.record() as recording:
            seconds = Counter({"step": round(1e9 * _seconds(lambda: synthetic.runner.launch(step)()))})
        for span in recording.spans:
            if span.category == "kernel":
                seconds[_KINDS.get(span.name, span.name)] += span.end - span.start
        runs.append(seconds + Counter({"host": 2 * seconds["step"] - seconds.total()}))
    return {kind: statistics.median(run[kind] for run in runs) / 1e9 for kind in runs[0]}


def _limits(work: Mapping[str, Work], rates: Work) -> dict[str, float]:
    matmuls = work["linear"] + work["adapters"]
    parts = {"step": matmuls + work["attention"], "linear": matmuls, "attention": work["attention"]}
    return {kind: part.seconds(rates) for kind, part in parts.items()}


def open_synthetic_model(config: EngineConfig, length: int, ranks: list[int]) -> SyntheticModel:
    host_limits.fit_threads()
    checkpoint = config.open_checkpoint()
    kernels = select_kernels("cpu", torch.device("cpu"), memory_plan.choose_dtype(config.dtype, checkpoint.dtype))
    with checkpoint.weights(kernels) as weights:
        model, _ = checkpoint.load(weights, length)
    if model.encoders:
        raise BenchError("This benchmark takes a text model")
    return SyntheticModel(model, BATCH, length, 4 * PROMPT, ranks)


def measure(config: EngineConfig, rounds: int, fraction: float = 1.0) -> Report:
    """Times the steps and the probes side by side in each round. Every figure is the median of the rounds."""
    synthetic = open_synthetic_model(config, CONTEXT + 1, [RANK] * BATCH + [8] * BATCH + [256])
    assert isinstance(synthetic.kernels, CpuKernels)
    low = list(range(BATCH, 2 * BATCH))
    steps = {
        "decode": synthetic.step([None] * BATCH, CONTEXT),
        "decode, adapters": synthetic.step(range(BATCH), CONTEXT),
        "decode, rank 8": synthetic.step(low, CONTEXT),
        "decode, rank 8 and one of 256": synthetic.step([*low[1:], 2 * BATCH], CONTEXT),
        "decode, one row": synthetic.step([0], CONTEXT),
        "prefill": synthetic.step([None] * 4, 0, PROMPT),
        "prefill, adapters": synthetic.step(range(4), 0, PROMPT),
    }
    probes = Probes(synthetic.kernels, fraction)
    work = {name: synthetic.work(step) for name, step in steps.items()}
    rates = []
    times = []
    for _ in range(rounds):
        rates.append(probes.rates())
        repeats = {name: max(1, round(fraction * (5 if "prefill" in name else 30))) for name in steps}
        times.append({name: _profile(synthetic, step, repeats[name]) for name, step in steps.items()})

    def figures(name: str, kind: str) -> dict[str, float]:
        found = {"ms": 1000 * statistics.median(timing[name].get(kind, 0) for timing in times)}
        limits = [_limits(work[name], rate) for rate in rates]
        if kind in limits[0]:
            shares = (limit[kind] / timing[name][kind] for limit, timing in zip(limits, times, strict=True))
            found["share_of_limit"] = statistics.median(shares)
        return found

    even = "decode, rank 8"
    uneven = "decode, rank 8 and one of 256"
    predicted = (_limits(work[uneven], rate)["step"] / _limits(work[even], rate)["step"] for rate in rates)
    return {
        "kernels": synthetic.kernels.name,
        "threads": torch.get_num_threads(),
        "bytes_per_second": statistics.median(rate.bytes for rate in rates),
        "flops": statistics.median(rate.flops for rate in rates),
        "steps": {name: {kind: figures(name, kind) for kind in times[0][name]} for name in steps},
        "high_rank_cost": statistics.median(timing[uneven]["step"] / timing[even]["step"] for timing in times),
        "high_rank_cost_predicted": statistics.median(predicted),
    }


def table(report: Report) -> Table:
    machine = f"{report['bytes_per_second'] / 1e9:.1f} GB/s and {report['flops'] / 1e9:.0f} GFLOP/s"
    cost = report["high_rank_cost"]
    predicted = report["high_rank_cost_predicted"]
    result = Table(
        "Step",
        "Part",
        "Time",
        "Share of its limit",
        title=f"{report['kernels']}, {report['threads']} threads: {machine}",
        caption=f"The adapter of rank 256 makes a step {cost:.2f} times as long; its work predicts {predicted:.2f}",
    )
    for name, parts in report["steps"].items():
        for kind, measured in sorted(parts.items(), key=lambda part: -part[1]["ms"]):
            share = f"{measured['share_of_limit']:.0%}" if "share_of_limit" in measured else ""
            result.add_row(name if kind == "step" else "", kind.replace("_", " "), f"{measured['ms']:.2f} ms", share)
        result.add_section()
    return result
