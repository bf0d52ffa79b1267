"""The KV pages: which are free, which a sequence owns, and which are kept in a radix tree for later prompts.

A node of the tree is one page with the keys of its tokens. Whole pages are shared in place. Where a prompt agrees
with only the start of a page, that page is copied, so hits are exact to the token. Only integers are handled here.
"""

import bisect
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from polyrank.fairness import ANYONE, FairEviction, Share

NULL_PAGE = 0  # belongs to no sequence; padding rows write to it

Keys = tuple[int, ...]


@dataclass(eq=False, slots=True)
class _Node:
    keys: Keys  # fewer than a page holds only in a leaf
    page: int
    parent: "_Node | None"
    owner: Share = ANYONE  # the same throughout a subtree of the root
    users: int = 0
    children: dict[Keys, "_Node"] = field(default_factory=dict)
    ordered: list[Keys] = field(default_factory=list)  # the children's keys, sorted

    def nearest_child(self, keys: Keys) -> tuple["_Node | None", int]:
        """The child that shares the longest start with `keys`, and that length. It is a neighbour in sorted order."""
        at = bisect.bisect_left(self.ordered, keys)
        best, most = None, 0
        for other in self.ordered[max(at - 1, 0) : at + 1]:
            pairs = enumerate(zip(keys, other, strict=False))
            shared = next((index for index, (a, b) in pairs if a != b), min(len(keys), len(other)))
            if shared > most:
                best, most = self.children[other], shared
        return best, most


@dataclass(frozen=True)
class PrefixMatch:
    """Valid until the cache next changes. The pages of `path` are shared, and then those of `sources` are copied."""

    path: list[_Node]
    partial: _Node | None
    tokens: int
    sources: Sequence[int] = ()


@dataclass(eq=False)
class BlockTable:
    """A sequence's pages. The first `len(path)` belong to the tree and are pinned; the rest are its own."""

    pages: "array[int]"
    path: list[_Node]
    owner: Share


class RadixCache:
    """With `reuse` off, this is a plain page allocator."""

    def __init__(self, pages: int, page_tokens: int, reuse: bool = True) -> None:
        self.pages, self._size, self._reuse = pages, page_tokens, reuse
        self._free = list(range(NULL_PAGE + pages, NULL_PAGE, -1))
        self._root = _Node((), NULL_PAGE, None)
        # Unpinned nodes. Among an owner's, a node always comes before its parent, so the first is a leaf.
        self._idle: FairEviction[_Node] = FairEviction()
        self._unwritten: set[_Node] = set()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def spares_others(self, owner: Share, pages: int) -> bool:
        """Whether the owner can take this many without pushing another's cache below its share."""
        return pages <= len(self._free) or pages <= self.available - self._idle.kept_from(owner, self.pages)

    def begin_step(self) -> None:
        self._unwritten.clear()

    def match(self, keys: Sequence[int]) -> PrefixMatch:
        """The longest cached start of `keys`. Changes nothing."""
        path: list[_Node] = []
        node = self._root
        while True:
            start = len(path) * self._size
            page = tuple(keys[start : start + self._size])
            child, shared = node.nearest_child(page)
            if child and shared == self._size:
                path.append(node := child)
            elif child in self._unwritten:  # copies come first in a step, before this page has its contents
                return PrefixMatch(path, None, start)
            else:
                return PrefixMatch(path, child, start + shared, [child.page] if child else [])

    def written_pages(self, keys: Sequence[int]) -> list[int] | None:
        """Those that held all of `keys` before this step."""
        hit = self.match(keys)
        whole = hit.tokens == len(keys) and self._unwritten.isdisjoint(hit.path)
        return [*(node.page for node in hit.path), *hit.sources] if whole else None

    def cost(self, hit: PrefixMatch, tokens: int) -> int:
        """How far `available` falls when a lease of this many tokens is taken on the hit."""
        return self.pages_for(tokens) - sum(node.users > 0 for node in hit.path)

    def lease(self, hit: PrefixMatch, tokens: int, owner: Share = ANYONE) -> tuple[BlockTable, list[tuple[int, int]]]:
        """Pages for more tokens than the hit covers, and the copies that must be made before they are used."""
        lease = BlockTable(array("i", (node.page for node in hit.path)), [], owner)
        for node in hit.path:
            self._pin(lease, node)
        if hit.partial and not hit.partial.users:
            self._idle.pin(hit.partial)
            self._idle.unpin(hit.partial, owner, 1)
        self.grow(lease, tokens)  # may evict the sources; all are still read before any page is overwritten
        return lease, list(zip(hit.sources, lease.pages[len(hit.path) :], strict=False))

    def grow(self, lease: BlockTable, tokens: int) -> bool:
        """Make room for this many tokens in all, or return False and change nothing."""
        missing = self.pages_for(tokens) - len(lease.pages)
        if missing > self.available:
            return False
        if missing > 0:
            self._idle.take(lease.owner, missing)
            lease.pages.extend(self._free.pop() if self._free else self._evict() for _ in range(missing))
        return True

    def publish(self, lease: BlockTable, keys: Sequence[int], tokens: int) -> None:
        """Share the whole pages among the first `tokens`, which the step being scheduled computes at the latest.

        Each layer writes all its KV before any row attends, so even a sequence in the same step can use them.
        """
        for index in range(len(lease.path), tokens // self._size if self._reuse else 0):
            parent, page = self._tip(lease), tuple(keys[index * self._size : (index + 1) * self._size])
            if page in parent.children:
                return  # computed twice. Ours is in use, so `release` merges them
            self._pin(lease, self._add(parent, page, lease.pages[index], lease.owner))
            self._unwritten.add(lease.path[-1])

    def release(self, lease: BlockTable, keys: Sequence[int], tokens: int) -> None:
        """End a lease that no step in flight uses, keeping the KV of its first `tokens` for later."""
        for index in range(len(lease.path), len(lease.pages)):
            parent = self._tip(lease)
            page = tuple(keys[index * self._size : min((index + 1) * self._size, tokens)]) if self._reuse else ()
            twin, shared = parent.nearest_child(page)
            if shared < len(page):
                self._pin(lease, self._add(parent, page, lease.pages[index], lease.owner))
                continue
            self._free.append(lease.pages[index])
            self._idle.give_back(lease.owner, 1)
            if twin:
                self._pin(lease, twin)
        for node in reversed(lease.path):
            node.users -= 1
            if not node.users:
                self._idle.unpin(node, node.owner, 1)

    def check(self, leases: Iterable[BlockTable]) -> None:
        """Every page has exactly one owner, and every pin a holder."""
        nodes = list(self._root.children.values())
        for node in nodes:
            nodes.extend(node.children.values())
            assert node.ordered == sorted(node.children)
        pins, pages = dict.fromkeys(nodes, 0), self._free + [node.page for node in nodes]
        for lease in leases:
            assert list(lease.pages[: len(lease.path)]) == [node.page for node in lease.path]
            pages += lease.pages[len(lease.path) :]
            for node in lease.path:
                pins[node] += 1
        assert sorted(pages) == list(range(NULL_PAGE + 1, NULL_PAGE + 1 + self.pages))
        assert all(node.users == count and (node in self._idle) == (count == 0) for node, count in pins.items())
        age = {node: index for index, node in enumerate(self._idle)}
        assert all(age[node] < age[node.parent] for node in age if node.parent in age)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _tip(self, lease: BlockTable) -> _Node:
        return lease.path[-1] if lease.path else self._root

    def _pin(self, lease: BlockTable, node: _Node) -> None:
        lease.path.append(node)
        node.users += 1
        self._idle.pin(node)

    def _add(self, parent: _Node, keys: Keys, page: int, owner: Share) -> _Node:
        bisect.insort(parent.ordered, keys)
        parent.children[keys] = _Node(keys, page, parent, owner)
        return parent.children[keys]

    def _evict(self) -> int:
        self._idle.pin(node := self._idle.victim())
        self._idle.give_back(node.owner, 1)
        assert node.parent and not node.children
        del node.parent.children[node.keys]
        del node.parent.ordered[bisect.bisect_left(node.parent.ordered, node.keys)]
        return node.page
