"""Fetches and processes media off the engine's thread, once for all requests of a scope."""

import asyncio
import hashlib
import json
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from cachetools import LRUCache

from polyrank.fairness import FairEviction, FairExecutor, Hits, Share
from polyrank.multimodal.inline import Base64
from polyrank.multimodal.modality import Modality, Processed

if TYPE_CHECKING:
    from polyrank.multimodal.fetch import Fetcher

_WORKERS = 2  # each may hold a decoded image of the largest size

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


@dataclass(frozen=True)
class Requester:
    """On whose behalf an item is loaded, for fair sharing and for cache isolation."""

    share: Share  # whose share of the worker threads it uses
    owner: Share  # whose share of the cache it is charged to
    scope: bytes
    prefix: bytes | None  # a digest of the prompt before the item, if other scopes with the same prefix may share it


class MediaLoader:
    def __init__(self, fetcher: "Fetcher | None", cache_bytes: int) -> None:
        self.processor_runs = 0
        self.hits = Hits()
        self._fetcher = fetcher
        self._capacity = cache_bytes
        self._size = 0
        self._workers = FairExecutor(_WORKERS, "media")
        self._slow_workers = FairExecutor(_WORKERS + 1, "slow-media", per_tenant=_WORKERS)
        self._hashers = FairExecutor(_WORKERS, "digest")
        self._lock = threading.Lock()
        self._cache: dict[bytes, tuple[Processed, Share]] = {}
        self._idle: FairEviction[bytes] = FairEviction()
        self._running: dict[bytes, Future[Processed]] = {}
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
        digest = await asyncio.wrap_future(self._hashers.submit(requester.share, _digest, *work))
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
                self._running[key] = workers.submit(requester.share, self._process, key, requester.owner, *work)
            job = self._running[key]
        return digest, await asyncio.shield(asyncio.wrap_future(job))  # others may be waiting for it too

    async def run_slow(self, share: Share, function: Callable[..., _Value], *arguments: Any) -> _Value:
        """Runs other slow work on media, within a tenant's share of the threads."""
        return await asyncio.wrap_future(self._slow_workers.submit(share, function, *arguments))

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
        self, key: bytes, owner: Share, modality: Modality, kind: str, content: Any, settings: Mapping[str, Any]
    ) -> Processed:
        try:
            processed = modality.process(kind, content.read() if isinstance(content, Base64) else content, settings)
            with self._lock:
                self.processor_runs += 1
                if processed.nbytes <= self._capacity:
                    self._keep(key, processed, owner)
            return processed
        finally:
            with self._lock:
                del self._running[key]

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
