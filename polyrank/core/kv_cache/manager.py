"""Gives sequences their block tables, and keeps their KV in the radix tree for later prompts.

Whole pages are shared in place. Where a prompt agrees with only the start of a page, that page is copied, so a prefix
match is exact to the token. An "entry" is one row of a block table: the pages for `page_tokens` consecutive positions.

A model with recurrent layers can go on only from a snapshot of their state. Snapshots take pages of the same pool, hang
on the same tree, and are evicted in the same way, so they have the keys and the owner of the KV before them.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from polyrank.core.kv_cache.groups import FULL_ATTENTION_ONLY, NULL_PAGE, CacheGroup
from polyrank.core.kv_cache.page_pool import PagePool
from polyrank.core.kv_cache.radix import SNAPSHOT, CachedPages, Keys, Node
from polyrank.fairness import ANYONE, Share

Sources = Mapping[tuple[int, int], Sequence[int]]  # pages that may be copied, by group and entry


def _in_groups_of(size: int, values: Iterable[int]) -> Iterator[tuple[int, ...]]:
    """Splits the values into consecutive tuples of this size."""
    return zip(*[iter(values)] * size, strict=True)


@dataclass(frozen=True)
class PrefixMatch:
    """The start of a prompt whose KV is cached. It is valid until the cache next changes."""

    tokens: int
    path: list[Node]  # whose pages are shared in place
    sources: Sources = field(default_factory=dict)  # for whatever else those tokens need
    partial: Node | None = None  # the node that the sources are from, if it is the sequence's own scope's
    snapshot: CachedPages | None = None  # of the recurrent state after those tokens


@dataclass(eq=False, slots=True)
class BlockTable:
    """A sequence's pages. Group g holds the entries from `starts[g]` to before `stops[g]`; the rest are never read."""

    owner: Share
    pages: "array[int]"  # [entries, columns], flattened
    path: list[Node]  # the nodes of its first entries
    starts: list[int]
    stops: list[int]


class KVCacheManager:
    """All the accounting of the KV cache. Without `prefix_caching` it is a plain page allocator.

    A sliding-window group frees the pages behind its window. They stay cached until they are evicted, so a later prompt
    can still match in the middle of this one. From admission on, it holds room for a window and `max_chunk` tokens. So
    a prefill never needs more pages than it started with, or prefills could preempt each other for ever.
    """

    def __init__(
        self,
        pages: int,
        page_tokens: int,
        prefix_caching: bool = True,
        groups: Sequence[CacheGroup] = FULL_ATTENTION_ONLY,
        max_chunk: int = 1,
        snapshot_pages: int = 0,
    ) -> None:
        self.pool = PagePool(pages)
        self.columns = sum(group.columns for group in groups)
        self._page_tokens = page_tokens
        self._prefix_caching = prefix_caching
        self._max_chunk = max_chunk
        self._snapshot_pages = snapshot_pages
        self._groups = list(enumerate(groups))
        self._window_groups = [(number, group) for number, group in self._groups if group.window is not None]
        self.has_windows = bool(self._window_groups)
        self._first_columns = [sum(group.columns for group in groups[:number]) for number in range(len(groups))]
        self._empty_entry = array("i", [NULL_PAGE] * self.columns)
        self._root = Node((), None, [None] * (len(groups) + 1), ANYONE, [])
        self._unwritten: set[CachedPages] = set()  # the step being scheduled computes them

    def begin_step(self) -> None:
        self._unwritten.clear()

    def entries_for(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def capacity(self, table: BlockTable) -> int:
        """The length up to which every group has pages."""
        return min(table.stops) * self._page_tokens

    def held_pages(self, tables: Iterable[BlockTable]) -> int:
        count = 0
        for table in tables:
            for number, group in self._groups:
                count += group.columns * (table.stops[number] - table.starts[number])
        return count

    def match(self, keys: Sequence[int]) -> PrefixMatch:
        """The longest start of `keys` from which every group can go on. It changes nothing."""
        path, tokens = self._root.walk(keys, self._page_tokens)
        if self._snapshot_pages:
            return self._match_snapshot(keys, path[: tokens // self._page_tokens])
        if tokens % self._page_tokens and not self._unwritten.isdisjoint(path[-1].cached):
            tokens -= tokens % self._page_tokens  # a step makes its copies first, before this page has its contents
        missing = self._first_missing_entry(path, tokens)
        while missing is not None:
            tokens = missing * self._page_tokens
            missing = self._first_missing_entry(path, tokens)
        return self._match_of(path, tokens)

    def known_tokens(self, keys: Sequence[int]) -> int:
        """How long a start of `keys` the tree has seen, whether or not one could go on from there."""
        return self._root.walk(keys, self._page_tokens)[1]

    def snapshot_after(self, keys: Sequence[int]) -> CachedPages | None:
        """The snapshot after exactly these keys, which are whole pages."""
        path, tokens = self._root.walk(keys, self._page_tokens)
        return path[-1].cached[SNAPSHOT] if path and tokens == len(keys) else None

    def add_snapshot(self, table: BlockTable, tokens: int) -> Sequence[int]:
        """Returns cached pages for the state after the first `tokens`, at which a node of the table's path ends.

        There are none if that snapshot exists, or if they would push other tenants' cache below their shares.
        """
        node = table.path[self.entries_for(tokens) - 1]
        if snapshot := node.cached[SNAPSHOT]:
            self.pool.touch(snapshot)
            return ()
        if self._snapshot_pages > self.pool.available or not self.pool.spares_others(table.owner, self._snapshot_pages):
            return ()
        snapshot = CachedPages(node, SNAPSHOT, self.pool.allocate(table.owner, self._snapshot_pages), users=1)
        node.cached[SNAPSHOT] = snapshot
        self.pool.unpin(snapshot)
        return snapshot.pages

    def cached_sources(self, keys: Sequence[int]) -> Sources | None:
        """The pages that a copy of all of `keys` needs, if the tree had them before this step."""
        path, tokens = self._root.walk(keys, self._page_tokens)
        return self._sources(tokens, path, None) if tokens == len(keys) else None

    def table_sources(self, table: BlockTable, tokens: int) -> Sources | None:
        """The same for the first `tokens` of a running sequence, which earlier steps have computed."""
        return self._sources(tokens, table.path, table)

    def pages_to_admit(self, match: PrefixMatch, length: int) -> int:
        """How far the available pages fall when `admit` is called."""
        count = 0
        for number, group in self._groups:
            start = self._first_entry(group, match.tokens)
            shared = (node.cached[number] for node in match.path[start:])
            pinned = sum(1 for cached in shared if cached and cached.users)
            count += group.columns * (self._stop_entry(group, length, match.tokens) - start - pinned)
        return count

    def admit(self, match: PrefixMatch, length: int, owner: Share = ANYONE) -> tuple[BlockTable, list[tuple[int, int]]]:
        """Returns the block table of a sequence of `length` tokens, and the pages to copy: (source, destination)."""
        starts = [self._first_entry(group, match.tokens) for _, group in self._groups]
        stops = [self._stop_entry(group, length, match.tokens) for _, group in self._groups]
        pages = self._empty_entry * max(stops)
        table = BlockTable(owner, pages, list(match.path), starts, stops)
        self._tip(table).tables += 1

        private = []
        for number, _ in self._groups:
            first_uncached = max(starts[number], len(match.path))
            for entry in range(starts[number], first_uncached):
                if cached := match.path[entry].cached[number]:
                    self.pool.pin(cached)
                    self._set_pages(table, number, entry, cached.pages)
                else:
                    private.append((number, range(entry, entry + 1)))
            private.append((number, range(first_uncached, stops[number])))
        if match.partial:
            self._touch(match.partial)
        if match.snapshot and match.snapshot.node in match.path[-1:]:  # never another scope's
            self.pool.touch(match.snapshot)

        # Allocating may evict the sources. They are all still read before the step overwrites any page.
        for number, entries in private:
            self._allocate(table, number, entries)
        copies: list[tuple[int, int]] = []
        for (number, entry), sources in match.sources.items():
            is_shared = entry < len(match.path) and match.path[entry].cached[number]
            if starts[number] <= entry < stops[number] and not is_shared:
                copies += zip(sources, self._pages_at(table, number, entry), strict=True)
        return table, copies

    def pages_to_grow(self, table: BlockTable, length: int, computed: int) -> int:
        """How many pages `grow` would allocate."""
        count = 0
        for number, group in self._groups:
            missing = self._stop_entry(group, length, computed) - table.stops[number]
            if missing > 0:
                count += missing * group.columns
        return count

    def grow(self, table: BlockTable, length: int, computed: int) -> None:
        """Allocates for a sequence that now has `length` tokens. The pages must be available."""
        for number, group in self._groups:
            entries = range(table.stops[number], self._stop_entry(group, length, computed))
            if entries:
                table.pages += self._empty_entry * (entries.stop - len(table.pages) // self.columns)
                self._allocate(table, number, entries)
                table.stops[number] = entries.stop

    def free_behind_windows(self, table: BlockTable, position: int) -> None:
        """Lets go of the pages that no token from `position` on attends to.

        Steps in flight may still read them. That is safe, since steps run in order and only later ones reuse them.
        """
        for number, group in self._window_groups:
            for entry in range(table.starts[number], self._first_entry(group, position)):
                self.pool.unpin(*self._hand_over(table, number, range(entry, entry + 1)))
                self._set_pages(table, number, entry, [NULL_PAGE] * group.columns)
                table.starts[number] = entry + 1

    def publish(self, table: BlockTable, keys: Sequence[int], tokens: int) -> None:
        """Caches the whole pages among the first `tokens`, which the step being scheduled computes at the latest.

        Each layer writes all its KV before any row attends, so even a sequence in the same step can share them.
        """
        entries = self._extend_path(table, keys, tokens)
        if not entries:
            return
        for number, _ in self._groups:
            held = range(max(entries.start, table.starts[number]), entries.stop)
            for node, pages in zip(table.path[held.start :], self._pages_of(table, number, held), strict=True):
                if node.cached[number] is None:
                    cached = node.cached[number] = CachedPages(node, number, pages, 1)
                    self._unwritten.add(cached)

    def release(self, table: BlockTable, keys: Sequence[int], tokens: int, snapshot: bool = False) -> Sequence[int]:
        """Ends a block table that no step in flight uses, and keeps the KV of its first `tokens` cached.

        With `snapshot`, it returns what `add_snapshot` does for those tokens.
        """
        self._extend_path(table, keys, tokens)
        last_keys = tuple(keys[len(table.path) * self._page_tokens : tokens]) if self._prefix_caching else ()
        if last_keys:
            twin, shared = self._tip(table).nearest_child(last_keys)
            if twin is None or shared < len(last_keys) or snapshot or twin.keys == last_keys:
                self._descend(table, [last_keys])
            else:
                self._touch(twin)

        snapshot_pages = self.add_snapshot(table, tokens) if snapshot else ()  # while its own KV cannot be evicted
        held = []
        for number, _ in self._groups:
            held += self._hand_over(table, number, range(table.starts[number], table.stops[number]))
        if len(self._groups) > 1:
            depth = {node: entry for entry, node in enumerate(table.path)}
            held.sort(key=lambda cached: (depth[cached.node], -cached.group))
        self.pool.unpin(*reversed(held))  # so a prefix is evicted from its end
        self._tip(table).tables -= 1
        self._tip(table).prune()
        return snapshot_pages

    def check(self, tables: Iterable[BlockTable]) -> None:
        """Asserts that every page has exactly one owner, and that every pin has a holder."""
        nodes = list(self._root.descendants())
        all_cached = [cached for node in nodes for cached in node.cached if cached]
        pages = self.pool.free_pages + [page for cached in all_cached for page in cached.pages]
        users: Counter[CachedPages] = Counter()
        tips: Counter[Node] = Counter()
        for table in tables:
            tips[self._tip(table)] += 1
            for number, _ in self._groups:
                for entry in range(table.starts[number], table.stops[number]):
                    held = self._pages_at(table, number, entry)
                    cached = table.path[entry].cached[number] if entry < len(table.path) else None
                    if cached and cached.pages[0] == held[0]:
                        users[cached] += 1
                    else:
                        pages += held
        assert sorted(pages) == list(range(NULL_PAGE + 1, NULL_PAGE + 1 + self.pool.size))
        for cached in all_cached:
            assert cached.users == users[cached]
            assert (cached in self.pool.unpinned) == (cached.users == 0)
        for node in nodes:
            assert node.tables == tips[node]
            assert node.children or node.tables or any(node.cached)
            children_keys = [child.keys for child in node.children]
            assert children_keys == sorted(set(children_keys))
        unpinned = sum(len(cached.pages) for cached in self.pool.unpinned)
        assert self.pool.available == self.pool.free_count + unpinned

    def _match_of(self, path: list[Node], tokens: int) -> PrefixMatch:
        whole, rest = divmod(tokens, self._page_tokens)
        if not rest:
            return PrefixMatch(tokens, path[:whole])
        sources = {(cached.group, whole): cached.pages for cached in path[whole].cached[:SNAPSHOT] if cached}
        return PrefixMatch(tokens, path[:whole], sources, path[whole])

    def _match_snapshot(self, keys: Sequence[int], whole_pages: list[Node]) -> PrefixMatch:
        """The longest start of `keys` that has a snapshot and all its KV."""
        lacking = self._first_missing_entry(whole_pages, len(whole_pages) * self._page_tokens)
        for entry in range(len(whole_pages) if lacking is None else lacking, -1, -1):
            start = entry * self._page_tokens
            parent = whole_pages[entry - 1] if entry else self._root
            node = parent.child_with_snapshot(tuple(keys[start : start + self._page_tokens]))
            if node is None:
                continue
            path = [*whole_pages[:entry], node]
            if self._first_missing_entry(path, start + len(node.keys)) is None:
                return replace(self._match_of(path, start + len(node.keys)), snapshot=node.cached[SNAPSHOT])
        return PrefixMatch(0, [])

    def _first_entry(self, group: CacheGroup, position: int) -> int:
        return group.first_position(position) // self._page_tokens

    def _stop_entry(self, group: CacheGroup, length: int, computed: int) -> int:
        whole = -(-length // self._page_tokens)
        if group.window is None:
            return whole
        most = group.most_entries(length, self._max_chunk, self._page_tokens)
        return min(whole, self._first_entry(group, computed) + most)

    def _first_missing_entry(self, path: list[Node], tokens: int) -> int | None:
        """An entry that the token after the first `tokens` attends to, but that some group no longer has."""
        for number, group in self._window_groups + self._groups:  # windows are short, and the likeliest to lack one
            for entry in range(self._first_entry(group, tokens), self.entries_for(tokens)):
                if path[entry].cached[number] is None:
                    return entry
        return None

    def _sources(self, tokens: int, path: list[Node], table: BlockTable | None) -> Sources | None:
        sources: dict[tuple[int, int], Sequence[int]] = {}
        for number, group in self._groups:
            for entry in range(self._first_entry(group, tokens), self.entries_for(tokens)):
                cached = path[entry].cached[number] if entry < len(path) else None
                if table and entry >= table.starts[number]:
                    sources[number, entry] = self._pages_at(table, number, entry)
                elif cached and cached not in self._unwritten:
                    sources[number, entry] = cached.pages
                else:
                    return None
        return sources

    def _pages_at(self, table: BlockTable, number: int, entry: int) -> Sequence[int]:
        first = entry * self.columns + self._first_columns[number]
        return table.pages[first : first + self._groups[number][1].columns]

    def _pages_of(self, table: BlockTable, number: int, entries: range) -> Iterator[Sequence[int]]:
        """One group's pages for each of these entries."""
        first = entries.start * self.columns + self._first_columns[number]
        stop = entries.stop * self.columns
        columns = range(self._groups[number][1].columns)
        return zip(*[table.pages[first + column : stop : self.columns] for column in columns], strict=True)

    def _set_pages(self, table: BlockTable, number: int, entry: int, pages: Sequence[int]) -> None:
        for place, page in enumerate(pages, entry * self.columns + self._first_columns[number]):
            table.pages[place] = page

    def _allocate(self, table: BlockTable, number: int, entries: range) -> None:
        """Gives one group new private pages for these entries."""
        if not entries:
            return
        width = self._groups[number][1].columns
        pages = array("i", self.pool.allocate(table.owner, width * len(entries)))
        for column in range(width):
            first = entries.start * self.columns + self._first_columns[number] + column
            table.pages[first : entries.stop * self.columns : self.columns] = pages[column::width]

    def _tip(self, table: BlockTable) -> Node:
        return table.path[-1] if table.path else self._root

    def _descend(self, table: BlockTable, pages: Iterable[Keys]) -> None:
        """Lengthens the table's path by a node for each of these pages' keys."""
        tip = self._tip(table)
        tip.tables -= 1
        table.path += tip.descend(pages, table.owner)
        self._tip(table).tables += 1

    def _extend_path(self, table: BlockTable, keys: Sequence[int], tokens: int) -> range:
        """Gives each whole entry among the first `tokens` its node. Returns the entries that had none."""
        page = self._page_tokens
        entries = range(len(table.path), tokens // page if self._prefix_caching else 0)
        if entries:
            self._descend(table, _in_groups_of(page, keys[entries.start * page : entries.stop * page]))
        return entries

    def _hand_over(self, table: BlockTable, number: int, entries: range) -> list[CachedPages]:
        """Gives up one group's pages for these entries. Returns those that stay cached, which are still pinned."""
        held = []
        unwanted: list[int] = []
        pages_by_entry = self._pages_of(table, number, entries)
        for node, pages in zip(table.path[entries.start : entries.stop], pages_by_entry, strict=False):
            cached = node.cached[number]
            if cached is None:
                cached = node.cached[number] = CachedPages(node, number, pages, 1)
            elif cached.pages[0] != pages[0]:
                # Two sequences computed the same tokens, and the other's pages were cached first. They count as used.
                unwanted += pages
                self.pool.pin(cached)
            held.append(cached)
        for pages in pages_by_entry:  # past the end of the path
            unwanted += pages
        if unwanted:
            self.pool.free(table.owner, unwanted)
        return held

    def _touch(self, node: Node) -> None:
        for cached in node.cached:
            if cached:
                self.pool.touch(cached)
