"""Takes medians of interleaved timings, so that a change of clock speed affects all of them alike."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from polyrank.bench.gpu.plan import Plan
from polyrank.bench.synthetic_model import SyntheticModel
from polyrank.core.scheduler.output import SchedulerOutput


def medians(plan: Plan, *timings: Callable[[], float]) -> list[float]:
    rounds = [[timing() for timing in timings] for _ in range(plan.rounds)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def seconds_until_done(plan: Plan, call: Callable[[], object], repeats: int = 1) -> float:
    """Returns the mean time of a call, including the work that it leaves to the device."""
    device_module = torch.get_device_module(plan.device)
    device_module.synchronize(plan.device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    device_module.synchronize(plan.device)
    return (time.perf_counter() - start) / repeats


def call_seconds(plan: Plan, *calls: Callable[[], object]) -> list[float]:
    for call in calls:
        call()
    return medians(plan, *(partial(seconds_until_done, plan, call, plan.steps) for call in calls))


def step_seconds(plan: Plan, synthetic: SyntheticModel, repeats: int, *steps: SchedulerOutput) -> list[float]:
    return medians(plan, *(partial(synthetic.seconds, step, repeats) for step in steps))
