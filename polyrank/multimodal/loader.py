"""Fetches and processes media off the engine's thread, once for all requests of a scope."""

import asyncio
import hashlib
import json
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cachetools import LRUCache

from polyrank.multimodal.fetch import Fetcher
from polyrank.multimodal.modality import Modality, Processed

_WORKERS = 2  # each may hold a decoded picture of the largest size


class MediaLoader:
    def __init__(self, fetcher: Fetcher, cache_bytes: int) -> None:
        self.processor_runs = 0
        self._fetcher = fetcher
        self._workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="polyrank-media")
        self._lock = threading.Lock()
        self._cache: LRUCache[bytes, Processed] = LRUCache(cache_bytes, getsizeof=lambda each: each.nbytes)
        self._running: dict[bytes, Future[Processed]] = {}

    async def load(
        self, modality: Modality, part: Mapping[str, Any], settings: Mapping[str, Any], scope: bytes
    ) -> tuple[bytes, Processed]:
        """A content part's digest and processor output."""
        source = modality.source(part)
        content = await self._fetcher.fetch(source) if isinstance(source, str) else source
        fingerprint = await asyncio.to_thread(modality.fingerprint, content)
        digest = hashlib.sha256(json.dumps([modality.name, settings], sort_keys=True).encode() + fingerprint).digest()
        key = scope + digest
        with self._lock:
            if key in self._cache:
                return digest, self._cache[key]
            if key not in self._running:
                self._running[key] = self._workers.submit(self._process, key, modality, content, settings)
            job = self._running[key]
        return digest, await asyncio.shield(asyncio.wrap_future(job))  # others may be waiting for it too

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)

    def _process(self, key: bytes, modality: Modality, content: Any, settings: Mapping[str, Any]) -> Processed:
        try:
            processed = modality.process(content, settings)
            with self._lock:
                self.processor_runs += 1
                if processed.nbytes <= self._cache.maxsize:
                    self._cache[key] = processed
            return processed
        finally:
            with self._lock:
                del self._running[key]
