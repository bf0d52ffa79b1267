"""The host tier: packed adapters in main memory, within a budget, read from the disk while their requests queue."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from polyrank.errors import UnavailableError
from polyrank.fairness import ANYONE, Share
from polyrank.lora.adapter import Adapter, Packed
from polyrank.lora.memory.residency import Residency

PATIENCE = 16  # how many later requests may overtake one whose adapters do not fit yet
_READERS = 2

Loading = dict[str, Future[Packed]]


@dataclass(eq=False)
class HostLease:
    """One request's reservation of host memory for its adapters.

    `granted` resolves once there is room for all of them, to a future for each adapter's weights.
    """

    adapters: Sequence[Adapter]
    share: Share
    granted: Future[Loading] = field(default_factory=Future)
    overtaken: int = 0


class HostTier:
    """The cache of packed adapters in host memory. It is safe to use from any thread."""

    def __init__(self, count: int, pages: int, read: Callable[[Adapter], Packed]) -> None:
        self.residency = Residency(count, pages)
        self.loads = self.evictions = 0
        self.waiting: list[HostLease] = []
        self._read = read
        self._lock = threading.RLock()
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="polyrank-disk")
        self._weights: Loading = {}
        self._granted: Counter[str] = Counter()  # by tenant
        self._closed = False

    def lease(self, adapters: Sequence[Adapter], share: Share = ANYONE) -> HostLease:
        """Asks for these adapters to be loaded and held. Every lease must be released, granted or not."""
        lease = HostLease(adapters, share)
        lease.granted.set_running_or_notify_cancel()  # so that only `release` withdraws it
        with self._lock:
            self.waiting.append(lease)
            self._grant()
        return lease

    def release(self, lease: HostLease) -> None:
        with self._lock:
            if lease in self.waiting:
                self.waiting.remove(lease)
            else:
                self._granted -= Counter([lease.share.name])
                self._release_digests([adapter.digest for adapter in lease.adapters])
            self._grant()

    def offer(self, adapter: Adapter, packed: Packed) -> None:
        """Caches a newly registered adapter, if that evicts nothing."""
        with self._lock:
            if adapter.digest not in self._weights and self.residency.has_free_room(adapter):
                self.residency.hold([adapter], Share(adapter.owner))
                self.residency.release([adapter.digest])
                self._weights[adapter.digest] = Future()
                self._weights[adapter.digest].set_result(packed)

    def evict(self, digest: str) -> None:
        with self._lock:
            if self.residency.evict(digest):
                del self._weights[digest]

    def pin(self, digests: Collection[str]) -> None:
        with self._lock:
            self.residency.pinned = digests
            self._grant()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._grant()
        self._readers.shutdown()

    def _grant(self) -> None:
        """Grants the waiting leases that fit, starting with the tenant that has the fewest for its weight."""
        blocked: list[HostLease] = []
        for lease in sorted(self.waiting, key=lambda waiting: self._granted[waiting.share.name] / waiting.share.weight):
            if self._closed:
                if not lease.granted.done():
                    lease.granted.set_exception(UnavailableError("The engine was closed"))
            elif lease.granted.done():  # a nested call granted it, from the callback of a read that finished at once
                continue
            elif (blocked and blocked[0].overtaken >= PATIENCE) or not self.residency.fits(lease.adapters):
                blocked.append(lease)
            else:
                for earlier in blocked:
                    earlier.overtaken += 1
                self.waiting.remove(lease)
                self._hold(lease)

    def _hold(self, lease: HostLease) -> None:
        new, evicted = self.residency.hold(lease.adapters, lease.share)
        self._granted[lease.share.name] += 1
        self.loads += len(new)
        self.evictions += len(evicted)
        for digest in evicted:
            del self._weights[digest]
        self.residency.hold(new)  # a second hold lasts until they are read, even if the request goes away
        self._weights |= {adapter.digest: self._readers.submit(self._read, adapter) for adapter in new}
        lease.granted.set_result({adapter.digest: self._weights[adapter.digest] for adapter in lease.adapters})
        for adapter in new:
            self._weights[adapter.digest].add_done_callback(partial(self._on_read_done, adapter.digest))

    def _on_read_done(self, digest: str, _: Future[Packed]) -> None:
        with self._lock:
            self._release_digests([digest])
            self._grant()

    def _release_digests(self, digests: Sequence[str]) -> None:
        """Drops one hold on each adapter, and evicts those whose read failed so that the next request retries."""
        self.residency.release(digests)
        for digest in digests:
            weights = self._weights.get(digest)
            if weights and weights.done() and weights.exception():
                self.evict(digest)
