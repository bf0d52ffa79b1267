"""`polyrank bench host`: the host's time for a step, with the real scheduler, runner and sampler but a stub model."""

import gc
import itertools
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from transformers import LlamaConfig

from polyrank.bench.engine.host_traffic import LONGEST_ANSWER, VOCABULARY, Case, cases, fill_cache, requests
from polyrank.bench.serving.client import BenchError, Report
from polyrank.bench.synthetic_model import RandomWeights, random_lora_weights, random_model
from polyrank.core.engine import tune_interpreter
from polyrank.core.engine_core.channel import encode
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.loop import EngineLoop
from polyrank.core.scheduler.output import RunnerOutput, SchedulerOutput, StepOutputs
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.worker.model_runner import ModelRunner
from polyrank.kernels.cuda import TOKEN_BUCKETS, decode_bucket
from polyrank.kernels.interface import PAGE_TOKENS, ceil_div
from polyrank.kernels.reference import ReferenceKernels
from polyrank.kernels.sampling import SamplingInputs
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.plan import AdapterPlan

_TINY: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


class _Stub(ReferenceKernels):
    """A device that takes no time, and has a GPU's graphs."""

    token_buckets = TOKEN_BUCKETS

    def bucket(self, rows: int) -> int:
        return decode_bucket(rows)

    def run(self, calls: Callable[[], None]) -> None:
        pass

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def sample(self, tokens: Tensor, logits: Tensor, inputs: SamplingInputs) -> None:
        tokens.fill_(1)


class _Launch(NamedTuple):
    time: float  # of the processor, for the engine's thread: that covers its whole loop, and no waiting
    sequences: int
    prompt_tokens: int  # of all requests that have started


class _Timed(ModelRunner):
    """Reports each launch, on the engine's thread."""

    on_launch: Callable[[SchedulerOutput], None]

    def overlap(self) -> None:
        """Does nothing, so that two steps are in flight but all is done on one thread, as it is for a GPU."""

    def launch(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        self.on_launch(step)
        return super().launch(step)


class _Encoder:
    """Encodes each step's outputs as for the front end's process, and drops them: reading them is not engine work."""

    def deliver(self, outputs: StepOutputs) -> None:
        encode(outputs)

    def fail_all(self, reason: str) -> None:
        pass


def _run(case: Case) -> dict[str, float]:
    """Times the steps of a full batch. Each request that starts is replaced in the queue by a new one."""
    before = psutil.Process().memory_info().rss
    length = case.prompt + LONGEST_ANSWER
    kernels = _Stub(torch.device("cpu"), torch.float32)
    model = random_model(LlamaConfig(vocab_size=VOCABULARY, **_TINY), RandomWeights(kernels), length)
    loras = [random_lora_weights(model.layout.targets, 1, seed) for seed in range(case.adapters)]
    plans = [AdapterPlan(((model.layout.adapter(model.layout.describe(lora)), 1.0),)) for lora in loras]
    weights = {plan.adapters[0].digest: model.layout.pack(lora) for plan, lora in zip(plans, loras, strict=True)}
    slots = case.adapter_slots
    limits = SchedulerLimits(
        sequences=case.batch,
        step_tokens=4096,
        step_tiles=1,
        kv_pages=case.batch * ceil_div(length, PAGE_TOKENS),
        page_tokens=PAGE_TOKENS,
        adapter_slots=slots,
        adapter_pages=slots,
        encoder_rows=1,
        feature_values=1,
        step_load_pages=slots,
    )
    pool = AdapterPool(kernels, model.layout, slots=slots, pages=slots, max_rank=1)
    runner = _Timed(model, pool, limits, length, eager=False, processed_logprobs=False)
    scheduler = Scheduler(limits)
    fill_cache(scheduler.kv, case, PAGE_TOKENS)
    filling = 3 * ceil_div(case.batch * case.prompt, limits.step_tokens - case.batch) + case.steps // 8
    traffic = requests(case, plans, weights)
    first = list(itertools.islice(traffic, case.batch + case.queue))
    later = deque(itertools.islice(traffic, filling + case.steps))
    launches: list[_Launch] = []
    done = threading.Event()

    def on_launch(step: SchedulerOutput) -> None:
        if done.is_set():
            return
        launches.append(_Launch(time.thread_time(), len(step.batch_slots), scheduler.counts.prompt_tokens))
        for _ in range(min(len(later), case.batch + case.queue - len(scheduler.running) - len(scheduler.waiting))):
            loop.submit([later.popleft()])
        if len(launches) > filling + case.steps:
            done.set()

    runner.on_launch = on_launch
    loop = EngineLoop(scheduler, runner, depth=2, stall_seconds=600, listener=_Encoder())
    tune_interpreter()
    loop.submit(first)
    del first
    while not done.wait(0.5):
        if loop.problem:
            raise BenchError(loop.problem)
    loop.close()
    grown = psutil.Process().memory_info().rss - before
    gc.unfreeze()  # or this run's garbage would stay
    measured = launches[filling:]
    times = [1000 * (end.time - start.time) for start, end in itertools.pairwise(measured)]
    return {
        "median_ms": statistics.median(times),
        "mean_ms": statistics.mean(times),
        "sequences_per_step": statistics.mean(launch.sequences for launch in measured),
        "admissions_per_step": (measured[-1].prompt_tokens - measured[0].prompt_tokens) / case.prompt / len(times),
        "memory_mib": grown / 2**20,
    }


def measure(repeats: int, fraction: float = 1.0) -> Report:
    runs = [{name: _run(case) for name, case in cases(fraction).items()} for _ in range(repeats)]
    return {
        name: {figure: statistics.median(run[name][figure] for run in runs) for figure in figures}
        for name, figures in runs[0].items()
    }
