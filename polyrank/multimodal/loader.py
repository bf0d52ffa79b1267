"""Fetches and processes media off the engine's thread, once for all requests of a scope."""

import asyncio
import hashlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from cachetools import LRUCache

from polyrank.fairness import FairEviction, FairExecutor, Hits, Share
from polyrank.fairness.executor import Job
from polyrank.fairness.pacing import Pacers
from polyrank.multimodal import memory
from polyrank.multimodal.inline import Base64
from polyrank.multimodal.modality import Modality, Processed

if TYPE_CHECKING:
    from polyrank.multimodal.fetch import Fetcher

_COPIES_OF_A_FILE = 3  # while it is read, if no decoder says more: its slices, itself and its arrays

_Value = TypeVar("_Value")


def _digest(modality: Modality, kind: str, content: Any, settings: Mapping[str, Any]) -> bytes:
    """Returns the digest of an item's content and processor settings.

    A file is hashed without decoding its media, and has the same digest whether it came by URL, as base64 or as bytes.
    """
    if isinstance(content, (bytes, Base64)):
        origin = "file"
        fingerprint = hashlib.sha256(content).digest() if isinstance(content, bytes) else content.digest()
    else:
        origin = "object"
        fingerprint = modality.fingerprint(content)
    treatment = kind if kind in modality.precomputed else settings
    header = json.dumps([modality.name, origin, treatment], sort_keys=True).encode()
    return hashlib.sha256(header + fingerprint).digest()


async def _result_of(job: Job[Processed]) -> Processed:
    """Awaits a job that others may be waiting for too, so cancelling this must not cancel it."""
    outcome = asyncio.wrap_future(job)
    outcome.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio logs an unread error
    return await asyncio.shield(outcome)


@dataclass(frozen=True)
class Requester:
    """On whose behalf an item is loaded, for fair sharing and for cache isolation."""

    share: Share  # whose share of the worker threads it uses
    owner: Share  # whose share of the cache it is charged to
    scope: bytes
    prefix: bytes | None  # a digest of the prompt before the item, if other scopes with the same prefix may share it


class MediaLoader:
    def __init__(
        self, fetcher: "Fetcher | None", cache_bytes: int, decoding_bytes: int = 2 << 30, pacers: Pacers | None = None
    ) -> None:
        self.processor_runs = 0
        self.hits = Hits()
        self._fetcher = fetcher
        self._pacers = pacers or Pacers()  # for base64, which holds the GIL
        self._capacity = cache_bytes
        self._size = 0
        self._budget = memory.DecodingBudget(decoding_bytes)
        self._workers = FairExecutor.for_computing("media")
        self._slow_workers = FairExecutor(3, "slow-media", per_tenant=2)
        self._hashers = FairExecutor.for_computing("digest")
        self._lock = threading.Lock()
        self._cache: dict[bytes, tuple[Processed, Share]] = {}
        self._idle: FairEviction[bytes] = FairEviction()
        self._running: dict[bytes, Job[Processed]] = {}
        self._waiters: Counter[Job[Processed]] = Counter()
        self._public: LRUCache[bytes, bytes] = LRUCache(1 << 14)  # the latest cache key for each (prefix + digest)

    def fetch(self, modality: Modality, part: Mapping[str, Any]) -> asyncio.Task[Any]:
        """Starts to get a content part's content, for `load`. The caller must await or cancel the task."""

        async def content() -> Any:
            source = modality.source(part)
            if not isinstance(source, str):
                return source
            assert self._fetcher  # a model that takes media has one
            return await self._fetcher.fetch(source)

        return asyncio.create_task(content())

    async def load(
        self, modality: Modality, kind: str, content: Any, settings: Mapping[str, Any], requester: Requester
    ) -> tuple[bytes, Processed]:
        """Returns the digest and the processor output of a content part of the type `kind`."""
        work = modality, kind, content, settings
        if isinstance(content, Base64):
            pacer = self._pacers.of(requester.share.name)
            digest = await self._hashers.run(requester.share, pacer.run, _digest, *work)
        else:
            digest = await self._hashers.run(requester.share, _digest, *work)
        with self._lock:
            key = self._key(requester, digest)
            self.hits.count(key in self._cache or key in self._running, key != requester.scope + digest)
            if key in self._cache:
                processed, owner = self._cache[key]
                self._idle.pin(key)
                self._idle.unpin(key, owner, processed.nbytes)
                return digest, processed
            if key not in self._running:
                workers = self._slow_workers if modality.is_slow else self._workers
                self._running[key] = workers.submit(requester.share, self._process, key, requester, *work)
            job = self._running[key]
            self._waiters[job] += 1
        try:
            return digest, await _result_of(job)
        finally:
            if self._leave(key, job):
                await job.stop()
            del job  # an error's traceback holds this frame

    def _leave(self, key: bytes, job: Job[Processed]) -> bool:
        """Returns whether the job has lost its last waiter. A later request then starts a new one."""
        with self._lock:
            self._waiters[job] -= 1
            if self._waiters[job]:
                return False
            del self._waiters[job]
            del self._running[key]
            return True

    async def run_slow(self, share: Share, function: Callable[..., _Value], *arguments: Any) -> _Value:
        """Runs other slow work on media, within a tenant's share of the threads and the memory budget."""

        def within_budget() -> _Value:
            with self._budget.item(share.name):
                return function(*arguments)

        return await self._slow_workers.run(share, within_budget)

    def close(self) -> None:
        self._workers.close()
        self._slow_workers.close()
        self._hashers.close()

    def _key(self, requester: Requester, digest: bytes) -> bytes:
        key = requester.scope + digest
        if requester.prefix is not None:
            known = key, self._public.get(requester.prefix + digest, key)
            key = next(
                (candidate for candidate in known if candidate in self._cache or candidate in self._running), key
            )
            self._public[requester.prefix + digest] = key
        return key

    def _process(
        self, key: bytes, requester: Requester, modality: Modality, kind: str, content: Any, settings: Mapping[str, Any]
    ) -> Processed:
        with self._budget.item(requester.share.name):
            if isinstance(content, Base64):
                memory.reserve(_COPIES_OF_A_FILE * len(content.text))
                content = self._pacers.of(requester.share.name).run(content.read)
            processed = modality.process(kind, content, settings)
        with self._lock:
            self.processor_runs += 1
            if processed.nbytes <= self._capacity and key not in self._cache:
                self._keep(key, processed, requester.owner)
        return processed

    def _keep(self, key: bytes, processed: Processed, owner: Share) -> None:
        self._cache[key] = processed, owner
        self._idle.take(owner, processed.nbytes)
        self._idle.unpin(key, owner, processed.nbytes)
        self._size += processed.nbytes
        while self._size > self._capacity:
            victim = self._idle.victim()
            self._idle.pin(victim)
            evicted, evicted_owner = self._cache.pop(victim)
            self._idle.give_back(evicted_owner, evicted.nbytes)
            self._size -= evicted.nbytes
