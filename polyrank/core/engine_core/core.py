"""The engine core: the loaded model, its scheduler, and the thread that runs their steps."""

import copy
import logging
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from polyrank import tracing
from polyrank.core.config import EngineConfig
from polyrank.core.distributed.startup import assemble
from polyrank.core.engine_core.operations import Operations
from polyrank.core.scheduler.limits import Counts, SchedulerLimits
from polyrank.core.scheduler.loop import EngineLoop, Listener
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.worker import memory_plan
from polyrank.core.worker.trace import Trace
from polyrank.lora.layout import Layout
from polyrank.lora.weights import LoraWeights
from polyrank.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CoreInfo:
    """What the front end learns when the model has loaded."""

    layout: Layout
    limits: SchedulerLimits
    max_model_len: int
    host_tier: tuple[int, int]  # the most adapters and the most pages in host memory
    kernels: str
    allocates_in_steps: bool  # a step makes new tensors, rather than working in buffers that are kept
    built_in: dict[str, LoraWeights]  # the checkpoint's adapters, by modality


@dataclass(kw_only=True)
class CoreStats(Counts):
    """The engine core's totals since its start, and its present load."""

    running: int
    waiting: int
    kv_usage: float  # the share of the pool that running sequences hold
    adapters_on_device: int
    adapter_pool_usage: float
    steps_by_adapters: dict[int, int]  # steps, by the number of distinct adapters or stacks in them
    kv_pages: int
    adapter_slots: int
    graph_captures: int
    graph_replays: int
    graph_fallback: bool = False  # the self-check found a bad graph, so all steps run eagerly


class EngineCore:
    """Runs sequences, and tells a `Listener` their outputs. Once started, it is safe to use from any thread."""

    def start(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        length: int,
        listener: Listener,
        save_trace: Callable[[tracing.Recording], None],
        stack: ExitStack,
    ) -> CoreInfo:
        """Loads the model for sequences of up to `length` tokens. Whatever must be closed is put on `stack`."""
        devices = memory_plan.choose_devices(config)
        depth = memory_plan.steps_in_flight(config, devices[0])
        runner, kernels, layout, limits, length, built_in = assemble(config, checkpoint, devices, length, stack)
        trace = Trace(config.trace_steps, kernels, save_trace) if config.trace_file else None
        # The general model and the towers run transformers' own code, which allocates as it goes.
        allocates_in_steps = not runner.model.decoder.capturable or bool(checkpoint.modalities)
        self._runner = runner
        self.loop = EngineLoop(Scheduler(limits), runner, depth, config.stall_seconds, listener, trace)
        stack.callback(self.loop.close)
        self._operations = Operations(self.loop, runner)
        logger.info(
            "%s is loaded as %s on %s in %s. Kernels: %s. KV pool: %s tokens. Adapter pool: %s MiB",
            config.served_names[0],
            checkpoint.family.description,
            ", ".join(map(str, devices)),
            str(kernels.dtype).removeprefix("torch."),
            kernels.name,
            f"{limits.kv_pages // limits.kv_columns * limits.page_tokens:,}",
            f"{limits.adapter_pages * layout.page_bytes >> 20:,}",
        )
        return CoreInfo(
            layout=layout,
            limits=limits,
            max_model_len=length,
            host_tier=memory_plan.host_tier(config, layout, limits),
            kernels=kernels.name,
            allocates_in_steps=allocates_in_steps,
            built_in=built_in,
        )

    def control(self, name: str, *arguments: Any) -> Future[Any]:
        return self.loop.between_steps(partial(getattr(self._operations, name), *arguments))

    def on_device(self, digests: Collection[str]) -> set[str]:
        resident = self.loop.scheduler.adapters.residency.sizes
        return {digest for digest in digests if digest in resident}

    def stats(self) -> CoreStats:
        scheduler = self.loop.scheduler
        graphs = self._runner.graphs
        residency = scheduler.adapters.residency
        return CoreStats(
            **vars(copy.deepcopy(scheduler.counts)),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self.loop.deferred),
            kv_usage=1 - scheduler.kv.pool.available / scheduler.kv.pool.size,
            adapters_on_device=len(residency.sizes),
            adapter_pool_usage=residency.used_pages / residency.pages,
            steps_by_adapters=dict(self._runner.steps_by_adapters),
            kv_pages=scheduler.limits.kv_pages // scheduler.limits.kv_columns,
            adapter_slots=scheduler.limits.adapter_slots,
            graph_captures=graphs.captures if graphs else 0,
            graph_replays=graphs.replays if graphs else 0,
            graph_fallback=graphs.fell_back if graphs else False,
        )
