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
from polyrank.multimodal.inline import Base64
from polyrank.multimodal.modality import Modality, Processed

_WORKERS = 2  # each may hold a decoded picture of the largest size


def _digest(modality: Modality, kind: str, content: Any, settings: Mapping[str, Any]) -> bytes:
    """Encoded bytes are not decoded for it, and have the same digest however they came."""
    if isinstance(content, (bytes, Base64)):
        origin, fingerprint = (
            "file",
            hashlib.sha256(content).digest() if isinstance(content, bytes) else content.digest(),
        )
    else:
        origin, fingerprint = "object", modality.fingerprint(content)
    treatment = kind if kind in modality.precomputed else settings
    return hashlib.sha256(
        json.dumps([modality.name, origin, treatment], sort_keys=True).encode() + fingerprint
    ).digest()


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
        digest = await asyncio.to_thread(_digest, modality, part["type"], content, settings)
        key = scope + digest
        with self._lock:
            if key in self._cache:
                return digest, self._cache[key]
            if key not in self._running:
                self._running[key] = self._workers.submit(self._process, key, modality, part["type"], content, settings)
            job = self._running[key]
        return digest, await asyncio.shield(asyncio.wrap_future(job))  # others may be waiting for it too

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)

    def _process(
        self, key: bytes, modality: Modality, kind: str, content: Any, settings: Mapping[str, Any]
    ) -> Processed:
        try:
            processed = modality.process(kind, content.read() if isinstance(content, Base64) else content, settings)
            with self._lock:
                self.processor_runs += 1
                if processed.nbytes <= self._cache.maxsize:
                    self._cache[key] = processed
            return processed
        finally:
            with self._lock:
                del self._running[key]
