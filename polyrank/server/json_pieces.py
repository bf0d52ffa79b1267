"""Reads and writes large JSON a piece at a time.

A native parser or writer holds the GIL throughout a call, so a worker thread alone would not keep the event loop and
the engine running. Here no call gets more than a piece, and there is a `checkpoint` between them.
"""

import itertools
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json

from polyrank.cancellation import checkpoint
from polyrank.errors import RequestError
from polyrank.server import long_strings

PIECE_BYTES = 1 << 16
MOST_MEMBERS = 1 << 18  # of one object: a dict that grows copies its whole table in one call
_PIECE_VALUES = 1 << 12
_MOST_JOINED = 16  # pieces of a string, in one call
_MOST_DEPTH = 200  # as in the native parser

_SPACE = re.compile(rb"[ \t\n\r]*")
_SCALAR = re.compile(rb"[\w.+-]{0,5000}")
# Whole characters of a string. A surrogate pair is one.
_CHARACTERS = re.compile(
    rb'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])....|\\u[dD][89abAB]..\\u....)*+',
    re.DOTALL,
)
_CLOSERS = {b"[": b"]", b"{": b"}"}


def parse(data: bytes) -> Any:
    """Returns the value of a JSON text, or raises a `ValueError`. A huge object is a `RequestError`."""
    return _Parser(data).document()


class _Parser:
    """Follows the structure of large values only. The native parser gets all the rest."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0
        self._next_run = 0  # before this position, members are read one by one

    def document(self) -> Any:
        value = self._value(0)
        if self._peek():
            raise self._error("trailing characters")
        return value

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{problem} at byte {self._at}")

    def _match_end(self, pattern: re.Pattern[bytes]) -> int:
        found = pattern.match(self._data, self._at, self._at + PIECE_BYTES)
        assert found
        return found.end()

    def _peek(self) -> bytes:
        """Skips white space, and returns the next byte if there is one."""
        while (end := self._match_end(_SPACE)) > self._at:
            self._at = end
        return self._data[self._at : self._at + 1]

    def _take(self, *expected: bytes) -> bytes:
        found = self._peek()
        if found not in expected:
            raise self._error(f"expected {b' or '.join(expected).decode()}")
        self._at += 1
        return found

    def _native(self, piece: bytes) -> Any:
        try:
            return from_json(piece)
        except ValueError as error:
            raise self._error(str(error).partition(" at line")[0]) from error

    def _value(self, depth: int) -> Any:
        checkpoint()
        first = self._peek()
        if first == b'"':
            return self._string()
        if first in _CLOSERS:
            return self._container(depth + 1)
        end = self._match_end(_SCALAR)
        value = self._native(self._data[self._at : end])
        self._at = end
        return value

    def _string(self) -> str:
        self._take(b'"')
        cuts = [self._at]
        while self._data[self._at : self._at + 1] != b'"':
            checkpoint()
            self._at = self._end_of_piece()
            cuts.append(self._at)
        pieces = partial(self._pieces_of_string, cuts)
        text = long_strings.join(pieces) if len(cuts) > _MOST_JOINED else "".join(pieces())
        self._at = cuts[-1] + 1
        return text

    def _end_of_piece(self) -> int:
        """Finds where the next piece of a string ends: at its closing quote, or between two characters."""
        data = self._data
        end = data.find(b'"', self._at, self._at + PIECE_BYTES)
        if end < 0:
            end = min(len(data), self._at + PIECE_BYTES)
        if data.find(b"\\", self._at, end) >= 0:
            end = self._match_end(_CHARACTERS)
        while self._at < end < len(data) and data[end] >> 6 == 0b10:  # within a character of UTF-8
            end -= 1
        if end == self._at:
            raise self._error("an unfinished string or character")
        return end

    def _pieces_of_string(self, cuts: list[int]) -> Iterator[str]:
        for start, end in itertools.pairwise(cuts):
            checkpoint()
            self._at = start
            yield self._native(b'"%s"' % self._data[start:end])

    def _container(self, depth: int) -> Any:
        if depth > _MOST_DEPTH:
            raise self._error("recursion limit exceeded")
        opener = self._take(*_CLOSERS)
        closer = _CLOSERS[opener]
        members: Any = [] if opener == b"[" else {}
        extend = members.extend if opener == b"[" else members.update
        if self._peek() == closer:
            self._at += 1
            return members
        while True:
            extend(self._run_of_members(opener) or self._member(opener, depth))
            if opener == b"{" and len(members) > MOST_MEMBERS:
                raise RequestError(f"An object in the body has more than {MOST_MEMBERS:,} keys")
            if self._take(b",", closer) == closer:
                return members

    def _run_of_members(self, opener: bytes) -> Any:
        """Reads up to the last comma of a piece at once. That parses only if the comma is the container's own."""
        if self._at < self._next_run:
            return None
        checkpoint()
        self._next_run = self._at + PIECE_BYTES
        comma = self._data.rfind(b",", self._at, self._next_run)
        try:
            members = from_json(opener + self._data[self._at : max(comma, self._at)] + _CLOSERS[opener])
        except ValueError:
            return None
        if members:
            self._at = self._next_run = comma
        return members

    def _member(self, opener: bytes, depth: int) -> Any:
        if opener == b"[":
            return [self._value(depth)]
        key = self._string()
        self._take(b":")
        return {key: self._value(depth)}


def write(value: Any) -> Iterator[bytes]:
    """Yields a value's JSON. An iterator stands for a list whose items need not all be in memory at once.

    A list is judged by its first and last items, so its others must not be far larger.
    """
    checkpoint()
    if _size(value) <= _PIECE_VALUES:
        yield to_json(value)
    elif isinstance(value, str):
        yield b'"'
        for start in range(0, len(value), PIECE_BYTES):
            yield to_json(value[start : start + PIECE_BYTES])[1:-1]
        yield b'"'
    elif isinstance(value, dict):
        for index, (key, member) in enumerate(value.items()):
            yield (b"," if index else b"{") + to_json(str(key)) + b":"
            yield from write(member)
        yield b"}"
    else:
        yield b"["
        yield from _write_items(value)
        yield b"]"


def _write_items(items: Any) -> Iterator[bytes]:
    at_once = 0 if isinstance(items, Iterator) else _PIECE_VALUES // _item_size(items)
    if at_once:
        for start in range(0, len(items), at_once):
            checkpoint()
            yield (b"," if start else b"") + to_json(items[start : start + at_once])[1:-1]
        return
    for index, item in enumerate(items):
        yield b"," if index else b""
        yield from write(item)


def _size(value: Any) -> int:
    """Estimates how many small values this is worth."""
    if isinstance(value, str):
        return 1 + len(value) // 16
    if isinstance(value, dict):
        return 1 + sum(map(_size, value.values()))
    if isinstance(value, list | tuple) and value:
        return 1 + len(value) * _item_size(value)
    return _PIECE_VALUES + 1 if isinstance(value, Iterator) else 1


def _item_size(items: Any) -> int:
    return _size(items[0]) if len(items) == 1 else max(_size(items[0]), _size(items[-1]))
