"""`polyrank bench host`: the host's time for a step, with the real scheduler, runner and sampler but a stub model."""

import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import LlamaConfig

from polyrank.bench.serving.client import BenchError, Report
from polyrank.bench.synthetic_model import RandomWeights, random_lora_weights, random_model
from polyrank.core.engine import tune_interpreter
from polyrank.core.engine_core.channel import encode
from polyrank.core.engine_core.messages import StepOutputs
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.loop import EngineLoop
from polyrank.core.scheduler.output import EngineOutput, RunnerOutput, SchedulerOutput
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.worker.model_runner import ModelRunner
from polyrank.kernels.interface import PAGE_TOKENS, ceil_div
from polyrank.kernels.reference import ReferenceKernels
from polyrank.kernels.sampling import SamplingInputs
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.plan import AdapterPlan

BATCH = 256
ADAPTERS = 64
PROMPT = 128
ANSWER = 512
QUEUE = 256
_TINY: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


class _Stub(ReferenceKernels):
    """A device that takes no time."""

    def run(self, calls: Callable[[], None]) -> None:
        pass

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def sample(self, tokens: Tensor, logits: Tensor, inputs: SamplingInputs) -> None:
        tokens.fill_(1)


class _Timed(ModelRunner):
    """Notes the processor time of the engine's thread at each launch. That covers its whole loop, and no waiting."""

    launches: list[tuple[float, int]]  # time, sequences

    def overlap(self) -> None:
        """Does nothing, so that two steps are in flight but all is done on one thread, as it is for a GPU."""

    def launch(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        self.launches.append((time.thread_time(), len(step.sequences)))
        return super().launch(step)


class _Encoder:
    """Encodes each step's outputs as for the front end's process, and drops them: reading them is not engine work."""

    def deliver(self, outputs: list[EngineOutput]) -> None:
        encode(StepOutputs.of(outputs, first=()))

    def fail_all(self, reason: str) -> None:
        pass


def _run(batch: int, adapters: int, prompt: int, queue: int, steps: int, temperature: float) -> dict[str, float]:
    """Times `steps` steps of a full batch.

    Answers have 1 to 2 · ANSWER tokens, so about every other step ends one and admits another.
    """
    before = psutil.Process().memory_info().rss
    length = prompt + 2 * ANSWER
    generator = random.Random(0)
    kernels = _Stub(torch.device("cpu"), torch.float32)
    model = random_model(LlamaConfig(vocab_size=1024, **_TINY), RandomWeights(kernels), length)
    loras = [random_lora_weights(model.layout.targets, 1, seed) for seed in range(adapters)]
    plans = [AdapterPlan(((model.layout.adapter(model.layout.describe(lora)), 1.0),)) for lora in loras]
    weights = {plan.adapters[0].digest: model.layout.pack(lora) for plan, lora in zip(plans, loras, strict=True)}
    pages = batch * ceil_div(length, PAGE_TOKENS)
    limits = SchedulerLimits(
        sequences=batch,
        step_tokens=4096,
        step_tiles=1,
        kv_pages=pages,
        page_tokens=PAGE_TOKENS,
        adapter_slots=adapters,
        adapter_pages=adapters,
        encoder_rows=1,
        feature_values=1,
        step_load_pages=adapters,
    )
    pool = AdapterPool(kernels, model.layout, slots=adapters, pages=adapters, max_rank=1)
    runner = _Timed(model, pool, limits, length, eager=False, processed_logprobs=False)
    runner.launches = []
    params = SamplingParams(temperature=temperature)
    filling = ceil_div(batch * prompt, limits.step_tokens - batch) + ANSWER // 8
    sequences = [
        Sequence(tokens, params, generator.randint(1, 2 * ANSWER), seed=number, plan=plan, weights=weights)
        for number, plan in zip(range(batch + queue + (filling + steps) * batch // ANSWER), itertools.cycle(plans))
        for tokens in [generator.choices(range(1024), k=prompt)]
    ]
    loop = EngineLoop(Scheduler(limits), runner, depth=2, stall_seconds=600, listener=_Encoder())
    tune_interpreter()
    loop.submit(sequences)
    while len(runner.launches) <= filling + steps:
        if loop.problem:
            raise BenchError(loop.problem)
        time.sleep(0.05)
    loop.close()
    grown = psutil.Process().memory_info().rss - before
    measured = runner.launches[filling : filling + steps + 1]
    times = [1000 * (later[0] - earlier[0]) for earlier, later in itertools.pairwise(measured)]
    return {
        "median_ms": statistics.median(times),
        "mean_ms": statistics.mean(times),
        "sequences_per_step": statistics.mean(count for _, count in measured),
        "memory_mib": grown / 2**20,
    }


def measure(repeats: int, fraction: float = 1.0) -> Report:
    usual = {"batch": BATCH, "adapters": ADAPTERS, "prompt": PROMPT, "queue": QUEUE, "steps": 500}
    usual = {name: max(2, round(value * fraction)) for name, value in usual.items()}
    cases: dict[str, dict[str, Any]] = {"greedy": {}, "sampled": {"temperature": 1}}
    cases |= {f"ten times the {name}": {name: 10 * usual[name]} for name in ("adapters", "prompt", "queue")}
    runs = [
        {name: _run(**{"temperature": 0, **usual, **overrides}) for name, overrides in cases.items()}
        for _ in range(repeats)
    ]
    return {
        name: {figure: statistics.median(run[name][figure] for run in runs) for figure in runs[0][name]}
        for name in cases
    }
