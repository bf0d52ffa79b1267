"""The sharing scope: a hit in any cache is possible only between requests of one scope."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Scope:
    tenant: str = "default"
    salt: str | None = None

    @cached_property
    def key(self) -> bytes:
        return hashlib.sha256(json.dumps([self.tenant, self.salt]).encode()).digest()
