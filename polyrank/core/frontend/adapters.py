"""The engine's adapters: the registry, the tiers of memory above it, and how a request chooses among them."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from functools import partial

from polyrank.core.config import EngineConfig
from polyrank.core.engine_core.client import CoreClient
from polyrank.core.engine_core.core import CoreInfo
from polyrank.core.request import Request, SamplingParams
from polyrank.errors import AdapterError, ConfigError, NotFoundError, RequestError, UnavailableError, validating_request
from polyrank.fairness import FairExecutor, Share
from polyrank.kernels.interface import MAX_STACK
from polyrank.lora.adapter import Adapter, Packed
from polyrank.lora.memory.host import HostTier
from polyrank.lora.own_text import OwnText, TextReader
from polyrank.lora.peft.intake import Intake
from polyrank.lora.peft.reader import AdapterReader
from polyrank.lora.peft.sources import Source
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.registration import Selection, without_base
from polyrank.lora.registry.lazy import LazyFolder
from polyrank.lora.registry.registry import AdapterRegistry, Tiers
from polyrank.lora.weights import LoraWeights
from polyrank.models.checkpoint import Checkpoint
from polyrank.sandbox import Sandbox
from polyrank.store.catalog import Catalog
from polyrank.store.members import Members
from polyrank.store.state import State

Choice = tuple[tuple[str, float], ...]  # (`name` or `name@version`, scale) for each adapter


def check_defaults(text: OwnText | None) -> None:
    try:
        with validating_request():
            SamplingParams.model_validate(text.defaults if text else {})
    except RequestError as error:
        raise AdapterError(f"The adapter's generation_config.json has a bad {error}") from error


class Adapters:
    """Owns the adapter registry and the host cache, and resolves the adapters that requests name.

    Whatever must be closed is put on `stack`.
    """

    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        core: CoreClient,
        info: CoreInfo,
        state: State,
        members: Members,
        sandbox: Sandbox,
        stack: ExitStack,
    ) -> None:
        self._config = config
        self._core = core
        self._layout = info.layout
        self._limits = info.limits
        self._modalities = checkpoint.modalities
        self._names = config.served_names
        base = checkpoint.base()
        state.claim(config.model, base.fingerprint)
        self.host = HostTier(*info.host_tier, lambda adapter: core.keep_weights(self.registry.read(adapter)))
        intake = Intake(
            reader=AdapterReader(info.layout, base, config.max_lora_rank, sandbox),
            text_reader=TextReader(checkpoint.text, sandbox),
            check=self._check,
            limit=config.max_upload_bytes,
        )
        catalog = Catalog(state, config.lora_disk_bytes, config.max_lora_versions)
        self.registry: AdapterRegistry = AdapterRegistry(
            self._names, intake, state, members, catalog, Tiers(self._offer, self._evict, self._pin)
        )
        stack.callback(self.registry.close)
        stack.callback(self.host.close)
        self._lookups = FairExecutor(8, "lookup", per_tenant=4)
        stack.callback(self._lookups.close)
        self._lazy = LazyFolder(config.lora_dir) if config.lora_dir else None
        if self._lazy:
            stack.callback(self._lazy.close)

    def launch(self, built_in: Mapping[str, LoraWeights]) -> None:
        """Registers the modalities' default adapters, each under its modality's name."""
        config = self._config
        sources = {name: Source(str(source)) for name, source in config.default_mm_loras.items()}
        for name, source in (dict.fromkeys(built_in, Source(config.model, config.revision)) | sources).items():
            try:
                self.registry.register(name, source, weights=built_in.get(name), modality=name, launch=True)
            except AdapterError as error:
                raise ConfigError(f"The {name} adapter: {error}") from error

    def choice(self, request: Request) -> Choice:
        selector = partial(without_base, base_names=self._names)
        alone = request.adapter not in (None, *self._names)
        if alone and request.adapters:
            raise RequestError("With adapters, model must be the base model's name", "adapters")
        if len(request.adapters) > MAX_STACK:
            raise RequestError(f"A stack has at most {MAX_STACK} adapters", "adapters")
        stack = tuple((selector(scaled.name), scaled.scale) for scaled in request.stack)
        if len(dict(stack)) < len(stack):
            raise RequestError("adapters names one adapter twice", "adapters")
        return ((selector(request.adapter or ""), 1.0),) if alone else stack

    async def select(self, choice: Choice, tenant: str, user: str | None = None) -> Selection:
        if not choice and not self._modalities:
            return Selection((), {})
        resolve = partial(self.registry.resolve, choice, tenant, bool(self._modalities), user)
        try:
            return await self._lookups.run(Share(tenant), resolve)
        except NotFoundError:
            if not self._lazy:
                raise
        for name, _ in choice:
            await asyncio.shield(asyncio.wrap_future(self._lazy.register(name.partition("@")[0], self.registry)))
        return await self._lookups.run(Share(tenant), resolve)

    def check_room(self, plan: AdapterPlan) -> None:
        """Refuses a plan that could never fit in host or device memory at once, and so would wait for ever.

        It checks ranks and vocabularies too, since stored adapters may date from a launch with higher limits.
        """
        layout = self._layout
        limits = self._limits
        host = self.host.residency
        count = len(plan.stack)
        for most, flag in (MAX_STACK, ""), (limits.adapter_slots, " (--max-loras)"), (host.count, " (--max-cpu-loras)"):
            if count > most:
                raise AdapterError(f"{count} adapters act on this request, but only {most} can at once{flag}")
        pages = sum(adapter.page_count for adapter in plan.adapters)
        for most, flag in (limits.adapter_pages, "--lora-memory-bytes"), (host.pages, "--lora-host-memory-bytes"):
            if pages > most:
                needed = pages * layout.page_bytes
                room = most * layout.page_bytes
                raise AdapterError(
                    f"{needed:,} bytes of adapters must be in memory at once, but {flag} leaves {room:,}"
                )
        for adapter in plan.adapters:
            if adapter.manifest.labels and adapter.page_count > layout.most_pages(limits.adapter_rank):
                raise AdapterError(f"A classifier with {adapter.manifest.labels:,} labels is too large for this model")
            rank = adapter.manifest.rank
            vocabulary = adapter.manifest.vocabulary or 0
            if rank > limits.adapter_rank or vocabulary > layout.vocabulary + layout.added_tokens:
                raise AdapterError("A stored adapter is above this launch's --max-lora-rank or --max-added-tokens")

    def _check(self, adapter: Adapter, text: OwnText | None) -> None:
        self.check_room(AdapterPlan(((adapter, 1.0),)))
        check_defaults(text)

    def _offer(self, adapter: Adapter, packed: Packed) -> None:
        residency = self.host.residency
        if adapter.digest not in residency.sizes and residency.has_free_room(adapter):  # or moving it would be in vain
            with suppress(UnavailableError):  # it is stored all the same
                self.host.offer(adapter, self._core.keep_weights(packed))

    def _evict(self, digest: str) -> None:
        self.host.evict(digest)
        self._core.tell("evict_adapter", digest)

    def _pin(self, digests: Collection[str]) -> None:
        if digests != self.host.residency.pinned:
            self.host.pin(digests)
            self._core.tell("pin_adapters", digests)
