"""The keys under which a sequence's KV, tower features and media embeddings are cached."""

import copy
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from polyrank.lora.plan import AdapterPlan
from polyrank.lora.targets import ALORA, DECODER, projector_of, tower_of
from polyrank.multimodal.item import MediaItem
from polyrank.tenants.scope import Scope


class MediaKeys(NamedTuple):
    features: bytes
    embeddings: bytes


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def _as_key(*parts: bytes) -> int:
    """A full digest as a key of the radix tree. It is negative, so no token equals it."""
    return -1 - int.from_bytes(_digest(*parts))


class PrefixKeys:
    """A token's key is its id, with whatever changes the KV from that position on folded in.

    That is a media item, an aLoRA's invocation, and at position 0 the scope, the decoder's adapters and the RoPE
    regime. The public digests leave the scope out: they are how tenants find each other's work at a boundary.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        plan: AdapterPlan,
        media: Sequence[MediaItem],
        scope: Scope,
        boundaries: Sequence[int],
    ) -> None:
        self._scope = scope
        self._prompt_keys = list(prompt)
        self._root = scope.key + plan.key(DECODER)
        self.own_media = [self._fold_in(item, plan) for item in media]
        self.media = list(self.own_media)  # those in use, which the encoder cache may exchange for another scope's

        media_ends = [item.positions.stop for item in media]
        without_adapters = self._public_digests(b"", media_ends)
        self.public_media = [without_adapters.get(end, b"") for end in media_ends]
        for start, active in plan.phases():
            if start in plan.starts.values():
                self._prompt_keys[start] = _as_key(active.key(DECODER, ALORA), b"%d" % self._prompt_keys[start])
        self.public_prefixes = self._public_digests(plan.key(DECODER), [*boundaries, *media_ends])

    def fork(self) -> "PrefixKeys":
        """The keys of another answer to the same prompt."""
        fork = copy.copy(self)
        fork.media = list(self.own_media)
        return fork

    def of_tokens(self, tokens: list[int], rope_offset: int) -> list[int]:
        """A key for each token of the prompt and of the answer so far."""
        keys = self._prompt_keys + tokens[len(self._prompt_keys) :]
        keys[0] = _as_key(self._root, b"%d %d" % (rope_offset, keys[0]))
        return keys

    def _fold_in(self, item: MediaItem, plan: AdapterPlan) -> MediaKeys:
        features = _digest(item.digest, plan.key(tower_of(item.encoder)))
        embeddings = _digest(features, plan.key(projector_of(item.encoder)), b"variant:", item.variant.encode())
        key = _as_key(embeddings)
        for position in item.positions.within(0, len(self._prompt_keys)):
            self._prompt_keys[position] = key
        return MediaKeys(_digest(self._scope.key, features), _digest(self._scope.key, embeddings))

    def _public_digests(self, root: bytes, ends: list[int]) -> dict[int, bytes]:
        """A digest of the prompt up to each end. There are none if the scope shares nothing with others."""
        public_key = self._scope.public_key
        if public_key is None:
            return {}
        digest = hashlib.sha256(public_key + b":" + root)
        digests = {}
        for start, stop in itertools.pairwise([0, *sorted(set(ends))]):
            digest.update(b"".join(b"%d," % key for key in self._prompt_keys[start:stop]))
            digests[stop] = digest.digest()
        return digests
