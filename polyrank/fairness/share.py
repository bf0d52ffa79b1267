"""Whose share something counts against, and whose work a cache hit reuses."""

from dataclasses import dataclass
from typing import NamedTuple


class Share(NamedTuple):
    name: str = ""
    weight: float = 1.0


ANYONE = Share()


@dataclass
class Hits:
    """A cache's lookups and hits. A hit is on an entry of the asker's own tenant or group, or on another tenant's."""

    lookups: int = 0
    own: int = 0
    cross_tenant: int = 0

    def count(self, hit: bool, foreign: bool) -> None:
        self.lookups += 1
        self.own += hit and not foreign
        self.cross_tenant += hit and foreign
