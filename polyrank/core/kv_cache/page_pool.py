"""The pool's pages: which are free, which tenant each counts against, and which cached ones are evicted next."""

from collections.abc import Sequence

from polyrank.core.kv_cache.groups import NULL_PAGE
from polyrank.core.kv_cache.radix import CachedPages
from polyrank.fairness import FairEviction, Share


class PagePool:
    """A page is free, private to one block table, or cached in the radix tree. Unpinned cached pages count as room."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._unused = range(NULL_PAGE + 1, NULL_PAGE + 1 + size)  # never allocated yet; there may be millions
        self._freed: list[int] = []
        self.unpinned: FairEviction[CachedPages] = FairEviction()
        self.available = size  # free or unpinned

    @property
    def free_count(self) -> int:
        return len(self._freed) + len(self._unused)

    @property
    def free_pages(self) -> list[int]:
        return [*self._freed, *self._unused]

    def spares_others(self, owner: Share, count: int) -> bool:
        """Whether the owner can allocate this many pages without pushing another's cache below its fair share."""
        if count <= self.free_count:
            return True
        return self.unpinned.can_spare(count - self.free_count, owner, self.size)

    def allocate(self, owner: Share, count: int) -> list[int]:
        """Returns private pages, and evicts cached ones if it must. At least `count` must be available."""
        self.unpinned.take(owner, count)
        self.available -= count
        for cached in self.unpinned.evict(count - self.free_count, self.size):
            self._freed += cached.pages
            node = cached.node
            node.cached[cached.group] = None
            node.prune()
        kept = max(0, len(self._freed) - count)
        pages = self._freed[kept:][::-1]
        del self._freed[kept:]
        missing = count - len(pages)
        if missing:
            pages.extend(self._unused[:missing])
            self._unused = self._unused[missing:]
        return pages

    def free(self, owner: Share, pages: Sequence[int]) -> None:
        """Takes back private pages."""
        self._freed.extend(pages)
        self.available += len(pages)
        self.unpinned.give_back(owner, len(pages))

    def pin(self, cached: CachedPages) -> None:
        if not cached.users:
            self.unpinned.pin(cached)
            self.available -= len(cached.pages)
        cached.users += 1

    def unpin(self, *held: CachedPages) -> None:
        """Lets go of cached pages on one path of the tree. Of those left unused, the first is evicted first."""
        unused = {}
        for cached in held:
            cached.users -= 1
            if not cached.users:
                unused[cached] = len(cached.pages)
        if unused:
            self.unpinned.unpin_all(unused, held[0].node.owner)
            self.available += sum(unused.values())

    def touch(self, cached: CachedPages) -> None:
        """Marks the pages as the most recently used."""
        self.pin(cached)
        self.unpin(cached)
