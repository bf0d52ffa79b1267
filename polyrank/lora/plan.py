"""The adapter plan: what acts on one request. Caches key on the part of it that changed their values."""

import hashlib
import itertools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from polyrank.errors import RequestError
from polyrank.lora.adapter import Adapter
from polyrank.lora.targets import ALORA, DECODER, HEAD, Part


def _last_occurrence(run: Sequence[int], tokens: Sequence[int]) -> int | None:
    starts = reversed(range(len(tokens)))
    return next((at for at in starts if tokens[at] == run[0] and tuple(tokens[at : at + len(run)]) == run), None)


@dataclass(frozen=True)
class AdapterPlan:
    """Adapters with their scales; none for the base model. `starts` has the activated LoRAs that were triggered."""

    stack: tuple[tuple[Adapter, float], ...] = ()
    starts: Mapping[str, int] = field(default_factory=dict)

    @property
    def adapters(self) -> list[Adapter]:
        return [adapter for adapter, _ in self.stack]

    def acting_on(self, *parts: Part) -> "AdapterPlan":
        return AdapterPlan(tuple(each for each in self.stack if not each[0].parts.keys().isdisjoint(parts)))

    def key(self, *parts: Part) -> bytes:
        """Equal for two plans exactly when they do the same to these parts."""
        digest = hashlib.sha256()
        for adapter, scale in self.acting_on(*parts).stack:
            digest.update(b"".join(adapter.parts.get(part, bytes(32)) for part in parts) + struct.pack("<d", scale))
        return digest.digest()

    def triggered_by(self, prompt: Sequence[int]) -> "AdapterPlan":
        """As in PEFT, an activated LoRA acts from the start of its trigger's last occurrence, or else not at all."""
        gated = (adapter for adapter in self.adapters if adapter.manifest.trigger)
        found = {adapter.digest: _last_occurrence(adapter.manifest.trigger, prompt) for adapter in gated}
        stack = tuple(
            each for each in self.stack if found.get(each[0].digest, 0) is not None or each[0].manifest.alters
        )
        return AdapterPlan(stack, {digest: start for digest, start in found.items() if start is not None})

    def phases(self) -> list[tuple[int, "AdapterPlan"]]:
        """What acts on the tokens from each of some positions on. Before its trigger, an activated LoRA has a scale
        of 0, which leaves only the modules that it trained whole."""

        def at(position: int) -> AdapterPlan:
            stack = []
            for adapter, scale in self.acting_on(DECODER, ALORA, HEAD).stack:
                if not adapter.manifest.trigger or self.starts.get(adapter.digest, position + 1) <= position:
                    stack.append((adapter, scale))
                elif adapter.manifest.alters:
                    stack.append((adapter, 0.0))
            return AdapterPlan(tuple(stack))

        return [(position, at(position)) for position in sorted({0, *self.starts.values()})]


def check_stack(stack: Sequence[tuple[str, Adapter, float]]) -> None:
    """Refuses what has no clear meaning. Each level has its name."""
    for name, adapter, scale in stack:
        if scale != 1 and adapter.manifest.alters:
            raise RequestError(f"{name!r} has DoRA or weights trained whole, which no scale applies to", "adapters")
    for (name, first, _), (other, second, _) in itertools.permutations(stack, 2):
        ours, theirs = first.manifest, second.manifest
        if both := set(ours.alters) & set(theirs.alters):
            raise RequestError(
                f"{name!r} and {other!r} cannot be stacked: both have DoRA or weights trained whole in the {min(both)}",
                "adapters",
            )
        if both := set(ours.replaces) & set(theirs.adapts):
            raise RequestError(
                f"{name!r} and {other!r} cannot be stacked: one replaces the {min(both)} that the other was trained on",
                "adapters",
            )
