"""A queue for each tenant, served in the order of the service that the tenants have had."""

import itertools
from collections.abc import Container, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from polyrank.fairness.ranking import Place, Ranking
from polyrank.fairness.share import Share

Item = TypeVar("Item", bound=Hashable)


@dataclass(eq=False, slots=True)
class Service:
    """A tenant's counter of the service that it has had, divided by its weight. It never falls."""

    served: float


class Turn(NamedTuple, Generic[Item]):
    """The item that a set of queues would serve next. Of two turns, the lower goes first."""

    served: float
    tenant: str
    place: Place
    item: Item


class TenantQueues(Generic[Item]):
    """A queue for each tenant. It finds the tenant with the least service without looking at the others."""

    def __init__(self, services: Mapping[str, Service]) -> None:
        self.queues: dict[str, Ranking[Item]] = {}
        self._services = services
        # By their service when last seen. That only rises, so a first tenant whose place is up to date is the first.
        self._tenants: Ranking[str] = Ranking()
        self._paused: set[str] = set()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return (item for queue in self.queues.values() for item in queue)

    def put(self, tenant: str, item: Item, place: Place) -> None:
        if tenant not in self.queues:
            self.queues[tenant] = Ranking()
            if tenant not in self._paused:
                self._rank(tenant)
        self.queues[tenant].put(item, place)
        self._length += 1

    def remove(self, tenant: str, item: Item) -> None:
        queue = self.queues[tenant]
        queue.discard(item)
        self._length -= 1
        if not queue:
            del self.queues[tenant]
            self._tenants.discard(tenant)

    def next_turn(self) -> Turn[Item] | None:
        """The first item of the tenant that has had the least service, among those that are not paused."""
        while self._tenants:
            tenant = self._tenants.first()
            served = self._services[tenant].served
            if served == self._tenants.place_of[tenant][0]:
                queue = self.queues[tenant]
                item = queue.first()
                return Turn(served, tenant, queue.place_of[item], item)
            self._rank(tenant)
        return None

    def pause(self, tenant: str) -> None:
        """Gives the tenant no turn until `resume`."""
        self._paused.add(tenant)
        self._tenants.discard(tenant)

    def resume(self, tenant: str) -> None:
        self._paused.discard(tenant)
        if tenant in self.queues:
            self._rank(tenant)

    def _rank(self, tenant: str) -> None:
        self._tenants.put(tenant, (self._services[tenant].served, tenant))


class FairQueues(TenantQueues[Item]):
    """Tenants' queues together with their service counters. A queue is in order of priority, then of arrival.

    When a tenant returns to the queue, its counter is raised to the lowest counter among the queued tenants, so that
    idling earns no credit.
    """

    def __init__(self) -> None:
        self.services: dict[str, Service] = {}
        super().__init__(self.services)
        self._level = 0.0  # the service counter of the last tenant to leave the queue
        self._arrivals = itertools.count(1)

    def served(self, name: str) -> float:
        return self.services[name].served if name in self.services else self._level

    def charge(self, share: Share, cost: float) -> None:
        """Counts service for a tenant that has been in the queue."""
        self.services[share.name].served += cost / share.weight

    def add(self, share: Share, item: Item, priority: int = 0, first: bool = False) -> None:
        """Queues an item behind those of its priority, or with `first` before them. A lower priority goes earlier."""
        if share.name not in self.queues:
            least = self.next_turn()
            level = least.served if least else self._level
            service = self.services.setdefault(share.name, Service(level))
            service.served = max(service.served, level)
        arrival = next(self._arrivals)
        self.put(share.name, item, (priority, -arrival if first else arrival))

    def remove(self, tenant: str, item: Item) -> None:
        super().remove(tenant, item)
        if tenant not in self.queues:
            self._level = self.served(tenant)

    def pop(self, skipped: Container[str] = ()) -> Item:
        """Removes and returns the first item of the tenant that has had the least service, among those not skipped."""
        while (turn := self.next_turn()) and turn.tenant in skipped:
            self.pause(turn.tenant)
        for tenant in list(self._paused):
            self.resume(tenant)
        assert turn
        self.remove(turn.tenant, turn.item)
        return turn.item
