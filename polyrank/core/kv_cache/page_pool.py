"""The pool's pages: which are free, which tenant each counts against, and which cached ones are evicted next."""

from collections.abc import Sequence

from polyrank.core.kv_cache.groups import NULL_PAGE
from polyrank.core.kv_cache.radix import CachedPages
from polyrank.fairness import FairEviction, Share


class PagePool:
    """A page is free, private to one block table, or cached in the radix tree. Unpinned cached pages count as room."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.free_pages = list(range(NULL_PAGE + size, NULL_PAGE, -1))
        self.unpinned: FairEviction[CachedPages] = FairEviction()
        self.available = size  # free or unpinned

    def spares_others(self, owner: Share, count: int) -> bool:
        """Whether the owner can allocate this many pages without pushing another's cache below its fair share."""
        if count <= len(self.free_pages):
            return True
        return count <= self.available - self.unpinned.kept_from(owner, self.size)

    def allocate(self, owner: Share, count: int) -> list[int]:
        """Returns private pages, and evicts cached ones if it must. At least `count` must be available."""
        self.unpinned.take(owner, count)
        self.available -= count
        while len(self.free_pages) < count:
            self._evict(self.unpinned.victim())
        pages = self.free_pages[: -count - 1 : -1]
        del self.free_pages[-count:]
        return pages

    def free(self, owner: Share, pages: Sequence[int]) -> None:
        """Takes back private pages."""
        self.free_pages.extend(pages)
        self.available += len(pages)
        self.unpinned.give_back(owner, len(pages))

    def pin(self, cached: CachedPages) -> None:
        if not cached.users:
            self.unpinned.pin(cached)
            self.available -= len(cached.pages)
        cached.users += 1

    def unpin(self, cached: CachedPages) -> None:
        cached.users -= 1
        if not cached.users:
            self.unpinned.unpin(cached, cached.node.owner, len(cached.pages))
            self.available += len(cached.pages)

    def touch(self, cached: CachedPages) -> None:
        """Marks the pages as the most recently used."""
        self.pin(cached)
        self.unpin(cached)

    def _evict(self, cached: CachedPages) -> None:
        self.unpinned.pin(cached)
        self.unpinned.give_back(cached.node.owner, len(cached.pages))
        self.free_pages.extend(cached.pages)
        cached.node.cached[cached.group] = None
        cached.node.prune()
