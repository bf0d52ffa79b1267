"""Eviction from a cache that tenants share by weight."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Generic, TypeVar

from polyrank.fairness.ranking import Ranking
from polyrank.fairness.share import Share

DORMANT_SECONDS = 600  # an owner inactive for this long no longer has its share of a cache kept for it

Key = TypeVar("Key", bound=Hashable)


@dataclass(eq=False, slots=True)
class _Account(Generic[Key]):
    name: str
    weight: float
    used: int = 0
    idle: OrderedDict[Key, int] = field(default_factory=OrderedDict)  # least recently used first
    idle_size: int = 0
    active_at: float = 0.0
    last_use: int = 0  # a number that rises with every use of the cache


class FairEviction(Generic[Key]):
    """Accounts for each owner's use of a cache, and chooses which idle entry to evict next.

    That is the least recently used entry of a dormant owner, or else of the owner that uses most for its weight. The
    owners are kept in that order, so no operation looks at all of them.
    """

    def __init__(self) -> None:
        self._accounts: dict[str, _Account[Key]] = {}
        self._idle: dict[Key, _Account[Key]] = {}
        self._awake: OrderedDict[_Account[Key], None] = OrderedDict()  # not dormant; the longest inactive first
        self._total_weight = 0.0  # of those
        self._exact_weight = Fraction()  # the same; a float would drift as owners come and go
        self._eviction_order: Ranking[_Account[Key]] = Ranking()  # those with idle entries
        self._changed: set[_Account[Key]] = set()  # whose places in that order are out of date
        self._uses = itertools.count()

    def __len__(self) -> int:
        return len(self._idle)

    def __contains__(self, key: Key) -> bool:
        return key in self._idle

    def __iter__(self) -> Iterator[Key]:
        return (key for account in self._accounts.values() for key in account.idle)

    def take(self, owner: Share, size: int) -> None:
        self._active(owner).used += size

    def give_back(self, owner: Share, size: int) -> None:
        self._give_back(self._accounts[owner.name], size)

    def unpin(self, key: Key, owner: Share, size: int) -> None:
        """Marks an entry that the owner has taken as idle, so that it may be evicted."""
        self.unpin_all({key: size}, owner)

    def unpin_all(self, sizes: Mapping[Key, int], owner: Share) -> None:
        """The same for several entries, of which the first is to be evicted first."""
        account = self._active(owner)
        self._idle.update(dict.fromkeys(sizes, account))
        account.idle.update(sizes)
        account.idle_size += sum(sizes.values())

    def pin(self, key: Key) -> None:
        account = self._idle.pop(key, None)
        if account:
            account.idle_size -= account.idle.pop(key)
            self._changed.add(account)

    def victim(self, spared: Callable[[Key], bool] | None = None) -> Key:
        """Returns the idle entry to evict next. A spared entry is chosen only if there is no other."""
        self._update_order()
        for account in self._eviction_order:
            for key in account.idle:
                if not (spared and spared(key)):
                    return key
        return next(iter(self))

    def evict(self, size: int, capacity: int) -> list[Key]:
        """Gives back and returns idle entries of at least this total size, which must exist.

        It takes a run of them from the owner that is next, for as long as that is above its fair share of `capacity`.
        """
        evicted = []
        while size > 0:
            self._update_order()
            account = self._eviction_order.first()
            fair_share = self._fair_share(account, capacity, self._total_weight)
            wanted = min(size, max(1, account.used - fair_share), account.idle_size)
            freed = 0
            while freed < wanted:
                key, entry_size = account.idle.popitem(last=False)
                del self._idle[key]
                evicted.append(key)
                freed += entry_size
            account.idle_size -= freed
            self._give_back(account, freed)
            size -= freed
        return evicted

    def can_spare(self, size: int, owner: Share, capacity: int) -> bool:
        """Whether idle entries of this total size lie outside the other owners' fair shares of `capacity`."""
        own = self._accounts.get(owner.name)
        spare = own.idle_size if own else 0
        if spare >= size:
            return True
        self._update_order()
        total_weight = self._total_weight + owner.weight
        if own and own in self._awake:
            total_weight -= own.weight
        for account in self._eviction_order:
            if account is own:
                continue
            fair_share = self._fair_share(account, capacity, total_weight)
            if account.used <= fair_share:
                return False  # all later ones are within their shares too
            spare += min(account.idle_size, account.used - fair_share)
            if spare >= size:
                return True
        return False

    def _fair_share(self, account: _Account[Key], capacity: int, total_weight: float) -> int:
        return int(capacity / total_weight * account.weight) if account in self._awake else 0

    def _give_back(self, account: _Account[Key], size: int) -> None:
        account.used -= size
        self._changed.add(account)
        if not account.used:
            del self._accounts[account.name]
            self._put_to_sleep(account)
            self._changed.remove(account)
            self._eviction_order.discard(account)

    def _add_weight(self, weight: float) -> None:
        self._exact_weight += Fraction(weight)
        self._total_weight = float(self._exact_weight)

    def _active(self, owner: Share) -> _Account[Key]:
        account = self._accounts.get(owner.name) or self._accounts.setdefault(owner.name, _Account(*owner))
        if account.weight != owner.weight:
            self._put_to_sleep(account)
            account.weight = owner.weight
        if account in self._awake:
            self._awake.move_to_end(account)
        else:
            self._awake[account] = None
            self._add_weight(account.weight)
        account.active_at = time.monotonic()
        account.last_use = next(self._uses)
        self._changed.add(account)
        return account

    def _put_to_sleep(self, account: _Account[Key]) -> None:
        if account in self._awake:
            del self._awake[account]
            self._add_weight(-account.weight)
            self._changed.add(account)

    def _update_order(self) -> None:
        dormant_before = time.monotonic() - DORMANT_SECONDS
        while self._awake:
            longest_inactive = next(iter(self._awake))
            if longest_inactive.active_at >= dormant_before:
                break
            self._put_to_sleep(longest_inactive)
        for account in self._changed:
            if not account.idle:
                self._eviction_order.discard(account)
            elif account in self._awake:
                self._eviction_order.put(account, (1, -account.used / account.weight, account.last_use))
            else:
                self._eviction_order.put(account, (0, account.last_use))
        self._changed.clear()
