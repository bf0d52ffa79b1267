"""Which tower features and embeddings the runner holds, and the orders that make them. Accounting only."""

from collections.abc import Callable
from dataclasses import dataclass

from cachetools import LRUCache

from polyrank.core.scheduler.limits import Counts
from polyrank.core.scheduler.output import Drop, Encode, EncoderOp, Project, Supply
from polyrank.core.scheduler.sequence import Sequence
from polyrank.fairness import FairEviction, Share
from polyrank.lora.memory.slots import Stack
from polyrank.lora.targets import Part, projector_of, tower_of
from polyrank.multimodal.item import Stage


@dataclass
class Entry:
    size: int
    owner: Share
    done: int = 0  # pieces of features, or 1 for embeddings; steps in flight included
    users: int = 0


class Tier:
    """An item larger than the whole tier is let in when nothing else is in use."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[bytes, Entry] = {}
        self._idle: FairEviction[bytes] = FairEviction()
        self.size = 0
        self.held = 0

    def __getitem__(self, key: bytes) -> Entry:
        return self._entries[key]

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def hold(self, key: bytes, size: int, owner: Share, orders: list[EncoderOp]) -> bool:
        """Pin an entry, making it if there is room."""
        if key not in self._entries:
            if self.held and self.held + size > self._capacity:
                return False
            while self._idle and self.size + size > self._capacity:
                self._idle.pin(victim := self._idle.victim())
                orders.append(Drop(victim))
                gone = self._entries.pop(victim)
                self._idle.give_back(gone.owner, gone.size)
                self.size -= gone.size
            self._entries[key] = Entry(size, owner)
            self._idle.take(owner, size)
            self.size += size
        entry = self._entries[key]
        if not entry.users:
            self._idle.pin(key)
            self.held += entry.size
        entry.users += 1
        return True

    def release(self, key: bytes) -> None:
        entry = self._entries[key]
        entry.users -= 1
        if not entry.users:
            self._idle.unpin(key, entry.owner, entry.size)
            self.held -= entry.size


class EncoderCache:
    """A sequence holds an item's embeddings until its tokens are computed, and its features until they are projected.

    It takes the features last and needs nothing more to be done with them, so no two sequences wait for each other.
    """

    def __init__(self, embeddings: int, feature_values: int, counts: Counts) -> None:
        self._counts = counts
        self.embeddings, self.features = Tier(embeddings), Tier(feature_values)
        self._holds: dict[int, set[int]] = {}  # sequence: the numbers of its items
        self._feature_holds: dict[int, bytes] = {}
        self._public: LRUCache[bytes, tuple[bytes, bytes]] = LRUCache(
            1 << 14
        )  # the keys that an item was last made under

    def advance(
        self, sequence: Sequence, index: int, pieces: int, stack_on: Callable[[Part], Stack], orders: list[EncoderOp]
    ) -> bool:
        """Order what an item still needs, within `pieces` through the tower. Returns whether it is then ready."""
        item, held = sequence.media[index], self._holds.setdefault(sequence.id, set())
        if index not in held and not self._hold(sequence, index, orders):
            return False
        held.add(index)
        entry, data = self.embeddings[key := sequence.media_keys[index]], item.data
        if not entry.done:
            if data.stage is Stage.INPUTS and not self._encode(sequence, index, pieces, stack_on, orders):
                return False
            if data.stage is Stage.EMBEDS and data.values is not None:
                orders.append(Supply(key, item.modality, data.values))
            else:
                features = sequence.feature_keys[index] if data.values is None else data.values
                stack = stack_on(projector_of(item.modality))
                orders.append(Project(key, item.modality, features, data.geometry, item.variant, stack))
            entry.done = 1
        if self._feature_holds.get(sequence.id) == sequence.feature_keys[index]:
            self.features.release(self._feature_holds.pop(sequence.id))  # a later drop comes later among the orders
        return True

    def release(self, sequence: Sequence, computed: int | None = None) -> None:
        """Let go of the items whose embeddings all lie within the first `computed` tokens, or else of everything."""
        held = self._holds.get(sequence.id, set())
        for index in [each for each in held if computed is None or sequence.media[each].positions.last < computed]:
            held.remove(index)
            self.embeddings.release(sequence.media_keys[index])
        if computed is None:
            self._holds.pop(sequence.id, None)
            if sequence.id in self._feature_holds:
                self.features.release(self._feature_holds.pop(sequence.id))

    def _hold(self, sequence: Sequence, index: int, orders: list[EncoderOp]) -> bool:
        """Under its own scope's keys, unless only another's has the item, after the very same prefix."""
        keys, public = sequence.own_media_keys[index], sequence.public_media_keys[index]
        if keys[1] not in self.embeddings and public in self._public and self._public[public][1] in self.embeddings:
            keys = self._public[public]
        item, known, foreign = sequence.media[index], keys[1] in self.embeddings, keys != sequence.own_media_keys[index]
        if not self.embeddings.hold(keys[1], item.positions.embeddings, sequence.scope.owner, orders):
            return False
        self._counts.embeddings.count(known, foreign)
        if not known and item.data.stage is Stage.INPUTS:
            self._counts.features.count(keys[0] in self.features, foreign)
        sequence.feature_keys[index], sequence.media_keys[index] = keys
        if public:
            self._public[public] = keys
        return True

    def _encode(
        self, sequence: Sequence, index: int, most: int, stack_on: Callable[[Part], Stack], orders: list[EncoderOp]
    ) -> bool:
        item, key = sequence.media[index], sequence.feature_keys[index]
        if sequence.id not in self._feature_holds and not self.features.hold(
            key, item.data.feature_size, sequence.scope.owner, orders
        ):
            return False
        self._feature_holds[sequence.id] = key
        entry = self.features[key]
        if pieces := item.data.pieces[entry.done : entry.done + most]:
            orders.append(Encode(key, item.modality, pieces, not entry.done, stack_on(tower_of(item.modality))))
            entry.done += len(pieces)
        return entry.done == len(item.data.pieces)
