"""Hits on another tenant's KV. They end only at a boundary that both prompts have.

Each scope has a radix tree of its own, so nothing can be matched token by token across them. A hit copies the pages.
"""

from collections.abc import Iterable
from dataclasses import replace

from cachetools import LRUCache

from polyrank.core.kv_cache.radix import PrefixMatch, RadixCache
from polyrank.core.scheduler.sequence import Sequence

_REMEMBERED = 1 << 16


class Boundaries:
    def __init__(self, kv: RadixCache) -> None:
        self._kv = kv
        self._writers: LRUCache[tuple[bytes, int], int] = LRUCache(_REMEMBERED)  # the first key of the latest

    def record(self, sequence: Sequence) -> None:
        """Its KV goes to the cache."""
        tenancy = sequence.tenancy
        assert tenancy
        for position, digest in sequence.public_prefixes.items():
            if position <= tenancy.scheduled:
                self._writers[digest, tenancy.rope_offset] = tenancy.keys[0]

    def extend(
        self, hit: PrefixMatch, sequence: Sequence, keys: list[int], rope_offset: int, running: Iterable[Sequence]
    ) -> PrefixMatch | None:
        """The hit, or a longer one on another's work. None if that work is under way."""
        for position, digest in reversed(sequence.public_prefixes.items()):
            if not hit.tokens < position < len(keys):
                continue
            writers = [
                tenancy
                for other in running
                if other.public_prefixes.get(position) == digest
                and (tenancy := other.tenancy)
                and (tenancy.rope_offset == rope_offset and tenancy.keys[0] != keys[0])
                and (not other.finish or tenancy.scheduled >= position)
            ]
            pages = next((list(each.lease.pages) for each in writers if each.settled >= position), None)
            if pages is None and (first := self._writers.get((digest, rope_offset))) is not None:
                pages = self._kv.written_pages([first, *keys[1:position]])
            if pages:
                return replace(hit, tokens=position, sources=pages[len(hit.path) : self._kv.pages_for(position)])
            if writers:
                return None
        return hit
