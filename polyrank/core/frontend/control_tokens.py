"""Which of a tokenizer's tokens give a conversation its structure, and how to encode them as plain text."""

import re
import secrets
from collections.abc import Collection, Iterator
from typing import NamedTuple

import tokenizers

from polyrank.cancellation import checked, checkpoint
from polyrank.core.frontend.tokenizer import Tokenizer

# Models write these, and ChatStyle some of them, even under a template that does not.
_USUAL_MARKERS = "<think> <tool_call> <tool_response> [THINK] [TOOL_CALLS] [CALL_ID] [ARGS]"
_BARRED = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>")  # such as <|user|>, also with DeepSeek's wide bars
_BRACKETED = re.compile(r"(?=.*[^\W\d_])[^\w\s].*[^\w\s]")
_UNKNOWN = re.compile(r"\W*unk(nown)?\W*", re.IGNORECASE)  # any rare character may give this token
_FIRST_WORD = re.compile(r"\s*+\W{0,64}(\w{1,64})")
_NAME_IN_TEMPLATE = re.compile(r"""(?<=['"])\w+(?=['"])|(?<=\.)\w+""")
_SLICE_CHARACTERS = 1 << 16
_OVERLAP_CHARACTERS = 1 << 10


class Found(NamedTuple):
    token: int
    start: int  # with the spaces that the token strips
    stop: int


def first_word(text: str) -> re.Match[str] | None:
    return _FIRST_WORD.match(text)


class ControlTokens:
    """The control tokens of one tokenizer under one chat template. It is safe to use from several threads.

    They are the special tokens, the added tokens that end an answer, and the added tokens that are markers: those with
    bars, such as <|user|>, and those in brackets that the template writes, such as <think>. Other added tokens are
    ordinary vocabulary.
    """

    def __init__(self, codec: Tokenizer, template: str, end_tokens: Collection[int]) -> None:
        self._codec = codec
        added = codec.matched_tokens()
        self._spellings = {number: token.content for number, token in added.items()}
        # Without a vocabulary or a pre-tokenizer, all the text between two added tokens is one token.
        self._finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        self._finder.normalizer = codec.with_added([]).normalizer
        self._finder.add_tokens(list(added.values()))
        self._found_ids = {self._finder.token_to_id(text): number for number, text in self._spellings.items()}

        written = self._in_slices(f"{template} {_USUAL_MARKERS}", added)
        markers = {self._spellings[token].replace("/", "") for token in written}
        certain = codec.special_tokens(but=()) | set(end_tokens)
        self._ids = {
            number
            for number, text in checked(self._spellings.items())
            if text.strip() and not _UNKNOWN.fullmatch(text) and (number in certain or _is_marker(text, markers))
        }
        spellings = {self._spellings[number] for number in self._ids}
        self.first_characters = {text.lstrip()[0] for text in spellings}
        self.first_words = {word[1].lower() for word in map(first_word, spellings) if word}
        self.template_names = set(_NAME_IN_TEMPLATE.findall(template)) - spellings

        ordinary = {number: token for number, token in added.items() if number not in self._ids}
        self._stand_in = secrets.token_hex(16)
        self._encoder = codec.with_added([*ordinary.values(), tokenizers.AddedToken(self._stand_in, normalized=False)])
        self._stand_in_id = self._encoder.token_to_id(self._stand_in)
        self._ordinary_ids = {self._encoder.token_to_id(token.content): number for number, token in ordinary.items()}

    def in_text(self, text: str) -> Iterator[int]:
        """Yields the control tokens that are spelt out in a text of any length."""
        return self._in_slices(text, self._ids)

    def encode(self, text: str, masked: str, add_special_tokens: bool) -> list[int]:
        """Tokenises `text`, in which only those control tokens count that `masked` has in the same place."""
        tokens = self._codec.encode(text, add_special_tokens)
        before, after = self._codec.special_counts() if add_special_tokens else (0, 0)
        stop = len(tokens) - after
        kept = self._find(masked, self._ids)
        if [token for token in tokens[before:stop] if token in self._ids] == [found.token for found in kept]:
            return tokens
        return [*tokens[:before], *self._encode_keeping(text, kept), *tokens[stop:]]

    def _encode_keeping(self, text: str, kept: list[Found]) -> Iterator[int]:
        starts = [0, *(found.stop for found in kept)]
        stops = [*(found.start for found in kept), len(text)]
        between = (text[start:stop] for start, stop in zip(starts, stops, strict=True))
        kept_tokens = (found.token for found in kept)
        for token in checked(self._encoder.encode_batch_fast([self._stand_in.join(between)])[0].ids):
            if token == self._stand_in_id:
                yield next(kept_tokens)
            elif token in self._ordinary_ids:
                yield self._ordinary_ids[token]
            elif token in self._ids:  # the vocabulary itself has it, as SentencePiece's do
                for character in self._spellings[token]:
                    yield from (piece.id for piece in self._encoder.model.tokenize(character))
            else:
                yield token

    def _find(self, text: str, wanted: Collection[int]) -> list[Found]:
        """Returns the wanted tokens in a text, except those that only the tokenizer's normalisation forms."""
        encoding = self._finder.encode_batch([text])[0]  # only the batch form releases the GIL
        found = []
        for number, (start, stop) in checked(zip(encoding.ids, encoding.offsets, strict=True)):
            token = self._found_ids.get(number, -1)
            if token in wanted and self._spellings[token] in text[start:stop]:
                found.append(Found(token, start, stop))
        return found

    def _in_slices(self, text: str, wanted: Collection[int]) -> Iterator[int]:
        start = 0
        while start < len(text):
            checkpoint()
            step = _SLICE_CHARACTERS
            for found in self._find(text[start : start + _SLICE_CHARACTERS + _OVERLAP_CHARACTERS], wanted):
                if found.start < _SLICE_CHARACTERS:
                    step = max(step, found.stop)
                    yield found.token
            start += step


def _is_marker(text: str, written: Collection[str]) -> bool:
    """`written` has no slashes, so that a tag counts with its closing form."""
    if _BARRED.fullmatch(text):
        return True
    return text.replace("/", "") in written and bool(_BRACKETED.fullmatch(text.strip()))
