"""The radix tree of prefix caching. A node stands for one page's worth of tokens, which it knows by their keys."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from polyrank.fairness import ANYONE, Share

Keys = tuple[int, ...]

SNAPSHOT = -1  # the index of a node's snapshot among its groups


@dataclass(eq=False, slots=True)
class CachedPages:
    """One cache group's KV for one node's tokens: a page for each of the group's columns.

    Or it is a snapshot of the recurrent state after the node's last token, which counts as a last group.
    """

    node: "Node"
    group: int
    pages: Sequence[int]
    users: int = 0  # block tables that hold them; without any, they may be evicted


@dataclass(eq=False, slots=True)
class Node:
    """Consecutive tokens of a cached prefix. Only a leaf may have fewer than a page holds."""

    keys: Keys
    parent: "Node | None"
    cached: list[CachedPages | None]  # by group; None where the pages were evicted
    owner: Share = ANYONE  # the same throughout a subtree of the root
    tables: int = 0  # block tables whose path ends here
    children: dict[Keys, "Node"] = field(default_factory=dict)
    sorted_keys: list[Keys] = field(default_factory=list)  # of the children

    def nearest_child(self, keys: Keys) -> tuple["Node | None", int]:
        """The child that shares the longest start with `keys`, and that length. It is a neighbour in sorted order."""
        if keys in self.children:
            return self.children[keys], len(keys)
        place = bisect.bisect_left(self.sorted_keys, keys)
        nearest = None
        longest = 0
        for other in self.sorted_keys[max(place - 1, 0) : place + 1]:
            shared = _shared_length(keys, other)
            if shared > longest:
                nearest = self.children[other]
                longest = shared
        return nearest, longest

    def add_child(self, keys: Keys, owner: Share) -> "Node":
        child = Node(keys, self, [None] * len(self.cached), owner)
        self.children[keys] = child
        bisect.insort(self.sorted_keys, keys)
        return child

    def walk(self, keys: Sequence[int], page_tokens: int) -> tuple[list["Node"], int]:
        """The nodes on the longest known start of `keys`, and its length. The last node may agree only in part."""
        path: list[Node] = []
        length = 0
        node = self
        while length == len(path) * page_tokens:
            child, shared = node.nearest_child(tuple(keys[length : length + page_tokens]))
            if child is None:
                break
            path.append(child)
            length += shared
            node = child
        return path, length

    def child_with_snapshot(self, keys: Keys) -> "Node | None":
        """The longest child that has a snapshot, and whose tokens are all at the start of `keys`."""
        for length in range(len(keys), 0, -1):
            child = self.children.get(keys[:length])
            if child and child.cached[SNAPSHOT]:
                return child
        return None

    def prune(self) -> None:
        """Removes this node and then its ancestors, as long as they have no pages, children or block tables."""
        node = self
        while node.parent and not (node.children or node.tables or any(node.cached)):
            parent = node.parent
            del parent.children[node.keys]
            del parent.sorted_keys[bisect.bisect_left(parent.sorted_keys, node.keys)]
            node = parent

    def descendants(self) -> Iterator["Node"]:
        unvisited = list(self.children.values())
        while unvisited:
            node = unvisited.pop()
            unvisited.extend(node.children.values())
            yield node


def _shared_length(first: Keys, second: Keys) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
