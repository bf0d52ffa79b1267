"""Turns an answer's tokens into text as they are generated, and finds its stop strings."""

import codecs
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from polyrank.core.frontend.stop_strings import StopStrings

if TYPE_CHECKING:
    from polyrank.core.frontend.tokenizer import Tokenizer

REPLACEMENT_CHARACTER = "\ufffd"  # what an incomplete UTF-8 character decodes to
_CONTEXT_TOKENS = 4
# Pending tokens are decoded again with each new one. A run this long is cut between characters, or at twice it anyhow.
_LONG_RUN = 16


class IncrementalDetokenizer:
    """Decodes an answer as its tokens arrive.

    It holds back an incomplete character, and any text that may be the start of a stop string. The special tokens in
    `markers` are never skipped, and those that are can still be part of a stop string. With `include_stop`, the text
    ends after a stop string rather than before it.
    """

    def __init__(
        self,
        tokenizer: "Tokenizer",
        prompt: Sequence[int],
        stops: Sequence[str],
        skip_special_tokens: bool,
        markers: Collection[str] = (),
        include_stop: bool = False,
        spaces_between_special_tokens: bool = True,
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = StopStrings(stops, include_stop) if stops else None
        self._unspaced = {} if skip_special_tokens or spaces_between_special_tokens else tokenizer.added_tokens
        self._last_token = -1
        self._skip = skip_special_tokens and not markers
        self._hidden = tokenizer.special_tokens(markers) if skip_special_tokens and markers else None
        self._context = list(prompt[-_CONTEXT_TOKENS:])  # decoded with the new tokens, for the spaces between them
        if self._decode(self._context).endswith(REPLACEMENT_CHARACTER):
            self._context = []
        self._pending: list[int] = []
        self.length = 0  # of the text decoded so far
        self.stopped = False
        self.stop_string: str | None = None  # the one that stopped it

    def push(self, token: int, may_stop: bool) -> str:
        """Adds a token, and returns the text that can now be sent."""
        piece = self._tokenizer.pieces.get(token)
        if piece is None:
            piece = self._tokenizer.piece(token)
        if self._unspaced:
            if self._last_token in self._unspaced:
                piece = self._unspaced.get(token, piece)
            self._last_token = token
        if piece and not self._pending:
            self._context = [token]
            return self._release(piece, may_stop)
        if self._stops and (spelling := self._skipped_spelling(token)):
            return self._release(spelling, may_stop, shown=False)
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(REPLACEMENT_CHARACTER) and self._may_be_incomplete():
            return ""
        if text:
            self._context = self._pending
        self._pending = []
        return self._release(text, may_stop)

    def flush(self) -> str:
        """Returns the text that is still held back, at the end of the answer."""
        if self.stopped:
            return ""
        return self._release(self._pending_text(), may_stop=True) + (self._stops.held if self._stops else "")

    def _may_be_incomplete(self) -> bool:
        """Whether later tokens could change the pending text's last character, which may also be U+FFFD for good."""
        if not _LONG_RUN <= len(self._pending) < 2 * _LONG_RUN:
            return len(self._pending) < _LONG_RUN
        end = b"".join(map(self._tokenizer.token_bytes, self._pending[-_CONTEXT_TOKENS:]))
        return codecs.utf_8_decode(end, "replace", False)[1] < len(end)

    def _skipped_spelling(self, token: int) -> str | None:
        is_skipped = self._skip or (self._hidden and token in self._hidden)
        return self._tokenizer.special_spelling(token) if is_skipped else None

    def _decode(self, tokens: list[int]) -> str:
        shown = [token for token in tokens if token not in self._hidden] if self._hidden else tokens
        return self._tokenizer.decode(shown, self._skip)

    def _pending_text(self) -> str:
        before = self._decode(self._context)
        after = self._decode(self._context + self._pending)
        # With byte tokens, one bad byte spoils the whole run of them, characters already sent included.
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)

    def _release(self, new: str, may_stop: bool, shown: bool = True) -> str:
        if shown:
            self.length += len(new)
        if not self._stops:
            return new
        text, self.stop_string = self._stops.add(new, shown, may_stop)
        self.stopped = self.stop_string is not None
        return text
