"""A request's place among the tenants: whose turn it takes, and whose cached work it may meet."""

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
        """Of what the request leaves in the caches."""
        grouped = self.sharing.startswith("group:") and self.salt is None
        return Share(self.sharing, self.weight) if grouped else self.share

    @cached_property
    def key(self) -> bytes:
        """Requests with the same key share token by token."""
        identity = [self.tenant, self.created, self.salt] if self.owner.name == self.tenant else [self.sharing]
        return hashlib.sha256(json.dumps(identity).encode()).digest()

    @property
    def public_key(self) -> bytes | None:
        """Requests with the same one, unless it is None, share whole prefixes that end at a boundary."""
        return None if self.sharing == "private" or self.salt is not None or self.own_adapter else b"%d" % self.epoch
