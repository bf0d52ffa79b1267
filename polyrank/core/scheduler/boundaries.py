"""Prefix matches on another tenant's KV. They end only at a boundary that both prompts have.

Each scope has a radix tree of its own, so nothing can be matched token by token across them. A match copies the pages.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from cachetools import LRUCache

from polyrank.core.kv_cache.manager import KVCacheManager, PrefixMatch, Sources
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.waiting import Prefill

_REMEMBERED_PREFIXES = 1 << 16


class Boundaries:
    """An index from the public digest of a prefix to the scope that last computed it."""

    def __init__(self, kv: KVCacheManager, limits: SchedulerLimits) -> None:
        self._kv = kv
        self._limits = limits
        # By digest and RoPE offset: the first key of that scope's path in the radix tree.
        self._first_keys: LRUCache[tuple[bytes, int], int] = LRUCache(_REMEMBERED_PREFIXES)

    def record(self, sequence: Sequence) -> None:
        """Notes the prefixes of a running sequence whose KV is about to go to the cache."""
        state = sequence.state
        for position, digest in sequence.prefix_keys.public_prefixes.items():
            if position <= state.computed_tokens:
                self._first_keys[digest, state.rope_offset] = state.keys[0]

    def extend(
        self,
        match: PrefixMatch,
        sequence: Sequence,
        keys: list[int],
        rope_offset: int,
        running: Collection[Sequence],
        written_tokens: Mapping[int, int],
    ) -> PrefixMatch | Prefill:
        """Returns the match, or a longer one on another scope's KV, or the work that is computing such KV.

        For the sequences with a chunk in this step, `written_tokens` says how much KV the earlier steps wrote.
        """
        if self._limits.snapshot_pages:
            return self._extend_to_snapshot(match, sequence, keys, rope_offset, running)
        for position, digest in reversed(sequence.prefix_keys.public_prefixes.items()):
            if not match.tokens < position < len(keys):
                continue
            sources: Sources | None = None
            under_way = None
            for other in running:
                state = other.state
                if other.prefix_keys.public_prefixes.get(position) != digest:
                    continue
                if state.rope_offset != rope_offset or state.keys[0] == keys[0]:
                    continue
                if written_tokens.get(other.id, state.computed_tokens) >= position:
                    sources = sources or self._kv.table_sources(state.block_table, position)
                elif not other.finish:
                    under_way = Prefill(other.id, position)
            first_key = self._first_keys.get((digest, rope_offset))
            if sources is None and first_key is not None:
                sources = self._kv.cached_sources([first_key, *keys[1:position]])
            if sources is not None:
                return replace(match, tokens=position, sources=sources)
            if under_way:
                return under_way
        return match

    def _extend_to_snapshot(
        self, match: PrefixMatch, sequence: Sequence, keys: list[int], rope_offset: int, running: Collection[Sequence]
    ) -> PrefixMatch | Prefill:
        """With recurrent layers, a boundary's snapshot is at the end of the last whole page before it."""
        for boundary, digest in reversed(sequence.prefix_keys.public_prefixes.items()):
            position = boundary - boundary % self._limits.page_tokens
            if not match.tokens < position <= boundary < len(keys):
                continue
            others = [
                other
                for other in running
                if other.prefix_keys.public_prefixes.get(boundary) == digest and other.state.rope_offset == rope_offset
            ]
            first_keys = {other.state.keys[0] for other in others}
            if (digest, rope_offset) in self._first_keys:
                first_keys.add(self._first_keys[digest, rope_offset])
            for first_key in first_keys - {keys[0]}:
                their_keys = [first_key, *keys[1:position]]
                snapshot = self._kv.snapshot_after(their_keys)
                sources = self._kv.cached_sources(their_keys) if snapshot else None
                if sources is not None:
                    return replace(match, tokens=position, sources=sources, snapshot=snapshot)
            for other in others:
                if position in other.state.snapshots_due and not other.finish:
                    return Prefill(other.id, position)
        return match
