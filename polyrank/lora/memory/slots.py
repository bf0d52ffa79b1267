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
    """An instruction to copy one adapter into a slot and pages of the device pool.

    A `background` load runs beside the steps, and its adapter is not used until the runner reports that the copy has
    finished.
    """

    packed: Packed
    slot: int
    pages: tuple[int, ...]
    background: bool = False
    digest: str = ""
    number: int = field(default_factory=itertools.count().__next__)

    def of(self, shard: Packed) -> "Load":
        """Returns this load for one rank's shard, which may need fewer pages than the largest shard."""
        return replace(self, packed=shard, pages=self.pages[: len(shard.pages)])


class AdapterSlots:
    def __init__(self, slots: int, pages: int) -> None:
        self.residency = Residency(slots, pages)
        self._free_slots = list(reversed(range(slots)))
        self._free_pages = list(reversed(range(pages)))
        self._places: dict[str, tuple[int, tuple[int, ...]]] = {}
        # Digests by load number; a background load holds its adapter until it finishes.
        self._loading: dict[int, str] = {}

    def missing_pages(self, plan: AdapterPlan) -> int:
        return sum(adapter.page_count for adapter in plan.adapters if adapter.digest not in self._places)

    def acquire(
        self, plan: AdapterPlan, weights: Mapping[str, Packed], share: Share, background: bool
    ) -> tuple[list[Load], int]:
        """Holds a plan that fits. Returns what must be copied to the device, and how many adapters were evicted."""
        new, evicted = self.residency.hold(plan.adapters, share)
        loads = []
        for digest in evicted:
            self._free(digest)
        for adapter in new:
            pages = tuple(self._free_pages.pop() for _ in range(adapter.page_count))
            load = Load(weights[adapter.digest], self._free_slots.pop(), pages, background, adapter.digest)
            loads.append(load)
            self._places[adapter.digest] = load.slot, pages
            if background:
                self.residency.hold([adapter])
                self._loading[load.number] = adapter.digest
        return loads, len(evicted)

    def land(self, number: int) -> str | None:
        """Records that a background load has ended. Returns its adapter's digest, unless the load is forgotten."""
        digest = self._loading.pop(number, None)
        if digest:
            self.residency.release([digest])
        return digest

    def is_loading(self, digest: str) -> bool:
        return digest in self._loading.values()

    def release(self, plan: AdapterPlan) -> None:
        self.residency.release(adapter.digest for adapter in plan.adapters)

    def stack(self, plan: AdapterPlan) -> Stack:
        """Returns the plan's slots and scales, which are valid while the plan is held."""
        return tuple((self._places[adapter.digest][0], scale) for adapter, scale in plan.stack)

    def evict(self, digest: str) -> None:
        """Frees an adapter's slot and pages, unless it is in use or not on the device."""
        if self.residency.evict(digest):
            self._free(digest)

    def check(self, held: Iterable[AdapterPlan]) -> None:
        """Asserts that every slot and page has exactly one owner."""
        residency = self.residency
        places = self._places.values()
        residency.check([*(adapter.digest for plan in held for adapter in plan.adapters), *self._loading.values()])
        assert {digest: len(pages) for digest, (_, pages) in self._places.items()} == residency.sizes
        assert sorted(self._free_slots + [slot for slot, _ in places]) == list(range(residency.count))
        used_pages = [page for _, pages in places for page in pages]
        assert sorted(self._free_pages + used_pages) == list(range(residency.pages))

    def _free(self, digest: str) -> None:
        slot, pages = self._places.pop(digest)
        self._free_slots.append(slot)
        self._free_pages.extend(reversed(pages))
