"""Weighted fair shares of work, of a cache and of a pool of threads."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

DORMANT_SECONDS = 600  # after which an owner's share of a cache is no longer kept for it

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Share(NamedTuple):
    name: str = ""
    weight: float = 1.0


ANYONE = Share()


@dataclass
class Hits:
    """What a cache was asked for, and how much of that it had: from the asker's tenant or group, or from another."""

    lookups: int = 0
    own: int = 0
    cross_tenant: int = 0

    def count(self, hit: bool, foreign: bool) -> None:
        self.lookups += 1
        self.own += hit and not foreign
        self.cross_tenant += hit and foreign


class FairQueues(Generic[Item]):
    """A queue for each tenant, and a counter of the service that it has had, divided by its weight.

    A tenant that returns to the queue is raised to the level of those in it, so that idling earns no credit.
    """

    def __init__(self) -> None:
        self.queues: dict[str, deque[Item]] = {}
        self._served: dict[str, float] = {}
        self._level = 0.0  # of the last tenant to leave the queue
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
        queue.appendleft(item) if first else queue.append(item)
        self._length += 1

    def remove(self, name: str, item: Item) -> None:
        self.queues[name].remove(item)
        self._length -= 1
        if not self.queues[name]:
            del self.queues[name]
            self._level = self.served(name)

    def pop(self) -> Item:
        """The first of the tenant that has had least."""
        name = min(self.queues, key=self.served)
        self.remove(name, item := self.queues[name][0])
        return item


class FairExecutor:
    """Threads that take the next job from the tenant that has had least of their time."""

    def __init__(self, workers: int, name: str, initializer: Callable[[], None] | None = None) -> None:
        self._threads = ThreadPoolExecutor(workers, f"polyrank-{name}", initializer)
        self._jobs: FairQueues[tuple[Share, Callable[[], Any], Future[Any]]] = FairQueues()
        self._lock = threading.Lock()

    def submit(self, share: Share, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        future: Future[Value] = Future()
        with self._lock:
            self._threads.submit(self._run_next)
            self._jobs.add(share, (share, partial(function, *arguments), future))
        return future

    def close(self, wait: bool = False) -> None:
        with self._lock:
            for *_, future in self._jobs:
                future.cancel()
        self._threads.shutdown(wait)

    def _run_next(self) -> None:
        with self._lock:
            share, job, future = self._jobs.pop()
        if not future.set_running_or_notify_cancel():
            return
        start = time.monotonic()
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
            del job, future  # the error's traceback holds this frame
        with self._lock:
            self._jobs.charge(share, time.monotonic() - start)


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
    """Who uses how much of a cache, and which of its idle entries goes next: the least recently used one of a dormant
    owner, or else of the owner that uses most for its weight."""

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
        """Something that the owner has taken may now be evicted."""
        account = self._idle[key] = self._active(owner)
        account.idle[key] = size
        account.idle_size += size

    def pin(self, key: Key) -> None:
        if account := self._idle.pop(key, None):
            account.idle_size -= account.idle.pop(key)

    def victim(self, spared: Callable[[Key], bool] = lambda key: False) -> Key:
        """A spared entry goes only if there is no other."""
        accounts = [each for each in self._accounts.values() if each.idle]
        while accounts:
            account = accounts[0] if accounts[0].dormant else max(accounts, key=lambda each: each.used / each.weight)
            for key in account.idle:
                if not spared(key):
                    return key
            accounts.remove(account)
        return next(iter(self))

    def kept_from(self, owner: Share, capacity: int) -> int:
        """How much of what is idle lies within the shares of other owners."""
        others = [each for name, each in self._accounts.items() if name != owner.name and not each.dormant]
        unit = capacity / (owner.weight + sum(each.weight for each in others))
        return sum(max(0, each.idle_size - max(0, each.used - int(unit * each.weight))) for each in others)

    def _active(self, owner: Share) -> _Account[Key]:
        account = self._accounts.get(owner.name) or self._accounts.setdefault(owner.name, _Account(owner.weight))
        account.weight, account.active_at = owner.weight, time.monotonic()
        self._accounts.move_to_end(owner.name)
        return account
