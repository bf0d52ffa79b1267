"""Weighted fair shares of work, of a cache and of a pool of threads."""

import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Container, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

DORMANT_SECONDS = 600  # an owner inactive for this long no longer has its share of a cache kept for it

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Share(NamedTuple):
    name: str = ""
    weight: float = 1.0


ANYONE = Share()


@dataclass
class Hits:
    """A cache's lookups and hits. A hit is on an entry of the asker's own tenant or group, or on another tenant's."""

    lookups: int = 0
    own: int = 0
    cross_tenant: int = 0

    def count(self, hit: bool, foreign: bool) -> None:
        self.lookups += 1
        self.own += hit and not foreign
        self.cross_tenant += hit and foreign


class FairQueues(Generic[Item]):
    """A queue for each tenant, and a counter of the service that it has had, divided by its weight.

    When a tenant returns to the queue, its counter is raised to the lowest counter among the queued tenants, so that
    idling earns no credit.
    """

    def __init__(self) -> None:
        self.queues: dict[str, deque[Item]] = {}
        self._served: dict[str, float] = {}
        self._level = 0.0  # the service counter of the last tenant to leave the queue
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return (item for queue in self.queues.values() for item in queue)

    def served(self, name: str) -> float:
        return self._served.get(name, self._level)

    def charge(self, share: Share, cost: float) -> None:
        self._served[share.name] = self.served(share.name) + cost / share.weight

    def add(self, share: Share, item: Item, first: bool = False) -> None:
        if share.name not in self.queues:
            level = min(map(self.served, self.queues), default=self._level)
            self._served[share.name] = max(self._served.get(share.name, level), level)
        queue = self.queues.setdefault(share.name, deque())
        if first:
            queue.appendleft(item)
        else:
            queue.append(item)
        self._length += 1

    def remove(self, name: str, item: Item) -> None:
        self.queues[name].remove(item)
        self._length -= 1
        if not self.queues[name]:
            del self.queues[name]
            self._level = self.served(name)

    def pop(self, skipped: Container[str] = ()) -> Item:
        """Removes and returns the first item of the tenant that has had the least service, among those not skipped."""
        name = min((name for name in self.queues if name not in skipped), key=self.served)
        item = self.queues[name][0]
        self.remove(name, item)
        return item


_Job = tuple[Share, Callable[[], Any], Future[Any]]


class FairExecutor:
    """A thread pool that takes its next job from the tenant that has had the least of its time.

    Where jobs may be long, `per_tenant` limits how many threads one tenant has at once, so that others need not wait.
    """

    def __init__(
        self, workers: int, name: str, initializer: Callable[[], None] | None = None, per_tenant: int | None = None
    ) -> None:
        self._threads = ThreadPoolExecutor(workers, f"polyrank-{name}", initializer)
        self._per_tenant = per_tenant or workers
        self._jobs: FairQueues[_Job] = FairQueues()
        self._running: Counter[str] = Counter()
        self._lock = threading.Lock()

    def submit(self, share: Share, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        future: Future[Value] = Future()
        with self._lock:
            self._threads.submit(self._run_all)
            self._jobs.add(share, (share, partial(function, *arguments), future))
        return future

    def close(self, wait: bool = False) -> None:
        with self._lock:
            for *_, future in self._jobs:
                future.cancel()
        self._threads.shutdown(wait)

    def _run_all(self) -> None:
        """Runs jobs until none may start. A tenant at its limit has threads that will come back for its other jobs."""
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            at_limit = {name for name, count in self._running.items() if count >= self._per_tenant}
            if self._jobs.queues.keys() <= at_limit:
                return False
            share, job, future = self._jobs.pop(skipped=at_limit)
            if not future.set_running_or_notify_cancel():
                return True
            self._running[share.name] += 1
        start = time.monotonic()
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
            del job, future  # the error's traceback holds this frame
        with self._lock:
            self._running -= Counter([share.name])
            self._jobs.charge(share, time.monotonic() - start)
        return True


@dataclass(eq=False)
class _Account(Generic[Key]):
    weight: float
    used: int = 0
    idle: OrderedDict[Key, int] = field(default_factory=OrderedDict)  # least recently used first
    idle_size: int = 0
    active_at: float = 0.0

    @property
    def dormant(self) -> bool:
        return time.monotonic() - self.active_at > DORMANT_SECONDS


class FairEviction(Generic[Key]):
    """Accounts for each owner's use of a cache, and chooses which idle entry to evict next.

    That is the least recently used entry of a dormant owner, or else of the owner that uses most for its weight.
    """

    def __init__(self) -> None:
        self._accounts: OrderedDict[str, _Account[Key]] = OrderedDict()  # the longest inactive first
        self._idle: dict[Key, _Account[Key]] = {}

    def __len__(self) -> int:
        return len(self._idle)

    def __contains__(self, key: Key) -> bool:
        return key in self._idle

    def __iter__(self) -> Iterator[Key]:
        return (key for account in self._accounts.values() for key in account.idle)

    def take(self, owner: Share, size: int) -> None:
        self._active(owner).used += size

    def give_back(self, owner: Share, size: int) -> None:
        self._accounts[owner.name].used -= size
        if not self._accounts[owner.name].used:
            del self._accounts[owner.name]

    def unpin(self, key: Key, owner: Share, size: int) -> None:
        """Marks an entry that the owner has taken as idle, so that it may be evicted."""
        account = self._idle[key] = self._active(owner)
        account.idle[key] = size
        account.idle_size += size

    def pin(self, key: Key) -> None:
        if account := self._idle.pop(key, None):
            account.idle_size -= account.idle.pop(key)

    def victim(self, spared: Callable[[Key], bool] = lambda key: False) -> Key:
        """Returns the idle entry to evict next. A spared entry is chosen only if there is no other."""
        accounts = [account for account in self._accounts.values() if account.idle]
        while accounts:
            if accounts[0].dormant:
                account = accounts[0]
            else:
                account = max(accounts, key=lambda candidate: candidate.used / candidate.weight)
            for key in account.idle:
                if not spared(key):
                    return key
            accounts.remove(account)
        return next(iter(self))

    def kept_from(self, owner: Share, capacity: int) -> int:
        """Returns the total size of the idle entries that lie within other owners' fair shares."""
        others = [account for name, account in self._accounts.items() if name != owner.name and not account.dormant]
        capacity_per_weight = capacity / (owner.weight + sum(account.weight for account in others))
        kept = 0
        for account in others:
            over_share = max(0, account.used - int(capacity_per_weight * account.weight))
            kept += max(0, account.idle_size - over_share)
        return kept

    def _active(self, owner: Share) -> _Account[Key]:
        account = self._accounts.get(owner.name) or self._accounts.setdefault(owner.name, _Account(owner.weight))
        account.weight = owner.weight
        account.active_at = time.monotonic()
        self._accounts.move_to_end(owner.name)
        return account
