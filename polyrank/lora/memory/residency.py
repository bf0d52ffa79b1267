"""Tracks which adapters one tier of memory holds. It does only the accounting, for the device and for the host."""

from collections import Counter
from collections.abc import Collection, Iterable

from polyrank.fairness import ANYONE, FairEviction, Share
from polyrank.lora.adapter import Adapter


class Residency:
    """The adapters in one tier of memory. Each stays while it is held, and after that until its room is needed.

    A pinned adapter is evicted only for a request that could not run otherwise, even alone.
    """

    def __init__(self, count: int, pages: int) -> None:
        self.count = count
        self.pages = pages
        self.pinned: Collection[str] = ()
        self.sizes: dict[str, int] = {}
        self.used_pages = 0
        self._users: Counter[str] = Counter()
        self._idle: FairEviction[str] = FairEviction()
        self._owners: dict[str, Share] = {}  # the tenant that each adapter's memory is charged to
        self._held_pages = 0

    def fits(self, adapters: Iterable[Adapter]) -> bool:
        wanted = {adapter.digest: adapter.page_count for adapter in adapters if adapter.digest not in self._users}
        if wanted and self._users:
            wanted |= {digest: self.sizes[digest] for digest in self.pinned if digest in self._idle}
        return len(self._users) + len(wanted) <= self.count and self._held_pages + sum(wanted.values()) <= self.pages

    def has_free_room(self, adapter: Adapter) -> bool:
        return len(self.sizes) < self.count and self.used_pages + adapter.page_count <= self.pages

    def hold(self, adapters: Iterable[Adapter], share: Share = ANYONE) -> tuple[list[Adapter], list[str]]:
        """Holds adapters, which must fit. Returns those that are new here, and the digests evicted for them."""
        new = []
        evicted = []
        # Residents first, so that making room for the others cannot evict them.
        for adapter in sorted(adapters, key=lambda wanted: wanted.digest not in self.sizes):
            if adapter.digest not in self.sizes:
                while not self.has_free_room(adapter):
                    evicted.append(self._idle.victim(spared=self.pinned.__contains__))
                    self.evict(evicted[-1])
                self.sizes[adapter.digest] = adapter.page_count
                self.used_pages += adapter.page_count
                self._owners[adapter.digest] = share
                self._idle.take(share, adapter.page_count)
                new.append(adapter)
            if adapter.digest not in self._users:
                self._idle.pin(adapter.digest)
                if self._owners[adapter.digest] == ANYONE:  # cached at registration, so charge it to its first user
                    self._idle.take(share, adapter.page_count)
                    self._idle.give_back(ANYONE, adapter.page_count)
                    self._owners[adapter.digest] = share
                self._held_pages += adapter.page_count
            self._users[adapter.digest] += 1
        return new, evicted

    def release(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._users[digest] -= 1
            if not self._users[digest]:
                del self._users[digest]
                self._idle.unpin(digest, self._owners[digest], self.sizes[digest])
                self._held_pages -= self.sizes[digest]

    def evict(self, digest: str) -> bool:
        """Evicts an adapter unless it is held or absent, and returns whether it did."""
        idle = digest in self._idle
        if idle:
            self._idle.pin(digest)
            self._idle.give_back(self._owners.pop(digest), self.sizes[digest])
            self.used_pages -= self.sizes.pop(digest)
        return idle

    def check(self, holds: Iterable[str]) -> None:
        assert self._users == Counter(holds)
        assert sorted([*self._idle, *self._users]) == sorted(self.sizes)
        assert self._held_pages == sum(map(self.sizes.__getitem__, self._users))
        assert self.used_pages == sum(self.sizes.values()) <= self.pages
        assert len(self.sizes) <= self.count
