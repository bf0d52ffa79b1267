"""The Python API, which the HTTP server also uses."""

import asyncio
import atexit
import logging
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from anyio.from_thread import start_blocking_portal

from polyrank.core import capacity, sequence
from polyrank.core.config import EngineConfig
from polyrank.core.generation import Generation
from polyrank.core.loop import EngineLoop
from polyrank.core.prompt import PromptBuilder
from polyrank.core.request import Request, SamplingParams
from polyrank.core.results import Result
from polyrank.core.runner import Runner
from polyrank.core.scheduler import Counts, Scheduler
from polyrank.errors import AdapterError, ConfigError, RequestError, validating_request
from polyrank.kernels import select_kernels
from polyrank.kernels.interface import MAX_STACK
from polyrank.lora.adapter import Adapter
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.pool import AdapterPool
from polyrank.lora.registry import AdapterRegistry, Registration, Selection
from polyrank.tenants.scope import Scope

logger = logging.getLogger(__name__)

_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(kw_only=True)
class Stats(Counts):
    """Totals since the start, and the present load."""

    running: int
    waiting: int
    kv_usage: float  # the share of the pool that running sequences hold
    adapters_on_device: int
    adapter_pool_usage: float
    processor_runs: int
    graph_captures: int
    graph_replays: int


class Engine:
    """One base model with any number of adapters. `options` are the fields of `EngineConfig`.

    Every method may be called from any thread, and requests from all callers share the batch.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.config = config = EngineConfig.checked(model, options)
        self.name = config.served_model_name or config.model
        device = capacity.choose_device(config.device)
        capacity.step_size(config, device)  # to refuse bad sizes before anything downloads
        checkpoint = config.open_checkpoint()
        self._family, self._modalities = checkpoint.family, checkpoint.modalities
        if unknown := sorted(config.default_mm_loras.keys() - self._modalities.keys()):
            raise ConfigError(f"--default-mm-loras names {unknown[0]!r}, which this model does not take")
        length = config.max_model_len or checkpoint.longest_sequence
        if length > checkpoint.longest_sequence:
            raise ConfigError(f"--max-model-len is {length}, but the model reaches only {checkpoint.longest_sequence}")
        self._prompts = PromptBuilder(config, checkpoint)
        self.codec = self._prompts.codec
        self._end_tokens = checkpoint.end_tokens
        self._defaults = {"temperature": 1.0} | {
            name: value for name in _MODEL_DEFAULTS if (value := checkpoint.generation.get(name)) is not None
        }

        kernels = select_kernels(config.kernels, device, capacity.choose_dtype(config.dtype, checkpoint.dtype))
        with checkpoint.weights(kernels) as weights:
            loaded = checkpoint.load(weights, length)
        layout = self._layout = loaded.layout
        built_in = {name: make(layout) for name, make in loaded.built_in.items() if name not in config.default_mm_loras}
        limits, self.max_model_len = capacity.plan_capacity(
            config, loaded, self._modalities.values(), built_in.values(), length
        )
        rank = capacity.highest_rank(config, built_in.values())
        pool = AdapterPool(kernels, layout, limits.adapter_slots, limits.adapter_pages, rank)
        runner = Runner(loaded, pool, limits, self.max_model_len, config.enforce_eager)
        self._loop = EngineLoop(Scheduler(limits), runner, depth=2 if device.type == "cuda" else 1)
        self._registry = AdapterRegistry(
            self.name, layout, config.max_lora_rank, limits.adapter_pages, self._loop.evict_adapter
        )
        self.kernels = kernels.name
        atexit.register(self.close)  # the interpreter must not exit in the middle of a step
        self._add_modality_adapters(built_in)
        logger.info(
            "%s is loaded on %s in %s. Kernels: %s. KV pool: %s tokens. Adapter pool: %s MiB",
            *(self.name, device, str(kernels.dtype).removeprefix("torch."), kernels.name),
            *(f"{limits.kv_pages * limits.page_tokens:,}", f"{limits.adapter_pages * layout.page_bytes >> 20:,}"),
        )

    def _add_modality_adapters(self, built_in: Mapping[str, Adapter]) -> None:
        """Each is named after its modality."""
        try:
            for name, adapter in built_in.items():
                self._registry.adopt(name, adapter, self.config.model, self.config.revision, True, name)
            for name, source in self.config.default_mm_loras.items():
                self.add_adapter(name, source, modality=name)
        except AdapterError as error:
            self.close()
            raise ConfigError(f"The {name} adapter: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the engine. Requests still running end with an `EngineError`."""
        atexit.unregister(self.close)
        self._loop.close()
        self._prompts.media.close()

    def add_adapter(
        self,
        name: str,
        source: str | os.PathLike[str],
        revision: str | None = None,
        replace: bool = True,
        modality: str | None = None,
    ) -> Registration:
        """Load a PEFT folder or hub id. Requests already accepted keep the weights that the name had.

        With a `modality`, it acts on every request that has such media, under the request's own adapter.
        """
        if modality is not None and modality not in self._modalities:
            takes = ", ".join(self._modalities) or "only text"
            raise AdapterError(f"There is no modality {modality[:80]!r}; this model takes {takes}", "modality")
        return self._registry.register(name, os.fspath(source), revision, replace, modality)

    def remove_adapter(self, name: str) -> Registration:
        """Returns at once; the weights go when the last request that uses them ends."""
        return self._registry.remove(name)

    def adapter(self, name: str) -> Registration:
        return self._registry.get(name)

    def adapters(self) -> list[Registration]:
        return self._registry.all()

    def generate(self, prompt: str | Sequence[int], adapter: str | None = None, **options: Any) -> Result:
        """Continue a text or token ids. `options` are fields of `SamplingParams` and of `Request`."""
        return self.batch([_request(prompt=prompt, adapter=adapter, **options)])[0]

    def chat(self, messages: Sequence[Mapping[str, Any]], adapter: str | None = None, **options: Any) -> Result:
        """Answer a conversation in OpenAI's form. A part may also be `{"type": "image", "image": a PIL image}`."""
        return self.batch([_request(messages=messages, adapter=adapter, **options)])[0]

    def batch(self, requests: Sequence[Request]) -> list[Result]:
        """Run requests together, under any mix of adapters. If one is refused, none runs."""

        async def run() -> list[Result]:
            return await asyncio.gather(*(each.complete() for each in await self.prepare_all(requests)))

        with start_blocking_portal() as portal:  # a loop of its own, so that this works in a notebook too
            return portal.call(run)

    async def prepare(self, request: Request) -> Generation:
        """Resolve the adapter, tokenise and load media. Whatever is wrong with a request is raised here."""
        return (await self.prepare_all([request]))[0]

    async def prepare_all(self, requests: Sequence[Request]) -> list[Generation]:
        """A name means the same weights in all of them, even if it is replaced meanwhile."""
        resolved = {name: self._registry.resolve(name) for name in dict.fromkeys(each.adapter for each in requests)}
        return [await self._prepare(request, resolved[request.adapter]) for request in requests]

    async def _prepare(self, request: Request, selection: Selection) -> Generation:
        scope = Scope(salt=request.cache_salt)
        unset = {name: value for name, value in self._defaults.items() if getattr(request.params, name) is None}
        params = request.params.model_copy(update=unset)
        self._prompts.check_tokens(list(params.logit_bias), "logit_bias")
        self._prompts.check_tokens(params.stop_token_ids, "stop_token_ids")
        reserved = params.max_tokens or max(1, params.min_tokens)
        if reserved >= self.max_model_len:
            field = "max_tokens" if params.max_tokens else "min_tokens"
            raise RequestError(f"{field} leaves no room in the maximum context length of {self.max_model_len}", field)
        draft = await self._prompts.draft(request, self.max_model_len - reserved)
        adapters, plan = selection.under(self._family.adapted_modalities(draft.modalities))
        self._check_room(plan)
        tokens, media = await self._prompts.complete(draft, plan, scope)

        max_tokens = params.max_tokens or self.max_model_len - len(tokens)
        stops = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self._end_tokens)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        sequences = [
            sequence.Sequence(list(tokens), params, max_tokens, stops, seed + (index << 65), plan, media, scope)
            for index in range(params.n)
        ]
        return Generation(self._loop, self.codec, sequences, adapters)

    def _check_room(self, plan: AdapterPlan) -> None:
        """A stack that could never be on the device at once would wait for ever."""
        limits, count = self._loop.scheduler.limits, len(plan.stack)
        if count > (most := min(MAX_STACK, limits.adapter_slots)):
            raise RequestError(f"{count} adapters act on this request, but only {most} can at once (--max-loras)")
        if (pages := sum(adapter.page_count for adapter in plan.adapters)) > limits.adapter_pages:
            needed, pool = (each * self._layout.page_bytes for each in (pages, limits.adapter_pages))
            raise RequestError(
                f"This request's adapters need {needed:,} bytes, but the pool has {pool:,} (--lora-memory-bytes)"
            )

    @property
    def modalities(self) -> tuple[str, ...]:
        """The kinds of media that the model takes."""
        return tuple(self._modalities)

    @property
    def healthy(self) -> bool:
        return self._loop.alive

    def stats(self) -> Stats:
        scheduler, graphs = self._loop.scheduler, self._loop.runner.graphs
        return Stats(
            **vars(scheduler.counts),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_usage=1 - scheduler.kv.available / scheduler.kv.pages,
            adapters_on_device=scheduler.adapters.resident,
            adapter_pool_usage=scheduler.adapters.used_pages / scheduler.adapters.pages,
            processor_runs=self._prompts.media.processor_runs,
            graph_captures=graphs.captures if graphs else 0,
            graph_replays=graphs.replays if graphs else 0,
        )


def _request(**options: Any) -> Request:
    own = {field.name: options.pop(field.name) for field in fields(Request) if field.name in options}
    with validating_request():
        params = SamplingParams(**dict(own.pop("params", ()), **options))
    return Request(params=params, **own)
