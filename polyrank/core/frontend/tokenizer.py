"""Converts between text and tokens. Everything here is safe to use from several threads."""

import hashlib
import itertools
import json
import operator
import re
import secrets
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from polyrank.core.frontend.detokenizer import REPLACEMENT_CHARACTER

_MODEL_KEY = ',"model":{'  # the library writes it last
_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}
_MANY_TOKENS = 1024
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


def _stages(description: str) -> dict[str, Any]:
    """Returns all of a tokenizer's JSON but its model, which is its bulk: the vocabulary and the merges."""
    return dict(json.loads(description[: description.rindex(_MODEL_KEY)] + "}"))


def _model_digest(description: str) -> bytes:
    return hashlib.sha256(description[description.rindex(_MODEL_KEY) :].encode()).digest()


def _around(model: tokenizers.models.Model, stages: dict[str, Any]) -> tokenizers.Tokenizer:
    """Builds a tokenizer that shares a loaded model. Parsing one takes up to a second, and holds the GIL."""
    backend = tokenizers.Tokenizer.from_str(json.dumps(stages | {"added_tokens": [], "model": _NO_MODEL}))
    backend.model = model
    added = ({name: value for name, value in token.items() if name != "id"} for token in stages["added_tokens"])
    backend.add_tokens([tokenizers.AddedToken(**fields) for fields in added])
    return backend


class Tokenizer:
    """A tokenizer built from JSON that the library wrote, or around a loaded one that nothing else encodes with.

    A media placeholder that occurs in a text is encoded as plain text, not as its special token. If the JSON has the
    vocabulary and the merges of `base`, they are shared.
    """

    def __init__(
        self, source: str | tokenizers.Tokenizer, placeholders: Collection[str], base: "Tokenizer | None" = None
    ) -> None:
        longest_token = None
        self._base = None  # whose vocabulary and merges it shares
        if not isinstance(source, str):
            self._decoder = source
        elif base and _model_digest(source) == base.model_digest:
            self._decoder = _around(base._decoder.model, _stages(source))
            self._base = base
            longest_token = base.longest_token
        else:
            self._decoder = tokenizers.Tokenizer.from_str(source)
        self._encoder = self._decoder
        self._stand_ins = {placeholder: secrets.token_hex(16) for placeholder in placeholders}
        if placeholders:
            # The library can encode special tokens as plain text, but only all of them at once. So in the encoder, only
            # the placeholders are marked special.
            fields = _stages(source if isinstance(source, str) else self.describe())
            for token in fields["added_tokens"]:
                token["special"] = token["content"] in placeholders
            self._encoder = _around(self._decoder.model, fields)
            self._encoder.encode_special_tokens = True
            for token in (token for token in fields["added_tokens"] if token["special"]):
                flags = {flag: token[flag] for flag in ("lstrip", "rstrip", "normalized")}
                self._encoder.add_tokens([tokenizers.AddedToken(self._stand_ins[token["content"]], **flags)])
        self._stand_in_ids = set(map(self._encoder.token_to_id, self._stand_ins.values()))
        self._encoder.no_padding()
        self._encoder.no_truncation()
        added = self._decoder.get_added_tokens_decoder()
        self.added_tokens = {number: token.content for number, token in added.items()}
        self.longest_token: int = max(
            [longest_token or max(map(len, self._decoder.get_vocab())), *map(len, self.added_tokens.values())]
        )
        self._special = {number: token.content for number, token in added.items() if token.special}
        self._byte_level = isinstance(self._decoder.decoder, tokenizers.decoders.ByteLevel)
        self.pieces: dict[int, str] = {}  # the answers of `piece` so far
        self._bytes: dict[int, bytes] = {}
        self._anchor = self.encode("a", add_special_tokens=False)

    @cached_property
    def model_digest(self) -> bytes:
        return _model_digest(self.describe())

    def describe(self) -> str:
        return str(self._decoder.to_str())

    def changed_special_tokens(self, base: "Tokenizer") -> dict[int, str] | None:
        """Returns the special tokens that it adds to `base` or renames, or None if the two differ in plain text too."""
        if self is base:
            return {}
        if self._base is not base or self._text_stages() != base._text_stages():
            return None
        plain, base_plain = (dict(each.added_tokens.items() - each._special.items()) for each in (self, base))
        if plain != base_plain or not self._special.keys() >= base._special.keys():
            return None
        if any(base.spelling(token) is not None for token in self._special.keys() - base._special.keys()):
            return None
        return dict(self._special.items() - base._special.items())

    def _text_stages(self) -> list[bytes | None]:
        stages: list[Any] = [self._decoder.normalizer, self._decoder.pre_tokenizer, self._decoder.decoder]
        return [None if stage is None else stage.__getstate__() for stage in stages]

    def special_tokens(self, but: Collection[str]) -> frozenset[int]:
        return frozenset(number for number, text in self._special.items() if text not in but)

    def special_spelling(self, token: int) -> str | None:
        """Returns a token's text if it is a special token."""
        return self._special.get(token)

    def matched_tokens(self) -> dict[int, tokenizers.AddedToken]:
        """Returns the added tokens that `encode` looks for in a text."""
        added = self._encoder.get_added_tokens_decoder()
        return {number: token for number, token in added.items() if token.content not in self._stand_ins}

    def with_added(self, added: Sequence[tokenizers.AddedToken]) -> tokenizers.Tokenizer:
        """Returns an encoder with this vocabulary, but with other added tokens and none around a text."""
        encoder = tokenizers.Tokenizer(self._encoder.model)
        encoder.normalizer = self._encoder.normalizer
        encoder.pre_tokenizer = self._encoder.pre_tokenizer
        encoder.add_tokens(list(added))
        return encoder

    def special_counts(self) -> tuple[int, int]:
        """Returns how many tokens `add_special_tokens` puts before a text, and how many after it."""
        added = self._encoder.encode("a").special_tokens_mask
        return len(list(itertools.takewhile(bool, added))), len(list(itertools.takewhile(bool, reversed(added))))

    def spelling(self, token: int) -> str | None:
        """Returns a token's string as the vocabulary has it."""
        return self._decoder.id_to_token(token)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch form releases the GIL.
        return list(self._encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encoding(self, texts: Sequence[str], add_special_tokens: bool) -> tokenizers.Encoding:
        """Encodes a text or a pair of texts, with the tokens' types and which text each comes from."""
        pair = texts[1] if len(texts) > 1 else None
        return self._encoder.encode(texts[0], pair, add_special_tokens=add_special_tokens)

    def encode_around(
        self,
        texts: Sequence[str],
        placeholders: Sequence[str],
        add_special_tokens: bool,
        encode: Callable[[str, bool], list[int]] | None = None,
    ) -> list[list[int]]:
        """Returns each text's tokens, as they are in one prompt with the placeholders between the texts."""
        marks = [self._stand_ins[placeholder] for placeholder in placeholders]
        tokens = (encode or self.encode)("".join(map(operator.add, texts, [*marks, ""])), add_special_tokens)
        mark_positions = [at for at, token in enumerate(tokens) if token in self._stand_in_ids] if marks else []
        return [tokens[after + 1 : stop] for after, stop in itertools.pairwise([-1, *mark_positions, len(tokens)])]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        if len(tokens) > _MANY_TOKENS:  # only the batch form releases the GIL
            return str(self._decoder.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0])
        return str(self._decoder.decode(tokens, skip_special_tokens=skip_special_tokens))

    def piece(self, token: int) -> str:
        """Returns the text that a token adds after any whole character, or "" if only decoding in context can tell.

        That is so for special tokens, for parts of a character, and for all tokens unless the decoder is byte-level.
        """
        text = self.decode([token]) if self._byte_level and token not in self._special else ""
        self.pieces[token] = "" if REPLACEMENT_CHARACTER in text else text
        return self.pieces[token]

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        # Decoded after another token, since SentencePiece drops the space at the start of a text.
        text = self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]
        spelling = self._decoder.id_to_token(token) or ""
        if REPLACEMENT_CHARACTER in text:
            if byte := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            if set(spelling) <= _BYTE_OF.keys():
                return bytes(map(_BYTE_OF.__getitem__, spelling))
        return text.encode()
