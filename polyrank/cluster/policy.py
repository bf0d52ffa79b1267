"""Routing policies, which choose a replica for each request.

They see only digests and counts, so the simulator runs them unchanged.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from cachetools import LRUCache

# A replica is passed over once its open requests reach OPEN_BOUND times the mean, plus OPEN_SLACK.
OPEN_BOUND = 1.15
OPEN_SLACK = 2
# The same bound on the number of requests that it has recently been sent.
SHARE_BOUND = 1.15
SHARE_SLACK = 8
_RECENT = 512  # the recent counts are halved once their mean passes this
_FRESH = 32  # a key that a replica saw within this many requests per replica is surely still cached there
_REMEMBERED = 1 << 18  # keys


class Hint(NamedTuple):
    keys: tuple[bytes, ...] = ()  # what a replica may have cached for the request, from general to specific
    avoid: frozenset[str] = frozenset()  # replicas that have failed it


class Policy(Protocol):
    def choose(self, keys: Sequence[bytes], loads: Mapping[str, int]) -> str:
        """Returns a replica's name. `loads` maps each candidate to its number of open requests."""


class RoundRobin:
    def __init__(self) -> None:
        self._turn = 0

    def choose(self, keys: Sequence[bytes], loads: Mapping[str, int]) -> str:
        self._turn += 1
        return sorted(loads)[self._turn % len(loads)]


class Affinity:
    """Prefers the replica that has seen the request's most specific keys, among those within the load bounds.

    A request whose keys no replica has seen is placed by rendezvous hashing. So several gateways agree without
    communicating, and a replica that comes or goes moves only its own share of the keys.
    """

    def __init__(self) -> None:
        # For each key, the replicas that have seen it, with the turn at which each last did.
        self._holders: LRUCache[bytes, dict[str, int]] = LRUCache(_REMEMBERED)
        self._turn = 0
        self._recent: dict[str, float] = {}

    def choose(self, keys: Sequence[bytes], loads: Mapping[str, int]) -> str:
        if not keys:
            return min(loads, key=loads.__getitem__)
        self._turn += 1
        allowed = self._within_bounds(loads)
        warm: dict[str, int] = {}
        for key in reversed(keys):
            candidates = warm or allowed
            matching = {replica: turn for replica, turn in self._holders.get(key, {}).items() if replica in candidates}
            warm = matching or warm
        # Of the replicas that have used these keys lately, take the least loaded. If there is none, take the last
        # one that used them, so that the spare copies on the others age out.
        if fresh := [replica for replica, turn in warm.items() if self._turn - turn < _FRESH * len(loads)]:
            chosen = min(fresh, key=loads.__getitem__)
        elif warm:
            chosen = max(warm, key=warm.__getitem__)
        else:
            chosen = max(
                allowed, key=lambda replica: hashlib.blake2b(keys[0] + replica.encode(), digest_size=8).digest()
            )
        self._recent[chosen] += 1
        for key in keys:
            holders = {replica: turn for replica, turn in self._holders.get(key, {}).items() if replica in loads}
            self._holders[key] = holders | {chosen: self._turn}
        return chosen

    def _within_bounds(self, loads: Mapping[str, int]) -> set[str]:
        recent = self._recent
        mean_open = (sum(loads.values()) + 1) / len(loads)
        mean_recent = sum(recent.values()) / max(1, len(recent))
        if recent.keys() != loads.keys() or mean_recent > _RECENT:
            factor = 0.5 if mean_recent > _RECENT else 1.0
            recent = self._recent = {replica: factor * recent.get(replica, mean_recent) for replica in loads}
            mean_recent = sum(recent.values()) / len(recent)
        max_open = math.ceil(OPEN_BOUND * mean_open) + OPEN_SLACK
        max_recent = SHARE_BOUND * mean_recent + SHARE_SLACK
        free = {replica for replica, load in loads.items() if load < max_open}
        return {replica for replica in free if recent[replica] < max_recent} or free


POLICIES: dict[str, Callable[[], Policy]] = {"affinity": Affinity, "round-robin": RoundRobin}
