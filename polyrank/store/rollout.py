"""The rules for which versions of a name serve, which one a rollback returns to, and which are retained.

Nothing here touches the database: the catalog loads a `Rollout`, and saves it after a change.
"""

import hashlib
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from polyrank.errors import AdapterError, ConflictError, NotFoundError, RequestError

NO_VERSION = 0  # a name's current version while it has only staged ones
MOST_IN_SPLIT = 8
MOST_WEIGHT = 1_000_000

# "promoted" is for a version that is or was the current one, unless a rollback left it.
Status = Literal["staged", "promoted", "rolled_back"]
Traffic = Mapping[str, float]  # weights by version, as JSON has them


def preferences(name: str, traffic: Traffic, user: str | None) -> list[int]:
    """Returns a split's versions in the order in which they serve this user. Without a user, the order is random.

    This is weighted rendezvous hashing: each version draws a time from an exponential distribution whose rate is its
    weight, and the earliest wins. It needs no state, and raising one weight moves users only to that version.
    """
    seed = hashlib.sha256(user.encode(errors="surrogatepass")).digest() if user else random.randbytes(32)

    def time_of(version: str) -> float:
        digest = hashlib.sha256(seed + f"{name}@{version}".encode()).digest()
        uniform = (int.from_bytes(digest[:6]) + 0.5) / 2**48
        return -math.log(uniform) / traffic[version]

    return [int(version) for version in sorted(traffic, key=time_of)]


def is_serving(version: int, current: int, traffic: Traffic | None) -> bool:
    """Whether a version is the current one, or has a share of a split."""
    return version == current or str(version) in (traffic or ())


@dataclass
class Version:
    """One version's place in its name's rollout. The fields are columns of the table `versions`."""

    status: Status = "staged"
    replaced: int = 0  # highest for the version that last ceased to be the current one
    kept: bool = False
    suspended_by: str | None = None


@dataclass
class Rollout:
    """The stored versions of one name, and which of them serve."""

    name: str
    current: int = NO_VERSION
    traffic: Traffic | None = None
    versions: dict[int, Version] = field(default_factory=dict)

    def add(self, number: int, staged: bool, most_versions: int) -> None:
        """Adds a version, and drops those that are past the limit and not needed."""
        self.versions[number] = Version()
        if not staged:
            self.promote(number)
        needed = {
            *sorted(self.versions)[-most_versions:],
            *self._earlier()[:1],
            *self._unsuspended(self._earlier())[:1],
        }
        self.versions = {
            number: version
            for number, version in self.versions.items()
            if number in needed or version.kept or is_serving(number, self.current, self.traffic)
        }

    def promote(self, number: int) -> None:
        """Makes a version the current one, and ends any split."""
        self._check_can_serve(number)
        if self.current not in (NO_VERSION, number):
            self.versions[self.current].replaced = 1 + max(version.replaced for version in self.versions.values())
        self.versions[number].status = "promoted"
        self.current = number
        self.traffic = None

    def split(self, weights: Mapping[int, float]) -> None:
        """Shares the name's requests out by weight. Giving all to the current version ends a split."""
        if not all(0 <= weight <= MOST_WEIGHT for weight in weights.values()) or not any(weights.values()):
            raise RequestError(f"weights must be from 0 to {MOST_WEIGHT:,}, and at least one above 0", "weights")
        for number, weight in weights.items():
            self._check_stored(number)
            if weight:
                self._check_can_serve(number)
        if self.current == NO_VERSION:
            raise ConflictError(f"{self.name!r} has only staged versions. Promote one before you split its traffic")
        traffic = {str(number): weight for number, weight in sorted(weights.items()) if weight}
        self.traffic = None if traffic.keys() == {str(self.current)} else traffic

    @property
    def rollback_target(self) -> int | None:
        """The version that a rollback returns to by default.

        While a split tries out candidates, that is the current version, which served alone before them.
        """
        targets = [self.current, *self._earlier()] if self._candidates() else self._earlier()
        return next(iter(self._unsuspended(targets)), None)

    def roll_back(self, number: int | None) -> None:
        """Returns to a version. Those that have served since are rolled back: no later rollback picks them."""
        target = self.rollback_target if number is None else number
        if target is None:
            raise AdapterError(
                f"{self.name!r} has no version to return to: none that served before the current one is stored "
                "(--max-lora-versions) and is neither rolled back nor suspended"
            )
        self._check_can_serve(target)
        history = [self.current, *self._earlier()]
        if target in history:
            left = history[: history.index(target)]
        elif target < self.current:
            left = [self.current]
        else:  # going on to a newer version says nothing against the current one
            left = []
        for rejected in *left, *self._candidates():
            self.versions[rejected].status = "rolled_back"
        self.promote(target)

    def remove(self, number: int) -> None:
        self._check_stored(number)
        if is_serving(number, self.current, self.traffic):
            remedy = "Promote another version" if number == self.current else "End the split"
            raise ConflictError(f"Version {number} of {self.name!r} is serving. {remedy} first, or remove the name")
        del self.versions[number]

    def _earlier(self) -> list[int]:
        """Returns the versions that were current before this one and were not rolled back, the latest first."""
        earlier = [
            (version.replaced, number)
            for number, version in self.versions.items()
            if version.status == "promoted" and number != self.current
        ]
        return [number for _, number in sorted(earlier, reverse=True)]

    def _candidates(self) -> list[int]:
        """Returns the versions that the split tries out: those newer than the current one, or not promoted."""
        in_split = map(int, self.traffic or ())
        return [number for number in in_split if number > self.current or self.versions[number].status != "promoted"]

    def _unsuspended(self, numbers: list[int]) -> list[int]:
        return [number for number in numbers if not self.versions[number].suspended_by]

    def _check_stored(self, number: int) -> None:
        if number not in self.versions:
            stored = ", ".join(map(str, sorted(self.versions)))
            raise NotFoundError(f"{self.name!r} has no version {str(number)[:20]}; these are stored: {stored}", "model")

    def _check_can_serve(self, number: int) -> None:
        self._check_stored(number)
        if self.versions[number].suspended_by:
            raise ConflictError(f"Version {number} of {self.name!r} is suspended. Resume it first")
