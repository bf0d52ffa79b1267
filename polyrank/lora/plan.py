"""The adapter plan: which adapters act on one request, and with what scales.

Each cache keys its entries on only the part of the plan that affected their values.
"""

import hashlib
import itertools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from polyrank.errors import RequestError
from polyrank.lora.adapter import Adapter
from polyrank.lora.targets import ALORA, CLASSIFIER, DECODER, HEAD, Part


def _last_occurrence(run: Sequence[int], tokens: Sequence[int]) -> int | None:
    starts = reversed(range(len(tokens)))
    return next((at for at in starts if tokens[at] == run[0] and tuple(tokens[at : at + len(run)]) == run), None)


@dataclass(frozen=True)
class AdapterPlan:
    """A request's adapters with their scales. It is empty for the base model.

    `starts` gives, by digest, the position from which each aLoRA acts, if the prompt has its invocation tokens.
    """

    stack: tuple[tuple[Adapter, float], ...] = ()
    starts: Mapping[str, int] = field(default_factory=dict)

    @property
    def adapters(self) -> list[Adapter]:
        return [adapter for adapter, _ in self.stack]

    @property
    def labels(self) -> int:
        """How many labels the stack's classifier has, or 0 if none of its adapters brings one."""
        return max((adapter.manifest.labels for adapter, _ in self.stack), default=0)

    def acting_on(self, *parts: Part) -> "AdapterPlan":
        """Returns the plan of only those adapters that change one of these parts of the model."""
        stack = tuple((adapter, scale) for adapter, scale in self.stack if not adapter.parts.keys().isdisjoint(parts))
        return AdapterPlan(stack)

    def key(self, *parts: Part) -> bytes:
        """Returns a cache key that is equal for two plans exactly when they do the same to these parts."""
        digest = hashlib.sha256()
        for adapter, scale in self.acting_on(*parts).stack:
            digest.update(b"".join(adapter.parts.get(part, bytes(32)) for part in parts) + struct.pack("<d", scale))
        return digest.digest()

    def triggered_by(self, prompt: Sequence[int]) -> "AdapterPlan":
        """Returns the plan for this prompt, with the position at which each aLoRA starts.

        As in PEFT, an aLoRA acts from the start of the last occurrence of its invocation tokens. If they do not occur,
        it is dropped, unless it has modules that it trained whole.
        """
        aloras = (adapter for adapter in self.adapters if adapter.manifest.trigger)
        found = {adapter.digest: _last_occurrence(adapter.manifest.trigger, prompt) for adapter in aloras}
        stack = tuple(
            (adapter, scale)
            for adapter, scale in self.stack
            if found.get(adapter.digest, 0) is not None or adapter.manifest.alters
        )
        return AdapterPlan(stack, {digest: start for digest, start in found.items() if start is not None})

    def phases(self) -> list[tuple[int, "AdapterPlan"]]:
        """Returns each position at which the decoder's active adapters change, with the plan from there on.

        Before its invocation tokens an aLoRA has a scale of 0, which leaves only the modules that it trained whole.
        """

        def at(position: int) -> AdapterPlan:
            stack = []
            for adapter, scale in self.acting_on(DECODER, ALORA, HEAD, CLASSIFIER).stack:
                if not adapter.manifest.trigger or self.starts.get(adapter.digest, position + 1) <= position:
                    stack.append((adapter, scale))
                elif adapter.manifest.alters:
                    stack.append((adapter, 0.0))
            return AdapterPlan(tuple(stack))

        return [(position, at(position)) for position in sorted({0, *self.starts.values()})]


def check_stack(stack: Sequence[tuple[str, Adapter, float]]) -> None:
    """Refuses a stack of (name, adapter, scale) whose combined effect has no clear meaning."""
    for name, adapter, scale in stack:
        if scale != 1 and adapter.manifest.alters:
            raise RequestError(f"{name!r} has DoRA or weights trained whole, which no scale applies to", "adapters")
    for (name, first, _), (other, second, _) in itertools.permutations(stack, 2):
        ours = first.manifest
        theirs = second.manifest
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
