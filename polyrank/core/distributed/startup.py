"""Loads a model onto one device or several, sizes their pools, and builds the runner for the engine's thread."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple, TypeVar

import torch

from polyrank.core.config import EngineConfig
from polyrank.core.distributed.process_groups import ProcessGroups
from polyrank.core.distributed.ranks import DriverRunner, RankRunner
from polyrank.core.distributed.workers import Workers
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.worker import memory_plan, self_check
from polyrank.core.worker.model_runner import ModelRunner
from polyrank.kernels import select_kernels
from polyrank.kernels.cuda import engine_memory
from polyrank.kernels.interface import Kernels
from polyrank.lora.adapter import Adapter
from polyrank.lora.layout import Layout
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.sharding import ShardedLayout
from polyrank.lora.weights import LoraWeights
from polyrank.models.checkpoint import Checkpoint, LoadedModel
from polyrank.models.placement import Placement

_Runner = TypeVar("_Runner", bound=RankRunner)
_SIZES = "kv_pages", "adapter_pages", "adapter_slots"


class Assembly(NamedTuple):
    runner: ModelRunner
    kernels: Kernels
    layout: Layout
    limits: SchedulerLimits
    length: int
    built_in: dict[str, LoraWeights]  # the checkpoint's adapters, by modality, unless others are given in their place


def _kernels(config: EngineConfig, checkpoint: Checkpoint, device: torch.device) -> Kernels:
    return select_kernels(config.kernels, device, memory_plan.choose_dtype(config.dtype, checkpoint.dtype))


def _wanted(
    config: EngineConfig, layout: Layout, built_in: Mapping[str, LoraWeights]
) -> tuple[dict[str, LoraWeights], list[Adapter]]:
    wanted = {name: changes for name, changes in built_in.items() if name not in config.default_mm_loras}
    return wanted, [layout.adapter(layout.measure(changes)) for changes in wanted.values()]


def _pool(kernels: Kernels, layout: Layout, limits: SchedulerLimits) -> AdapterPool:
    return AdapterPool(kernels, layout, limits.adapter_slots, limits.adapter_pages, limits.adapter_rank)


def _checks_itself(config: EngineConfig, kernels: Kernels) -> bool:
    return config.self_check and kernels.device.type == "cuda" and kernels.name == "triton"


def _check_kernels(config: EngineConfig, model: LoadedModel, limits: SchedulerLimits, length: int) -> None:
    if _checks_itself(config, model.decoder.kernels):
        self_check.check_kernels(model, limits, length)
        torch.cuda.empty_cache()  # or its scratch would count against the pools


def _runner_options(config: EngineConfig, kernels: Kernels) -> dict[str, bool]:
    return {
        "eager": config.enforce_eager,
        "processed_logprobs": config.logprobs_mode == "processed_logprobs",
        "check_graphs": _checks_itself(config, kernels),
    }


class RankLoader:
    """One rank's start, in three steps. Between them, the ranks agree on what is common to all."""

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, placement: Placement, device: torch.device, length: int
    ) -> None:
        self._config, self._placement, self._length = config, placement, length
        self._modalities = checkpoint.modalities.values()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.kernels = _kernels(config, checkpoint, device)
        with checkpoint.weights(self.kernels) as weights:
            self.model = checkpoint.load_shard(weights, length, config.max_added_tokens, placement)

    def plan(self, layout: ShardedLayout, built_in: Sequence[Adapter]) -> tuple[SchedulerLimits, int]:
        self.model = dataclasses.replace(self.model, layout=layout.shards[self._placement.rank])
        model = dataclasses.replace(self.model, layout=layout)
        limits, length = memory_plan.plan_capacity(self._config, model, self._modalities, built_in, self._length)
        _check_kernels(self._config, self.model, limits, length)
        return limits, length

    def runner(self, kind: type[_Runner], limits: SchedulerLimits, length: int, meeting: str) -> _Runner:
        groups = ProcessGroups(self._placement, self.kernels.device, meeting)
        pool = _pool(self.kernels, self.model.layout, limits)
        return kind(self.model, pool, limits, length, groups, **_runner_options(self._config, self.kernels))


def assemble(
    config: EngineConfig, checkpoint: Checkpoint, devices: Sequence[torch.device], length: int, stack: ExitStack
) -> Assembly:
    """Whatever must be closed is put on `stack`."""
    with ExitStack() as while_loading:
        if devices[0].type == "cuda":
            while_loading.enter_context(torch.cuda.device(devices[0]))  # Triton launches on the current device
            stack.enter_context(engine_memory())
        if len(devices) > 1:
            return _assemble_ranks(config, checkpoint, devices, length, stack)
        return _assemble_alone(config, checkpoint, devices[0], length)


def _assemble_alone(config: EngineConfig, checkpoint: Checkpoint, device: torch.device, length: int) -> Assembly:
    kernels = _kernels(config, checkpoint, device)
    with checkpoint.weights(kernels) as weights:
        model, built_in = checkpoint.load(weights, length, config.max_added_tokens)
    built_in, sizes = _wanted(config, model.layout, built_in)
    limits, length = memory_plan.plan_capacity(config, model, checkpoint.modalities.values(), sizes, length)
    _check_kernels(config, model, limits, length)
    runner = ModelRunner(
        model, _pool(kernels, model.layout, limits), limits, length, **_runner_options(config, kernels)
    )
    return Assembly(runner, kernels, model.layout, limits, length, built_in)


def _assemble_ranks(
    config: EngineConfig, checkpoint: Checkpoint, devices: Sequence[torch.device], length: int, stack: ExitStack
) -> Assembly:
    own, *others = (
        Placement(rank, config.pipeline_parallel_size, config.tensor_parallel_size) for rank in range(len(devices))
    )
    checkpoint.check_placement(own)
    _ = checkpoint.shards  # downloaded once, for all
    workers = stack.enter_context(closing(Workers(others)))
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads := max(1, torch.get_num_threads() // own.ranks))
    loading = [
        worker.ask((config, worker.placement, device, length, threads))
        for worker, device in zip(workers.all, devices[1:], strict=True)
    ]
    piece = RankLoader(config, checkpoint, own, devices[0], length)
    whole, built_in = checkpoint.survey(piece.kernels, config.max_added_tokens)
    layout = ShardedLayout(whole, [piece.model.layout, *(each.result() for each in loading)])

    built_in, sizes = _wanted(config, layout, built_in)
    planning = workers.ask((layout, sizes))
    plans = [piece.plan(layout, sizes), *(each.result() for each in planning)]
    least = {name: min(getattr(limits, name) for limits, _ in plans) for name in _SIZES}
    limits, length = dataclasses.replace(plans[0][0], **least), min(length for _, length in plans)

    meeting = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="polyrank-")), "ranks")
    for worker in workers.all:
        worker.tell((limits, length, meeting))
    runner = piece.runner(DriverRunner, limits, length, meeting)
    runner.lead(workers)
    return Assembly(runner, piece.kernels, layout, limits, length, built_in)
