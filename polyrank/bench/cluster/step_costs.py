"""Models a step's time as a linear function of its contents, fitted to the real model's steps on this machine."""

import dataclasses
import random
import statistics
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from polyrank.bench.cluster.zipf import Fleet
from polyrank.bench.synthetic_model import random_lora_weights
from polyrank.core.config import EngineConfig
from polyrank.core.distributed.startup import assemble
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.output import SchedulerOutput
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.worker import memory_plan
from polyrank.lora.adapter import Adapter, Manifest, Packed
from polyrank.lora.layout import Layout
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.weights import LoraWeights, ModuleWeights
from polyrank.store.blobs import Blobs

TERMS = "step", "drawn_token", "prompt_token", "attended_token", "adapter", "adapter_load"
GREEDY = SamplingParams(temperature=0)
_ROUNDS = 24


@dataclass(frozen=True)
class StepCosts:
    seconds: Mapping[str, float]  # for each of TERMS
    read_seconds: float  # of an adapter, from the disk to the host tier
    sequences: int  # the most in a step
    step_tokens: int
    error: float = 0.0  # of the fit: the median over the timed steps, relative to their time

    def of(self, step: SchedulerOutput, scheduler: Scheduler) -> float:
        return sum(self.seconds[name] * amount for name, amount in zip(TERMS, amounts(step, scheduler), strict=True))


def amounts(step: SchedulerOutput, scheduler: Scheduler) -> tuple[int, ...]:
    """Returns how much of each of TERMS the step has."""
    sequences = [scheduler.running[number] for number in step.sequences]
    sampled = len(step.decode_slots) + sum(chunk.sample is not None for chunk in step.chunks)
    prompts = [chunk for chunk in step.chunks if len(chunk.tokens) > 1]
    attended = sum(len(sequence.tokens) for sequence in sequences)
    attended += sum(len(chunk.tokens) * chunk.end // 2 for chunk in prompts)
    adapters = len({adapter.digest for sequence in sequences for adapter, _ in sequence.plan.stack})
    prompt_tokens = sum(len(chunk.tokens) for chunk in prompts)
    return 1, sampled, prompt_tokens, attended, adapters, len(step.loads)


def numbered_adapter(number: int, pages: int) -> Adapter:
    digest = f"{number:064x}"
    return Adapter(Manifest(digest=digest, parts=(("decoder", "", digest),)), pages)


def _fit(rows: list[tuple[int, ...]], times: list[float]) -> tuple[dict[str, float], float]:
    """Fits by least squares, without the terms that would come out negative. Returns the costs and the fit's error."""
    matrix = np.array(rows, float)
    kept = list(range(len(TERMS)))
    while True:
        solution = np.linalg.lstsq(matrix[:, kept], times, rcond=None)[0]
        if solution.min() < 0:
            del kept[int(solution.argmin())]
        else:
            break
    fitted = {TERMS[term]: float(value) for term, value in zip(kept, solution, strict=True)}
    seconds = dict.fromkeys(TERMS, 0.0) | fitted
    return seconds, float(np.median(abs(matrix[:, kept] @ solution / times - 1)))


def _read(lora: LoraWeights, layout: Layout) -> tuple[Packed, float]:
    """Stores the adapter and reads it back. Returns it packed, and the median time of a read."""
    copies = {}
    for module, weights in lora.updates.items():
        tensors = {name: tensor.to(layout.dtype, copy=True) for name, tensor in weights.tensors.items()}
        copies[module] = ModuleWeights(scale=weights.scale, **tensors)
    with tempfile.TemporaryDirectory(prefix="polyrank-") as folder:
        path = Path(folder, "adapter")
        LoraWeights(copies).save(path)
        blobs = Blobs(Path(folder), durable=False)
        blob = blobs.prepare(path)
        blobs.put(blob)
        times = []
        for _ in range(5):
            start = time.perf_counter()
            with blobs.opened(blob.digest) as stored:
                packed = layout.pack(LoraWeights.load(stored))
            times.append(time.perf_counter() - start)
    return packed, statistics.median(times)


@torch.no_grad()
def measure(config: EngineConfig, fleet: Fleet, rank: int) -> StepCosts:
    """Times steps and fits their costs.

    Batches up to twice the fleet's mean run through the real scheduler and runner, one step at a time.
    """
    generator = random.Random(0)
    longest = fleet.prefix_tokens + fleet.own_tokens
    rows: list[tuple[int, ...]] = []
    times: list[float] = []
    with ExitStack() as stack:
        length = 2 * (longest + fleet.output_tokens)
        devices = memory_plan.choose_devices(config)
        runner, _, layout, limits, _, _ = assemble(config, config.open_checkpoint(), devices, length, stack)
        stack.callback(runner.close)
        runner.warm_up()
        lora = random_lora_weights([target for target in layout.targets if target.part.kind == "decoder"], rank, 0)
        packed, read_seconds = _read(lora, layout)
        pages = layout.adapter(layout.measure(lora)).page_count
        slots = min(limits.adapter_slots, fleet.held)
        scheduler = Scheduler(dataclasses.replace(limits, adapter_slots=slots, step_load_pages=limits.adapter_pages))
        for number in range(_ROUNDS):
            batch = generator.randint(1, max(2, 2 * fleet.users // fleet.replicas))
            choice = range(generator.choice([1, batch, 4 * fleet.held]))
            for _ in range(batch):
                adapter = numbered_adapter(generator.choice(choice), pages)
                prompt = generator.choices(range(32, 256), k=generator.choice([fleet.own_tokens, longest]))
                answer = generator.randint(1, 2 * fleet.output_tokens)
                plan = AdapterPlan(((adapter, 1.0),))
                scheduler.add(Sequence(prompt, GREEDY, answer, plan=plan, weights={adapter.digest: packed}))
            while True:
                start = time.perf_counter()
                step = scheduler.schedule()
                if not step:
                    break
                row = amounts(step, scheduler)
                scheduler.commit(step, runner.launch(step)())
                if number > 1:  # the first rounds touch the memory
                    rows.append(row)
                    times.append(time.perf_counter() - start)
    seconds, error = _fit(rows, times)
    return StepCosts(seconds, read_seconds, limits.sequences, limits.step_tokens, error)
