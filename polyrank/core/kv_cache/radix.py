"""The radix tree of prefix caching. A node stands for one page's worth of tokens, which it knows by their keys."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from polyrank.fairness import Share

Keys = tuple[int, ...]

SNAPSHOT = -1  # the index of a node's snapshot among its groups

_keys_of = attrgetter("keys")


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
    owner: Share  # the same throughout a subtree of the root
    children: list["Node"]  # sorted by their keys. Most nodes have one, for which a dict would cost far more
    tables: int = 0  # block tables whose path ends here

    def child(self, keys: Keys) -> "Node | None":
        place = bisect.bisect_left(self.children, keys, key=_keys_of)
        if place < len(self.children) and self.children[place].keys == keys:
            return self.children[place]
        return None

    def nearest_child(self, keys: Keys) -> tuple["Node | None", int]:
        """The child that shares the longest start with `keys`, and that length. It is a neighbour in sorted order."""
        children = self.children
        place = bisect.bisect_left(children, keys, key=_keys_of)
        if place < len(children) and children[place].keys == keys:
            return children[place], len(keys)
        nearest = None
        longest = 0
        for neighbour in children[max(place - 1, 0) : place + 1]:
            shared = _shared_length(keys, neighbour.keys)
            if shared > longest:
                nearest = neighbour
                longest = shared
        return nearest, longest

    def descend(self, pages: Iterable[Keys], owner: Share) -> list["Node"]:
        """Returns the path below this node that has these keys, and adds the nodes that it lacks."""
        path = []
        groups = len(self.cached)
        node = self
        for keys in pages:
            children = node.children
            child = node.child(keys) if children else None
            if child is None:
                child = Node(keys, node, [None] * groups, owner, [])
                if children:
                    bisect.insort(children, child, key=_keys_of)
                else:
                    children.append(child)
            path.append(child)
            node = child
        return path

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
            child = self.child(keys[:length])
            if child and child.cached[SNAPSHOT]:
                return child
        return None

    def prune(self) -> None:
        """Removes this node and then its ancestors, as long as they have no pages, children or block tables."""
        node = self
        while node.parent and not (node.children or node.tables or any(node.cached)):
            siblings = node.parent.children
            place = bisect.bisect_left(siblings, node.keys, key=_keys_of) if len(siblings) > 1 else 0
            del siblings[place]
            node = node.parent

    def descendants(self) -> Iterator["Node"]:
        unvisited = list(self.children)
        while unvisited:
            node = unvisited.pop()
            unvisited.extend(node.children)
            yield node


def _shared_length(first: Keys, second: Keys) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
