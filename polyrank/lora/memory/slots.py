"""Which adapters are on the device, in which slots and pages. Accounting only: the runner does the copying."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from polyrank.fairness import Share
from polyrank.lora.adapter import Packed
from polyrank.lora.memory.residency import Residency
from polyrank.lora.plan import AdapterPlan

Stack = tuple[tuple[int, float], ...]  # a plan as the kernels see it: (slot, scale)


@dataclass(frozen=True)
class Load:
    """One in the `background` runs beside the steps, and is not used until the runner says that it has landed."""

    packed: Packed
    slot: int
    pages: tuple[int, ...]
    background: bool = False
    number: int = field(default_factory=itertools.count().__next__)

    def of(self, shard: Packed) -> "Load":
        """One rank's shard may need fewer pages than the largest."""
        return replace(self, packed=shard, pages=self.pages[: len(shard.pages)])


class AdapterSlots:
    def __init__(self, slots: int, pages: int) -> None:
        self.residency = Residency(slots, pages)
        self._free_slots = list(reversed(range(slots)))
        self._free_pages = list(reversed(range(pages)))
        self._places: dict[str, tuple[int, tuple[int, ...]]] = {}
        self._loading: dict[int, str] = {}  # by the number of the load, which holds the adapter meanwhile

    def missing_pages(self, plan: AdapterPlan) -> int:
        return sum(adapter.page_count for adapter in plan.adapters if adapter.digest not in self._places)

    def acquire(
        self, plan: AdapterPlan, weights: Mapping[str, Packed], share: Share, background: bool
    ) -> tuple[list[Load], int]:
        """Hold a plan that fits. Returns what must be copied to the device, and how many adapters were evicted."""
        (new, evicted), loads = self.residency.hold(plan.adapters, share), []
        for digest in evicted:
            self._free(digest)
        for adapter in new:
            pages = tuple(self._free_pages.pop() for _ in range(adapter.page_count))
            loads.append(Load(weights[adapter.digest], self._free_slots.pop(), pages, background))
            self._places[adapter.digest] = loads[-1].slot, pages
            if background:
                self.residency.hold([adapter])
                self._loading[loads[-1].number] = adapter.digest
        return loads, len(evicted)

    def land(self, number: int) -> None:
        if number in self._loading:
            self.residency.release([self._loading.pop(number)])

    def has_landed(self, plan: AdapterPlan) -> bool:
        return not any(adapter.digest in self._loading.values() for adapter in plan.adapters)

    def release(self, plan: AdapterPlan) -> None:
        self.residency.release(adapter.digest for adapter in plan.adapters)

    def stack(self, plan: AdapterPlan) -> Stack:
        """Valid while the plan is held."""
        return tuple((self._places[adapter.digest][0], scale) for adapter, scale in plan.stack)

    def evict(self, digest: str) -> None:
        """Free an adapter's room, unless it is in use or not here."""
        if self.residency.evict(digest):
            self._free(digest)

    def check(self, held: Iterable[AdapterPlan]) -> None:
        """Every slot and page has exactly one owner."""
        residency, places = self.residency, self._places.values()
        residency.check([*(adapter.digest for plan in held for adapter in plan.adapters), *self._loading.values()])
        assert {digest: len(pages) for digest, (_, pages) in self._places.items()} == residency.sizes
        assert sorted(self._free_slots + [slot for slot, _ in places]) == list(range(residency.count))
        assert sorted(self._free_pages + [page for _, pages in places for page in pages]) == list(
            range(residency.pages)
        )

    def _free(self, digest: str) -> None:
        slot, pages = self._places.pop(digest)
        self._free_slots.append(slot)
        self._free_pages.extend(reversed(pages))
