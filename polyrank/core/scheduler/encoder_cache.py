"""The accounting of the tower features and media embeddings that the runner holds, and the ops that make them."""

from collections.abc import Callable
from dataclasses import dataclass

from cachetools import LRUCache

from polyrank.core.scheduler.limits import Counts
from polyrank.core.scheduler.output import Drop, Encode, EncoderOp, Project, Supply
from polyrank.core.scheduler.prefix_keys import MediaKeys
from polyrank.core.scheduler.sequence import Sequence
from polyrank.fairness import FairEviction, Share
from polyrank.lora.memory.slots import Stack
from polyrank.lora.targets import Part, projector_of, tower_of
from polyrank.multimodal.item import Stage

_REMEMBERED_ITEMS = 1 << 14

StackOn = Callable[[Part], Stack]  # a sequence's adapters on one part of the model


@dataclass
class Entry:
    size: int
    owner: Share
    done: int = 0  # tiles, or 1 for embeddings that are made at once; steps in flight included
    users: int = 0


class Tier:
    """One cache of bounded size. An item larger than all of it is let in when nothing else is in use."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[bytes, Entry] = {}
        self._unpinned: FairEviction[bytes] = FairEviction()
        self.size = 0
        self.held = 0

    def __getitem__(self, key: bytes) -> Entry:
        return self._entries[key]

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def hold(self, key: bytes, size: int, owner: Share, ops: list[EncoderOp]) -> bool:
        """Pins an entry, which it makes if there is room. Evictions are appended to `ops`."""
        if key not in self._entries:
            if self.held and self.held + size > self._capacity:
                return False
            while self._unpinned and self.size + size > self._capacity:
                ops.append(Drop(self._evict()))
            self._entries[key] = Entry(size, owner)
            self._unpinned.take(owner, size)
            self.size += size
        entry = self._entries[key]
        if not entry.users:
            self._unpinned.pin(key)
            self.held += entry.size
        entry.users += 1
        return True

    def release(self, key: bytes) -> None:
        entry = self._entries[key]
        entry.users -= 1
        if not entry.users:
            self._unpinned.unpin(key, entry.owner, entry.size)
            self.held -= entry.size

    def _evict(self) -> bytes:
        key = self._unpinned.victim()
        entry = self._entries.pop(key)
        self._unpinned.pin(key)
        self._unpinned.give_back(entry.owner, entry.size)
        self.size -= entry.size
        return key


class EncoderCache:
    """The two caches of media: of what the towers give, and of what the projectors make of that.

    A sequence holds an item's embeddings until its tokens are computed, and its features until they are projected. It
    takes the features last and needs nothing more to be done with them, so no two sequences wait for each other.
    """

    def __init__(self, embeddings: int, feature_values: int, counts: Counts) -> None:
        self._counts = counts
        self.embeddings = Tier(embeddings)
        self.features = Tier(feature_values)
        self._held_items: dict[int, set[int]] = {}  # by sequence: the indexes of the items whose embeddings it holds
        self._held_features: dict[int, bytes] = {}  # by sequence
        self._public: LRUCache[bytes, MediaKeys] = LRUCache(_REMEMBERED_ITEMS)  # the keys that an item last had

    def advance(self, sequence: Sequence, index: int, most_tiles: int, stack_on: StackOn, ops: list[EncoderOp]) -> bool:
        """Appends the ops that an item still needs, up to `most_tiles`. Returns whether it is then ready."""
        item = sequence.media[index]
        held = self._held_items.setdefault(sequence.id, set())
        if index not in held and not self._hold_embeddings(sequence, index, ops):
            return False
        held.add(index)
        keys = sequence.prefix_keys.media[index]
        entry = self.embeddings[keys.embeddings]
        data = item.data
        if data.by_tile:
            if not self._project_tiles(sequence, index, most_tiles, stack_on, ops):
                return False
        elif not entry.done:
            if data.stage is Stage.INPUTS and not self._encode(sequence, index, most_tiles, stack_on, ops):
                return False
            if data.stage is Stage.EMBEDS and data.values is not None:
                ops.append(Supply(keys.embeddings, item.encoder, data.values))
            else:
                features = keys.features if data.values is None else data.values
                stack = stack_on(projector_of(item.encoder))
                ops.append(Project(keys.embeddings, item.encoder, features, data.geometry, item.variant, stack))
            entry.done = 1
        if self._held_features.get(sequence.id) == keys.features:
            self.features.release(self._held_features.pop(sequence.id))  # a later drop comes later among the ops
        return True

    def release(self, sequence: Sequence, computed: int | None = None) -> None:
        """Lets go of the items whose embeddings all lie within the first `computed` tokens, or else of everything."""
        held = self._held_items.get(sequence.id, set())
        for index in list(held):
            if computed is None or sequence.media[index].positions.last < computed:
                held.remove(index)
                self.embeddings.release(sequence.prefix_keys.media[index].embeddings)
        if computed is None:
            self._held_items.pop(sequence.id, None)
            if sequence.id in self._held_features:
                self.features.release(self._held_features.pop(sequence.id))

    def _hold_embeddings(self, sequence: Sequence, index: int, ops: list[EncoderOp]) -> bool:
        """Holds them under the sequence's own keys, unless only another scope has them, after the very same prefix."""
        item = sequence.media[index]
        own_keys = sequence.prefix_keys.own_media[index]
        public_digest = sequence.prefix_keys.public_media[index]
        keys = own_keys
        if own_keys.embeddings not in self.embeddings:
            other_keys = self._public.get(public_digest)
            if other_keys and other_keys.embeddings in self.embeddings:
                keys = other_keys
        is_cached = keys.embeddings in self.embeddings
        if not self.embeddings.hold(keys.embeddings, item.positions.embeddings, sequence.scope.owner, ops):
            return False
        self._counts.embeddings.count(is_cached, foreign=keys != own_keys)
        if not is_cached and item.data.stage is Stage.INPUTS:
            self._counts.features.count(keys.features in self.features, foreign=keys != own_keys)
        sequence.prefix_keys.media[index] = keys
        if public_digest:
            self._public[public_digest] = keys
        return True

    def _project_tiles(
        self, sequence: Sequence, index: int, most_tiles: int, stack_on: StackOn, ops: list[EncoderOp]
    ) -> bool:
        """Takes the item's next tiles through the tower and the projector. Returns whether all are then projected."""
        item = sequence.media[index]
        keys = sequence.prefix_keys.media[index]
        entry = self.embeddings[keys.embeddings]
        count = len(item.data.pieces)
        if entry.done == count:
            return True
        self._encode(sequence, index, most_tiles, stack_on, ops)
        encoded = self.features[keys.features].done if sequence.id in self._held_features else 0
        if tiles := range(entry.done, min(encoded, entry.done + most_tiles)):
            project = Project(
                key=keys.embeddings,
                modality=item.encoder,
                features=keys.features,
                geometry=item.data.geometry,
                variant=item.variant,
                stack=stack_on(projector_of(item.encoder)),
                tiles=tiles,
                tile_count=count,
            )
            ops.append(project)
            entry.done = tiles.stop
        return entry.done == count

    def _encode(self, sequence: Sequence, index: int, most_tiles: int, stack_on: StackOn, ops: list[EncoderOp]) -> bool:
        """Runs the tower on the item's next tiles. Returns whether it has then seen them all."""
        item = sequence.media[index]
        key = sequence.prefix_keys.media[index].features
        is_held = sequence.id in self._held_features
        if not is_held and not self.features.hold(key, item.data.feature_size, sequence.scope.owner, ops):
            return False
        self._held_features[sequence.id] = key
        entry = self.features[key]
        tiles = item.data.pieces[entry.done : entry.done + most_tiles]
        if tiles:
            stack = stack_on(tower_of(item.encoder))
            ops.append(Encode(key, item.encoder, tiles, first=not entry.done, stack=stack))
            entry.done += len(tiles)
        return entry.done == len(item.data.pieces)
