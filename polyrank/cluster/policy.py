"""Chooses a replica for each request. It sees only digests and counts, so the simulator runs it as it is."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from cachetools import LRUCache

OPEN_BOUND, OPEN_SLACK = 1.15, 2  # a replica's open requests: this times the mean, and so many more
SHARE_BOUND, SHARE_SLACK = 1.15, 8  # its recent requests: this times the mean, and so many more
_RECENT = 512  # requests for each replica, after which the counts are halved
_FRESH = 32  # requests for each replica, within which a key that it had is surely still cached
_REMEMBERED = 1 << 18  # keys


class Hint(NamedTuple):
    keys: tuple[bytes, ...] = ()  # what a replica may have cached for the request, from general to particular
    avoid: frozenset[str] = frozenset()  # replicas that have failed it


class Policy(Protocol):
    def choose(self, keys: Sequence[bytes], loads: Mapping[str, int]) -> str:
        """`loads` has each candidate's open requests."""


class RoundRobin:
    def __init__(self) -> None:
        self._turn = 0

    def choose(self, keys: Sequence[bytes], loads: Mapping[str, int]) -> str:
        self._turn += 1
        return sorted(loads)[self._turn % len(loads)]


class Affinity:
    """Among the replicas within the bounds, one that has had the request's most particular keys.

    What no replica has had goes by rendezvous hashing. So several gateways agree without talking, and a replica that
    comes or goes moves only its own share.
    """

    def __init__(self) -> None:
        self._holders: LRUCache[bytes, dict[str, int]] = LRUCache(_REMEMBERED)  # with the turn of their last use
        self._turn = 0
        self._recent: dict[str, float] = {}

    def choose(self, keys: Sequence[bytes], loads: Mapping[str, int]) -> str:
        if not keys:
            return min(loads, key=loads.__getitem__)
        self._turn += 1
        allowed, warm = self._within_bounds(loads), dict[str, int]()
        for key in reversed(keys):
            warm = {
                each: turn for each, turn in self._holders.get(key, {}).items() if each in (warm or allowed)
            } or warm
        # What several replicas have in use evens out the load. Otherwise the latest, so that spare copies age out.
        if fresh := [each for each, turn in warm.items() if self._turn - turn < _FRESH * len(loads)]:
            chosen = min(fresh, key=loads.__getitem__)
        elif warm:
            chosen = max(warm, key=warm.__getitem__)
        else:
            chosen = max(allowed, key=lambda each: hashlib.blake2b(keys[0] + each.encode(), digest_size=8).digest())
        self._recent[chosen] += 1
        for key in keys:
            holders = {each: turn for each, turn in self._holders.get(key, {}).items() if each in loads}
            self._holders[key] = holders | {chosen: self._turn}
        return chosen

    def _within_bounds(self, loads: Mapping[str, int]) -> set[str]:
        recent, mean = self._recent, (sum(loads.values()) + 1) / len(loads)
        usual = sum(recent.values()) / max(1, len(recent))
        if recent.keys() != loads.keys() or usual > _RECENT:
            factor = 0.5 if usual > _RECENT else 1.0
            recent = self._recent = {each: factor * recent.get(each, usual) for each in loads}
            usual = sum(recent.values()) / len(recent)
        most_open, most_recent = math.ceil(OPEN_BOUND * mean) + OPEN_SLACK, SHARE_BOUND * usual + SHARE_SLACK
        free = {each for each, load in loads.items() if load < most_open}
        return {each for each in free if recent[each] < most_recent} or free


POLICIES: dict[str, Callable[[], Policy]] = {"affinity": Affinity, "round-robin": RoundRobin}
