"""Decides whether a checkpoint's LM head is its embedding. Its tensors count for more than `tie_word_embeddings`."""

from collections.abc import Callable

import torch

from polyrank.models.quantization.unpacking import Stored, dequantised


class Tables:
    """The embedding and the LM head among a checkpoint's tensors. `paths` are their modules' after `rename`."""

    def __init__(self, stored: Stored, paths: tuple[str, str], rename: Callable[[str], str]) -> None:
        keys = {rename(key): key for key in stored}
        self._stored = stored
        self._embedding_name = f"{paths[0]}.weight"
        self._embedding = keys.get(self._embedding_name)
        self._head = keys.get(f"{paths[1]}.weight")

    def are_tied(self, flag: bool) -> bool:
        """One table alone serves as both. Two are tied, as in transformers, only if they are equal and flagged so."""
        if not (self._embedding and self._head):
            return True
        return flag and torch.equal(*(dequantised(self._stored[key]()) for key in (self._embedding, self._head)))

    def as_one(self) -> Stored:
        """Returns the checkpoint's tensors with a single table, under the embedding's name."""
        stored = dict(self._stored)
        if self._head:
            stored.setdefault(self._embedding or self._embedding_name, stored.pop(self._head))
        return stored
