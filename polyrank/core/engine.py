"""The Python API, which the HTTP server also uses."""

import asyncio
import atexit
import copy
import gc
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields
from typing import IO, Any, Literal, Self

from anyio.from_thread import start_blocking_portal

from polyrank.core.config import EngineConfig
from polyrank.core.distributed.startup import assemble
from polyrank.core.frontend.adapters import Adapters
from polyrank.core.frontend.input_processor import InputProcessor
from polyrank.core.frontend.prompt import PromptBuilder
from polyrank.core.frontend.text_profile import TextProfiles
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.generation import Generation
from polyrank.core.request import Request, SamplingParams
from polyrank.core.results import Result
from polyrank.core.scheduler.limits import Counts
from polyrank.core.scheduler.loop import EngineLoop
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.worker import host_limits, memory_plan
from polyrank.core.worker.trace import Trace
from polyrank.errors import AdapterError, ConfigError, validating_request
from polyrank.fairness import Hits, Share
from polyrank.lora.adapter import owned_digest
from polyrank.lora.peft.sources import ExpertLayout, Source
from polyrank.lora.registration import Registration
from polyrank.lora.registry.registry import OPERATOR, AdapterRegistry, Allowance
from polyrank.models.checkpoint import Checkpoint
from polyrank.sandbox import Sandbox
from polyrank.store import journal
from polyrank.store.ledger import Ledger
from polyrank.store.members import Members
from polyrank.store.state import State
from polyrank.tenants.directory import Directory
from polyrank.tenants.settings import Tenant

logger = logging.getLogger(__name__)


def tune_interpreter() -> None:
    """Tunes garbage collection and thread switching for a process that exists to serve.

    Call it once the engine is up; it changes settings of the whole process.
    """
    gc.freeze()  # a full collection would otherwise walk all of torch and transformers, stalling every stream
    gc.set_threshold(20_000)  # a large batch would set a collection off at every few steps, with nothing to collect
    sys.setswitchinterval(0.0003)  # a step takes the GIL several times, and would wait 5 ms each time for a busy thread


@dataclass(kw_only=True)
class Stats(Counts):
    """An engine's totals since its start, and its present load."""

    running: int
    waiting: int
    kv_usage: float  # the share of the pool that running sequences hold
    adapters_on_device: int
    adapter_pool_usage: float
    adapters_on_host: int
    adapter_host_usage: float
    adapter_host_loads: int
    adapter_host_evictions: int
    adapters_registered: int
    adapter_disk_bytes: int
    processor_runs: int
    processor: Hits
    steps_by_adapters: dict[int, int]  # steps, by the number of distinct adapters or stacks in them
    kv_pages: int
    adapter_slots: int
    graph_captures: int
    graph_replays: int
    graph_fallback: bool = False  # the self-check found a bad graph, so decode steps run eagerly


class Engine:
    """One base model with any number of adapters. `options` are the fields of `EngineConfig`.

    Every method may be called from any thread, and requests from all callers share the batch.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.checked(model, options)
        self.config = config
        self.name = config.served_model_name or config.model
        with ExitStack() as stack:
            self._start(stack)
            self._resources = stack.pop_all()
        atexit.register(self.close)  # the interpreter must not exit in the middle of a step

    def _start(self, stack: ExitStack) -> None:
        config = self.config
        devices = memory_plan.choose_devices(config)
        device = devices[0]
        memory_plan.step_size(config, device)  # to refuse bad sizes before anything downloads
        host_limits.fit_threads()
        depth = memory_plan.steps_in_flight(config, device)
        state = stack.enter_context(closing(State(config.state_dir, config.database_url, config.storage_url)))
        self.members = stack.enter_context(closing(Members(state)))
        sandbox = stack.enter_context(closing(Sandbox()))
        checkpoint = config.open_checkpoint()
        self._modalities = checkpoint.modalities
        length = _max_model_len(config, checkpoint)
        unknown = sorted(config.default_mm_loras.keys() - self._modalities.keys())
        if unknown:
            raise ConfigError(f"--default-mm-loras names {unknown[0]!r}, which this model does not take")
        text_profiles = TextProfiles(checkpoint, config, sandbox)
        self._prompts = PromptBuilder(config, checkpoint)
        stack.callback(self._prompts.media.close)

        runner, kernels, layout, limits, self.max_model_len, built_in = assemble(
            config, checkpoint, devices, length, stack
        )
        trace = Trace(config.trace_file, config.trace_steps, kernels) if config.trace_file else None
        self._runner = runner
        self._loop = EngineLoop(Scheduler(limits), runner, depth, config.stall_seconds, trace)
        stack.callback(self._loop.close)

        self._adapters = Adapters(config, checkpoint, layout, self._loop, state, self.members, sandbox, stack)
        self._adapters.launch(built_in)
        self.tenants = Directory(state, self._adapters.registry.remove_all)
        self.members.follow(journal.TENANT, self.tenants.refresh)
        self.ledger = stack.enter_context(closing(Ledger(state)))
        self._input_processor = InputProcessor(
            checkpoint=checkpoint,
            text_profiles=text_profiles,
            prompts=self._prompts,
            adapters=self._adapters,
            loop=self._loop,
            tenants=self.tenants,
            length=self.max_model_len,
            seed=config.seed,
        )
        stack.callback(self._input_processor.close)
        self.codec = text_profiles.base.codec
        self.kernels = kernels.name
        self.allocates_in_steps = checkpoint.family.allocates_in_steps or bool(self._modalities)  # as towers do
        logger.info(
            "%s is loaded as %s on %s in %s. Kernels: %s. KV pool: %s tokens. Adapter pool: %s MiB",
            self.name,
            checkpoint.family.description,
            ", ".join(map(str, devices)),
            str(kernels.dtype).removeprefix("torch."),
            kernels.name,
            f"{limits.kv_pages // limits.kv_columns * limits.page_tokens:,}",
            f"{limits.adapter_pages * layout.page_bytes >> 20:,}",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the engine and free its device memory. Requests still running end with an `EngineError`."""
        atexit.unregister(self.close)
        self._loop.close()
        self._resources.close()

    @property
    def _registry(self) -> AdapterRegistry:
        self._loop.check_alive()
        return self._adapters.registry

    def add_adapter(
        self,
        name: str,
        source: str | os.PathLike[str] | Mapping[str, IO[bytes]],
        revision: str | None = None,
        replace: bool = True,
        modality: str | None = None,
        *,
        subfolder: str | None = None,
        pinned: bool | None = None,
        launch: bool = False,
        tenant: str | None = None,
        public: bool = False,
        expert_layout: ExpertLayout | None = None,
    ) -> Registration:
        """Store a PEFT adapter as the name's next version. Requests already accepted keep the weights that they have.

        `source` is a folder, a hub id, a URL such as s3://..., or open files by their names. With a `modality`, it
        acts on every request that has such media, under the request's own adapter. With `launch`, a name that an
        earlier launch gave the same adapter is left as it is, even if it has been replaced since. `expert_layout`
        decides how to read an adapter on experts that was refused because two layouts fit it.

        With a `tenant`, here and in the methods below, the name is that tenant's own. With `public`, the source can
        only be files or a public hub id.
        """
        if modality is not None and modality not in self._modalities:
            takes = ", ".join(self._modalities) or "only text"
            raise AdapterError(f"There is no modality {modality[:80]!r}; this model takes {takes}", "modality")
        if modality and tenant:
            raise AdapterError("A modality's adapter acts for every tenant, so it cannot belong to one", "modality")
        if isinstance(source, Mapping):
            origin = Source("upload", files=source, expert_layout=expert_layout)
        else:
            origin = Source(os.fspath(source), revision, subfolder, public=public, expert_layout=expert_layout)
        return self._registry.register(
            name,
            origin,
            replace=replace,
            modality=modality,
            pinned=pinned,
            launch=launch,
            allowance=self._allowance(tenant),
        )

    def check_adapter_name(self, name: str, tenant: str | None = None) -> None:
        """Raises what `add_adapter` would for the name alone, before anything is uploaded."""
        self._registry.check_free(name, True, self._allowance(tenant))

    def _allowance(self, tenant: str | None) -> Allowance:
        if tenant is None:
            return OPERATOR
        found = self._tenant(tenant)
        return Allowance(
            share=Share(tenant, found.weight),
            most_names=found.limits.max_adapters,
            most_bytes=found.limits.max_adapter_bytes,
            check=lambda: self._tenant(found.id),
        )

    def _owner(self, tenant: str | None) -> str:
        return "" if tenant is None else self._tenant(tenant).id

    def _tenant(self, tenant: str) -> Tenant:
        self._refresh()
        return self.tenants.get(tenant)

    def _refresh(self) -> None:
        self._loop.check_alive()
        if self.tenants.shared:
            self.tenants.refresh()

    def remove_adapter(self, name: str, tenant: str | None = None) -> Registration:
        """Remove an adapter with all its versions.

        This returns at once; the weights are freed when the last request that uses them ends.
        """
        return self._registry.remove(name, self._owner(tenant))

    def roll_back_adapter(self, name: str, version: int | None = None, tenant: str | None = None) -> Registration:
        """Make a stored version the current one: by default, the one before the current."""
        return self._registry.roll_back(name, version, self._owner(tenant))

    def update_adapter(
        self,
        name: str,
        pinned: bool | None = None,
        kept: bool | None = None,
        suspended: bool | None = None,
        tenant: str | None = None,
    ) -> Registration:
        """Change an adapter's flags. `name` may be `name@version`.

        A `pinned` name stays in memory; a `kept` version outlasts newer ones.
        """
        return self._registry.update(name, self._owner(tenant), kept, pinned=pinned, suspended=suspended)

    def adapter(self, name: str, tenant: str | None = None) -> Registration:
        """Look up an adapter's registration. `name` may be `name@version`."""
        return self._registry.get(name, self._owner(tenant))

    def adapter_versions(self, name: str, tenant: str | None = None) -> list[Registration]:
        return self._registry.history(name, self._owner(tenant))

    def adapters(self, after: str = "", limit: int | None = None, tenant: str | None = None) -> list[Registration]:
        """List the current version of each adapter, in order of name."""
        return self._registry.all(self._owner(tenant), after, limit)

    def suspended_adapters(self) -> list[tuple[str | None, str]]:
        """List the suspended adapters as (tenant, name). The tenant is None for the operator's adapters."""
        return [(entry.owner or None, entry.name) for entry in self._adapters.registry.catalog.suspended()]

    def adapter_tier(self, adapter: Registration) -> Literal["device", "host", "disk"]:
        """Return the fastest memory tier that holds the adapter now."""
        digest = owned_digest(adapter.digest, adapter.tenant or "")
        if digest in self._loop.scheduler.adapters.residency.sizes:
            return "device"
        return "host" if digest in self._adapters.host.residency.sizes else "disk"

    @property
    def largest_upload(self) -> int:
        """The most bytes that an adapter's files may have together."""
        return self._registry.intake.most_uploaded_bytes

    def generate(self, prompt: str | Sequence[int], adapter: str | None = None, **options: Any) -> Result:
        """Continue a text or token ids. `options` are fields of `SamplingParams` and of `Request`."""
        return self.batch([_request(prompt=prompt, adapter=adapter, **options)])[0]

    def chat(self, messages: Sequence[Mapping[str, Any]], adapter: str | None = None, **options: Any) -> Result:
        """Answer a conversation in OpenAI's form. A part may also be `{"type": "image", "image": a PIL image}`."""
        return self.batch([_request(messages=messages, adapter=adapter, **options)])[0]

    def batch(self, requests: Sequence[Request]) -> list[Result]:
        """Run requests together, under any mix of adapters. If one is refused, none runs."""

        async def run() -> list[Result]:
            generations = await self.prepare_all(requests)
            return await asyncio.gather(*(generation.complete() for generation in generations))

        self._refresh()
        with start_blocking_portal() as portal:  # a loop of its own, so that this works in a notebook too
            return portal.call(run)

    async def prepare(self, request: Request) -> Generation:
        """Resolve the adapter, tokenise and load media. Whatever is wrong with a request is raised here."""
        return (await self.prepare_all([request]))[0]

    async def prepare_all(self, requests: Sequence[Request]) -> list[Generation]:
        """Prepare several requests at once.

        An adapter's name means the same weights in all of them, even if the adapter is replaced meanwhile.
        """
        self._loop.check_alive()
        return await self._input_processor.prepare(requests)

    async def tokenize(self, request: Request) -> tuple[list[int], Tokenizer]:
        """Return a request's prompt tokens, with its template and media, and the tokenizer of its adapter."""
        self._loop.check_alive()
        return await self._input_processor.tokenize(request)

    @property
    def modalities(self) -> tuple[str, ...]:
        """The kinds of media that the model takes."""
        return tuple(self._modalities)

    @property
    def healthy(self) -> bool:
        return self._loop.alive

    def stats(self) -> Stats:
        scheduler = self._loop.scheduler
        graphs = self._runner.graphs
        host = self._adapters.host
        residency = scheduler.adapters.residency
        catalog = self._adapters.registry.catalog
        return Stats(
            **vars(copy.deepcopy(scheduler.counts)),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(host.waiting),
            kv_usage=1 - scheduler.kv.pool.available / scheduler.kv.pool.size,
            adapters_on_device=len(residency.sizes),
            adapter_pool_usage=residency.used_pages / residency.pages,
            adapters_on_host=len(host.residency.sizes),
            adapter_host_usage=host.residency.used_pages / max(1, host.residency.pages),
            adapter_host_loads=host.loads,
            adapter_host_evictions=host.evictions,
            adapters_registered=catalog.count(),
            adapter_disk_bytes=catalog.size,
            processor_runs=self._prompts.media.processor_runs,
            processor=copy.copy(self._prompts.media.hits),
            steps_by_adapters=dict(self._runner.steps_by_adapters),
            kv_pages=scheduler.limits.kv_pages // scheduler.limits.kv_columns,
            adapter_slots=scheduler.limits.adapter_slots,
            graph_captures=graphs.captures if graphs else 0,
            graph_replays=graphs.replays if graphs else 0,
            graph_fallback=graphs.fell_back if graphs else False,
        )


def _max_model_len(config: EngineConfig, checkpoint: Checkpoint) -> int:
    length = config.max_model_len or checkpoint.longest_sequence
    if length > checkpoint.longest_sequence:
        raise ConfigError(f"--max-model-len is {length}, but the model reaches only {checkpoint.longest_sequence}")
    return length


def _request(**options: Any) -> Request:
    request_fields = {field.name: options.pop(field.name) for field in fields(Request) if field.name in options}
    with validating_request():
        params = SamplingParams(**dict(request_fields.pop("params", ()), **options))
    return Request(params=params, **request_fields)
