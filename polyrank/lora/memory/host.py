"""The host tier: packed adapters in main memory, within a budget, read from the disk while their requests queue."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from polyrank.errors import UnavailableError
from polyrank.fairness import ANYONE, Share
from polyrank.fairness.ranking import Ranking
from polyrank.lora.adapter import Adapter, Packed
from polyrank.lora.memory.residency import Residency

PATIENCE = 16  # how many later requests may overtake one whose adapters do not fit yet
_LOOK_AHEAD = 16  # how far into the queue a release looks for requests that may overtake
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
    overtakes_before: int = 0  # the tier's count when it arrived


class _LeaseQueue:
    """The leases that wait. The tenant that has the fewest granted for its weight goes first."""

    def __init__(self) -> None:
        self._queues: dict[str, Ranking[HostLease]] = {}  # each by priority, then by arrival
        self._tenants: Ranking[str] = Ranking()
        self._granted: Counter[str] = Counter()
        self._arrivals = itertools.count()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[HostLease]:
        return (lease for tenant in self._tenants for lease in self._queues[tenant])

    def __contains__(self, lease: HostLease) -> bool:
        return lease in self._queues.get(lease.share.name, ())

    def add(self, lease: HostLease, priority: int) -> None:
        self._queues.setdefault(lease.share.name, Ranking()).put(lease, (priority, next(self._arrivals)))
        self._length += 1
        self._rank(lease.share.name)

    def remove(self, lease: HostLease) -> None:
        self._queues[lease.share.name].discard(lease)
        self._length -= 1
        self._rank(lease.share.name)

    def count_granted(self, tenant: str, change: int) -> None:
        self._granted[tenant] += change
        if not self._granted[tenant]:
            del self._granted[tenant]
        self._rank(tenant)

    def _rank(self, tenant: str) -> None:
        queue = self._queues.get(tenant)
        if not queue:
            self._queues.pop(tenant, None)
            self._tenants.discard(tenant)
            return
        first = queue.first()
        _, arrival = queue.place_of[first]
        self._tenants.put(tenant, (self._granted[tenant] / first.share.weight, arrival))


class HostTier:
    """The cache of packed adapters in host memory. It is safe to use from any thread."""

    def __init__(self, count: int, pages: int, read: Callable[[Adapter], Packed]) -> None:
        self.residency = Residency(count, pages)
        self.loads = self.evictions = 0
        self.waiting = _LeaseQueue()
        self._read = read
        self._lock = threading.RLock()
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="polyrank-disk")
        self._weights: Loading = {}
        self._overtakes = 0  # leases that were granted while one before them did not fit
        self._closed = False

    def lease(self, adapters: Sequence[Adapter], share: Share = ANYONE, priority: int = 0) -> HostLease:
        """Asks for these adapters to be loaded and held. Every lease must be released, granted or not."""
        lease = HostLease(adapters, share)
        lease.granted.set_running_or_notify_cancel()  # so that only `release` withdraws it
        with self._lock:
            lease.overtakes_before = self._overtakes
            self.waiting.add(lease, priority)
            self._grant(newcomer=lease)
        return lease

    def release(self, lease: HostLease) -> None:
        with self._lock:
            if lease in self.waiting:
                self.waiting.remove(lease)
            else:
                self.waiting.count_granted(lease.share.name, -1)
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

    def _grant(self, newcomer: HostLease | None = None) -> None:
        """Grants the waiting leases that fit. Its work follows their number, not the queue's length."""
        if self._closed:
            for lease in self.waiting:
                if not lease.granted.done():
                    lease.granted.set_exception(UnavailableError("The engine was closed"))
            return
        while grantable := self._next_to_grant(newcomer):
            self.waiting.remove(grantable)
            self._hold(grantable)

    def _next_to_grant(self, newcomer: HostLease | None) -> HostLease | None:
        candidates = list(itertools.islice(self.waiting, _LOOK_AHEAD))
        if newcomer and newcomer in self.waiting:
            candidates.append(newcomer)
        for position, lease in enumerate(candidates):
            if self.residency.fits(lease.adapters):
                self._overtakes += position > 0
                return lease
            if self._overtakes - lease.overtakes_before >= PATIENCE:
                return None
        return None

    def _hold(self, lease: HostLease) -> None:
        new, evicted = self.residency.hold(lease.adapters, lease.share)
        self.waiting.count_granted(lease.share.name, 1)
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
