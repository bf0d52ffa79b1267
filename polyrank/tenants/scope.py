"""A request's scope: whose fair share it counts against, and whose cached work it may reuse."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from polyrank.fairness import Share

DEFAULT_TENANT = "default"


@dataclass(frozen=True)
class Scope:
    tenant: str = DEFAULT_TENANT
    salt: str | None = None
    weight: float = 1.0
    sharing: str = "boundaries"
    created: float = 0.0  # a tenant that is deleted and made again is another one
    epoch: int = 0  # changes when any tenant stops sharing, which withdraws all that was offered
    own_adapter: bool = False  # a hit on work under a tenant's own adapter would confirm its weights

    @cached_property
    def share(self) -> Share:
        return Share(self.tenant, self.weight)

    @cached_property
    def owner(self) -> Share:
        """The share that is charged for what the request leaves in the caches."""
        grouped = self.sharing.startswith("group:") and self.salt is None
        return Share(self.sharing, self.weight) if grouped else self.share

    @cached_property
    def key(self) -> bytes:
        """The private cache key. Requests with the same one share cached prefixes token by token."""
        identity = [self.tenant, self.created, self.salt] if self.owner.name == self.tenant else [self.sharing]
        return hashlib.sha256(json.dumps(identity).encode()).digest()

    @property
    def public_key(self) -> bytes | None:
        """The cross-tenant cache key, or None if the request shares nothing that way.

        Requests with the same one share whole prefixes that end at a boundary.
        """
        return None if self.sharing == "private" or self.salt is not None or self.own_adapter else b"%d" % self.epoch
