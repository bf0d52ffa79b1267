"""The adapter plan: what acts on one request. Caches key on the part of it that changed their values."""

import hashlib
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING

from polyrank.lora.targets import Part

if TYPE_CHECKING:
    from polyrank.lora.adapter import Adapter


@dataclass(frozen=True)
class AdapterPlan:
    """Adapters with their scales; none for the base model. Holding a plan keeps its weights alive."""

    stack: tuple[tuple["Adapter", float], ...] = ()

    @property
    def adapters(self) -> list["Adapter"]:
        return [adapter for adapter, _ in self.stack]

    def acting_on(self, part: Part) -> "AdapterPlan":
        return AdapterPlan(tuple(each for each in self.stack if part in each[0].parts))

    def key(self, part: Part) -> bytes:
        """Equal for two plans exactly when they do the same to this part."""
        digest = hashlib.sha256()
        for adapter, scale in self.acting_on(part).stack:
            digest.update(adapter.parts[part] + struct.pack("<d", scale))
        return digest.digest()
