"""Loads a model onto one device or several, sizes their pools, and builds the runner for the engine's thread."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from polyrank.core.config import EngineConfig
from polyrank.core.distributed.process_groups import ProcessGroups
from polyrank.core.distributed.ranks import DriverRunner, RankRunner
from polyrank.core.distributed.workers import Workers
from polyrank.core.kv_cache.groups import CacheGroup
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.worker import memory_plan, self_check
from polyrank.core.worker.model_check import find_disagreement
from polyrank.core.worker.model_runner import ModelRunner
from polyrank.kernels import select_kernels
from polyrank.kernels.base import Kernels
from polyrank.kernels.cuda import engine_memory
from polyrank.lora.adapter import Adapter
from polyrank.lora.layout import Layout
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.sharding import ShardedLayout
from polyrank.lora.weights import LoraWeights
from polyrank.models.checkpoint import Checkpoint, LoadedModel
from polyrank.models.placement import Placement
from polyrank.models.quantization.activations import use_fp8_activations

_Runner = TypeVar("_Runner", bound=RankRunner)


class Assembly(NamedTuple):
    """A model that is ready to run."""

    runner: ModelRunner
    kernels: Kernels
    layout: Layout
    limits: SchedulerLimits
    length: int  # of the longest sequence
    built_in: dict[str, LoraWeights]  # the checkpoint's adapters, by modality, unless others are given in their place


def assemble(
    config: EngineConfig, checkpoint: Checkpoint, devices: Sequence[torch.device], length: int, stack: ExitStack
) -> Assembly:
    """Loads the model on these devices. Whatever must be closed is put on `stack`."""
    with ExitStack() as while_loading:
        if devices[0].type == "cuda":
            while_loading.enter_context(torch.cuda.device(devices[0]))  # Triton launches on the current device
            stack.enter_context(engine_memory())
        if len(devices) > 1:
            return _assemble_ranks(config, checkpoint, devices, length, stack)
        return _assemble_alone(config, checkpoint, devices[0], length)


class RankLoader:
    """Starts one rank of several, in three steps: load, plan, make the runner. Between them, the ranks agree."""

    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, placement: Placement, device: torch.device, length: int
    ) -> None:
        self._config = config
        self._placement = placement
        self._length = length
        self._modalities = checkpoint.modalities.values()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.kernels = _kernels(config, checkpoint, device)
        with checkpoint.weights(self.kernels) as weights:
            self.model = checkpoint.load_shard(weights, length, config.max_added_tokens, placement)
        if config.fp8_activations:
            use_fp8_activations(self.model.decoder)

    def plan(
        self, layout: ShardedLayout, built_in: Sequence[Adapter], groups: tuple[CacheGroup, ...]
    ) -> tuple[SchedulerLimits, int]:
        """Returns the limits and the longest sequence that this rank has room for."""
        self.model = dataclasses.replace(self.model, layout=layout.shards[self._placement.rank])
        with_whole_layout = dataclasses.replace(self.model, layout=layout)
        limits, length = memory_plan.plan_capacity(
            self._config, with_whole_layout, self._modalities, built_in, self._length, groups
        )
        _check_kernels(self._config, self.model, limits, length)
        return limits, length

    def runner(self, kind: type[_Runner], limits: SchedulerLimits, length: int, rendezvous: str) -> _Runner:
        groups = ProcessGroups(self._placement, self.kernels.device, rendezvous)
        pool = _pool(self.kernels, self.model.layout, limits)
        return kind(self.model, pool, limits, length, groups, **_runner_options(self._config, self.kernels))


def _assemble_alone(config: EngineConfig, checkpoint: Checkpoint, device: torch.device, length: int) -> Assembly:
    kernels = _kernels(config, checkpoint, device)
    with checkpoint.weights(kernels) as weights:
        model, built_in = checkpoint.load(weights, length, config.max_added_tokens)
    if config.self_check:
        checkpoint.family.check_loaded(checkpoint, kernels.dtype, partial(find_disagreement, model, length=length))
    if config.fp8_activations:
        use_fp8_activations(model.decoder)
    built_in, sizes = _wanted_adapters(config, model.layout, built_in)
    groups = memory_plan.cache_groups(model.decoder, length)
    limits, length = memory_plan.plan_capacity(config, model, checkpoint.modalities.values(), sizes, length, groups)
    if checkpoint.pooling.bidirectional:  # a prompt is never split, and each token's KV depends on all of it
        limits = dataclasses.replace(limits, longest_block=length, prefix_caching=False)
    _check_kernels(config, model, limits, length)
    pool = _pool(kernels, model.layout, limits)
    runner = ModelRunner(model, pool, limits, length, **_runner_options(config, kernels))
    return Assembly(runner, kernels, model.layout, limits, length, built_in)


def _assemble_ranks(
    config: EngineConfig, checkpoint: Checkpoint, devices: Sequence[torch.device], length: int, stack: ExitStack
) -> Assembly:
    """The driver's side of a start. `worker_main.py` has the workers'."""
    own, *others = (
        Placement(rank, config.pipeline_parallel_size, config.tensor_parallel_size) for rank in range(len(devices))
    )
    checkpoint.check_placement(own)
    _ = checkpoint.shards  # downloaded once, for all
    workers = stack.enter_context(closing(Workers(others)))
    threads = max(1, torch.get_num_threads() // own.ranks)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)

    loading = [
        worker.ask((config, worker.placement, device, length, threads))
        for worker, device in zip(workers.all, devices[1:], strict=True)
    ]
    loader = RankLoader(config, checkpoint, own, devices[0], length)
    whole, built_in = checkpoint.survey(loader.kernels, config.max_added_tokens)
    layout = ShardedLayout(whole.layout, [loader.model.layout, *(answer.result() for answer in loading)])

    built_in, sizes = _wanted_adapters(config, layout, built_in)
    groups = memory_plan.cache_groups(whole.decoder, length)
    planning = workers.ask((layout, sizes, groups))
    plans = [loader.plan(layout, sizes, groups), *(answer.result() for answer in planning)]
    limits = _smallest([rank_limits for rank_limits, _ in plans])
    length = min(rank_length for _, rank_length in plans)

    rendezvous = os.path.join(stack.enter_context(tempfile.TemporaryDirectory(prefix="polyrank-")), "ranks")
    for worker in workers.all:
        worker.tell((limits, length, rendezvous))
    runner = loader.runner(DriverRunner, limits, length, rendezvous)
    runner.drive(workers)
    return Assembly(runner, loader.kernels, layout, limits, length, built_in)


def _smallest(plans: Sequence[SchedulerLimits]) -> SchedulerLimits:
    return dataclasses.replace(
        plans[0],
        sequences=min(limits.sequences for limits in plans),
        snapshot_pages=max(limits.snapshot_pages for limits in plans),
        kv_pages=min(limits.kv_pages for limits in plans),
        adapter_pages=min(limits.adapter_pages for limits in plans),
        adapter_slots=min(limits.adapter_slots for limits in plans),
    )


def _kernels(config: EngineConfig, checkpoint: Checkpoint, device: torch.device) -> Kernels:
    dtype = memory_plan.choose_dtype(config.dtype, checkpoint.dtype)
    return select_kernels(config.kernels, device, dtype, fp8_kv=config.kv_cache_dtype == "fp8")


def _wanted_adapters(
    config: EngineConfig, layout: Layout, built_in: Mapping[str, LoraWeights]
) -> tuple[dict[str, LoraWeights], list[Adapter]]:
    """The checkpoint's own adapters that no flag replaces, and their sizes."""
    wanted = {name: weights for name, weights in built_in.items() if name not in config.default_mm_loras}
    return wanted, [layout.adapter(layout.measure(weights)) for weights in wanted.values()]


def _pool(kernels: Kernels, layout: Layout, limits: SchedulerLimits) -> AdapterPool:
    sizes = limits.adapter_slots, limits.adapter_pages, limits.adapter_rank
    return AdapterPool(kernels, layout, *sizes, single_copy=kernels.device.type == "cpu")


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
