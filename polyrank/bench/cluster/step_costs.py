"""What a step costs on this machine, as a linear function of what is in it, fitted to timed steps of the real model."""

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
from polyrank.bench.synthetic_model import random_changes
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
    """Of each of TERMS."""
    sequences = [scheduler.running[number] for number in step.sequences]
    drawn = len(step.decode_slots) + sum(chunk.sample is not None for chunk in step.chunks)
    prompts = [chunk for chunk in step.chunks if len(chunk.tokens) > 1]
    attended = sum(len(each.tokens) for each in sequences) + sum(len(each.tokens) * each.end // 2 for each in prompts)
    adapters = len({adapter.digest for each in sequences for adapter, _ in each.plan.stack})
    return 1, drawn, sum(len(each.tokens) for each in prompts), attended, adapters, len(step.loads)


def numbered_adapter(number: int, pages: int) -> Adapter:
    return Adapter(Manifest(digest=(digest := f"{number:064x}"), parts=(("decoder", "", digest),)), pages)


def _fit(rows: list[tuple[int, ...]], times: list[float]) -> tuple[dict[str, float], float]:
    """Least squares, without the terms that would come out negative."""
    matrix, kept = np.array(rows, float), list(range(len(TERMS)))
    while (solution := np.linalg.lstsq(matrix[:, kept], times, rcond=None)[0]).min() < 0:
        del kept[int(solution.argmin())]
    seconds = dict.fromkeys(TERMS, 0.0) | {TERMS[at]: float(value) for at, value in zip(kept, solution, strict=True)}
    return seconds, float(np.median(abs(matrix[:, kept] @ solution / times - 1)))


def _read(changes: LoraWeights, layout: Layout) -> tuple[Packed, float]:
    apart = {
        module: ModuleWeights(
            scale=each.scale, **{name: tensor.to(layout.dtype, copy=True) for name, tensor in each.tensors.items()}
        )
        for module, each in changes.updates.items()
    }
    with tempfile.TemporaryDirectory(prefix="polyrank-") as folder:
        LoraWeights(apart).save(path := Path(folder, "adapter"))
        blobs, times = Blobs(Path(folder), durable=False), []
        blobs.put(blob := blobs.prepare(path))
        for _ in range(5):
            start = time.perf_counter()
            with blobs.opened(blob.digest) as stored:
                packed = layout.pack(LoraWeights.load(stored))
            times.append(time.perf_counter() - start)
    return packed, statistics.median(times)


@torch.no_grad()
def measure(config: EngineConfig, fleet: Fleet, rank: int) -> StepCosts:
    """Batches up to twice the fleet's mean run through the real scheduler and runner, one step at a time."""
    generator, longest = random.Random(0), fleet.prefix_tokens + fleet.own_tokens
    rows, times = list[tuple[int, ...]](), list[float]()
    with ExitStack() as stack:
        length, devices = 2 * (longest + fleet.output_tokens), memory_plan.choose_devices(config)
        runner, _, layout, limits, _, _ = assemble(config, config.open_checkpoint(), devices, length, stack)
        stack.callback(runner.close)
        runner.warm_up()
        changes = random_changes([each for each in layout.targets if each.part.kind == "decoder"], rank, 0)
        (packed, read_seconds), pages = _read(changes, layout), layout.adapter(layout.measure(changes)).page_count
        slots = min(limits.adapter_slots, fleet.held)
        scheduler = Scheduler(dataclasses.replace(limits, adapter_slots=slots, step_load_pages=limits.adapter_pages))
        for number in range(_ROUNDS):
            batch = generator.randint(1, max(2, 2 * fleet.users // fleet.replicas))
            choice = range(generator.choice([1, batch, 4 * fleet.held]))
            for _ in range(batch):
                adapter = numbered_adapter(generator.choice(choice), pages)
                prompt = generator.choices(range(32, 256), k=generator.choice([fleet.own_tokens, longest]))
                answer, plan = generator.randint(1, 2 * fleet.output_tokens), AdapterPlan(((adapter, 1.0),))
                scheduler.add(Sequence(prompt, GREEDY, answer, plan=plan, weights={adapter.digest: packed}))
            while (start := time.perf_counter()) and (step := scheduler.schedule()):
                row = amounts(step, scheduler)
                scheduler.commit(step, runner.launch(step)())
                if number > 1:  # the first rounds touch the memory
                    rows.append(row)
                    times.append(time.perf_counter() - start)
    seconds, error = _fit(rows, times)
    return StepCosts(seconds, read_seconds, limits.sequences, limits.step_tokens, error)
