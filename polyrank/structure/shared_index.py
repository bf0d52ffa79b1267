"""Follows an adapter's grammars with the base model's index of the vocabulary.

llguidance holds the GIL while it builds an index, which pauses every stream. Most adapters need none of their own: they
differ from the base only in special tokens and end tokens, and a grammar allows no special token that it does not name.
"""

import re
from collections.abc import Collection, Mapping

from polyrank.cancellation import checked
from polyrank.structure.constraint import Constraint, Grammars

_TOKEN_NAME = re.compile(r"<[^<>\s]+>")  # as a grammar writes one: <|end|>, <[7]> or a set such as <[^7-9]>
_TOKEN_ID = re.compile(r"<\[([0-9]{1,9})\]>")


class SharedIndexGrammars(Grammars):
    """Compiles a grammar with `base`, unless it may name one of the `changed` special tokens. Then `own` compiles it.

    `changed` has the texts of the special tokens that the adapter adds or renames, and `more_ends` the end tokens that
    it has beside the base's.
    """

    def __init__(self, base: Grammars, own: Grammars, changed: Mapping[int, str], more_ends: Collection[int]) -> None:
        super().__init__(own._describe, own._end_tokens)
        self._base = base
        self._own = own
        self._changed = changed
        self._ids = {text: token for token, text in changed.items()}
        self._more_ends = frozenset(more_ends)

    def special_token(self, text: str, field: str) -> int | None:
        if text in self._ids:
            return self._ids[text]
        token = self._base.special_token(text, field)
        return None if token in self._changed else token

    def compile(self, grammar: str, scope: bytes, field: str) -> Constraint:
        if self._changed and any(self._may_be_changed(name[0]) for name in checked(_TOKEN_NAME.finditer(grammar))):
            return self._own.compile(grammar, scope, field)
        return self._base.compile(grammar, scope, field).with_ends(self._more_ends)

    def _may_be_changed(self, name: str) -> bool:
        """The grammar is JSON, so a name with an escape in it could be any."""
        if token := _TOKEN_ID.fullmatch(name):
            return int(token[1]) in self._changed
        return name in self._ids or name.startswith("<[") or "\\" in name
