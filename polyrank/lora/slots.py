"""Which adapters are on the device, in which slots and pages. Accounting only: the runner does the copying."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from polyrank.lora.plan import AdapterPlan

if TYPE_CHECKING:
    from polyrank.lora.adapter import Adapter

Stack = tuple[tuple[int, float], ...]  # a plan as the kernels see it: (slot, scale)


@dataclass(frozen=True)
class Load:
    adapter: "Adapter"
    slot: int
    pages: tuple[int, ...]


@dataclass
class _Resident:
    slot: int
    pages: tuple[int, ...]
    users: int = 0


class AdapterSlots:
    """An adapter stays while a plan holds it, and after that until its room is needed, least recently used first."""

    def __init__(self, slots: int, pages: int) -> None:
        self.slots, self.pages = slots, pages
        self._free_slots = list(reversed(range(slots)))
        self._free_pages = list(reversed(range(pages)))
        self._residents: dict[str, _Resident] = {}
        self._idle: OrderedDict[str, None] = OrderedDict()
        self._held_pages = 0

    @property
    def resident(self) -> int:
        return len(self._residents)

    @property
    def used_pages(self) -> int:
        return self.pages - len(self._free_pages)

    def fits(self, plan: AdapterPlan) -> bool:
        wanted = {adapter.digest: adapter.page_count for adapter in plan.adapters if not self._is_held(adapter.digest)}
        held = len(self._residents) - len(self._idle)
        return held + len(wanted) <= self.slots and self._held_pages + sum(wanted.values()) <= self.pages

    def acquire(self, plan: AdapterPlan) -> list[Load]:
        """Hold a plan that `fits`. Returns what must be copied to the device before it is used."""
        loads = []
        # Residents first, so that making room for the others cannot evict them.
        for adapter in sorted(plan.adapters, key=lambda each: each.digest not in self._residents):
            if adapter.digest not in self._residents:
                loads.append(self._place(adapter))
            resident = self._residents[adapter.digest]
            if not resident.users:
                self._idle.pop(adapter.digest, None)
                self._held_pages += len(resident.pages)
            resident.users += 1
        return loads

    def release(self, plan: AdapterPlan) -> None:
        for adapter in plan.adapters:
            resident = self._residents[adapter.digest]
            resident.users -= 1
            if not resident.users:
                self._idle[adapter.digest] = None
                self._held_pages -= len(resident.pages)

    def stack(self, plan: AdapterPlan) -> Stack:
        """Valid while the plan is held."""
        return tuple((self._residents[adapter.digest].slot, scale) for adapter, scale in plan.stack)

    def evict(self, digest: str) -> None:
        """Free an adapter's room, unless it is in use or not here."""
        if digest in self._idle:
            del self._idle[digest]
            resident = self._residents.pop(digest)
            self._free_slots.append(resident.slot)
            self._free_pages.extend(reversed(resident.pages))

    def check(self) -> None:
        """Every slot and page has exactly one owner."""
        residents = self._residents.values()
        assert sorted(self._free_slots + [each.slot for each in residents]) == list(range(self.slots))
        assert sorted(self._free_pages + [page for each in residents for page in each.pages]) == list(range(self.pages))
        assert set(self._idle) == {digest for digest in self._residents if not self._is_held(digest)}
        assert self._held_pages == sum(len(each.pages) for each in residents if each.users)

    def _is_held(self, digest: str) -> bool:
        return digest in self._residents and self._residents[digest].users > 0

    def _place(self, adapter: "Adapter") -> Load:
        while not self._free_slots or len(self._free_pages) < adapter.page_count:
            self.evict(next(iter(self._idle)))
        load = Load(adapter, self._free_slots.pop(), tuple(self._free_pages.pop() for _ in range(adapter.page_count)))
        self._residents[adapter.digest] = _Resident(load.slot, load.pages)
        return load
