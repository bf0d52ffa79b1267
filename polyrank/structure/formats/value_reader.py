"""Translates arguments to JSON as they arrive, from a notation that has JSON's brackets but other strings and keys."""

import json
import re
from abc import ABC, abstractmethod
from functools import partial

from polyrank.structure.formats.value_grammar import WORDS
from polyrank.structure.reader import Parser

_WORD = re.compile(r"[^,\]})]+(?=[,\]})])")


class ValueReader(Parser, ABC):
    """Reads calls, each of which is a match of `head` and then members, up to the bracket that closes them.

    `head` captures the name. `assignment` follows a key that has no quotes.
    """

    def __init__(self, head: re.Pattern[str], quotes: tuple[str, ...], assignment: str) -> None:
        super().__init__(self._before_call)
        self._head = head
        self._quotes = quotes
        self._assignment = assignment
        self._brackets: list[str] = []  # those that are open

    @abstractmethod
    def _take_string(self, quote: str) -> tuple[str, bool]:
        """Consumes what it can of a string. Returns that as JSON's characters, and whether the string has ended."""

    def _before_call(self) -> bool:
        found = self._head.search(self._buffer)
        if not found:
            return False
        self._begin_call(found[1])
        self._take(found.end())
        return self._open("{")

    def _open(self, bracket: str) -> bool:
        self._brackets.append(bracket)
        self._add_arguments(bracket)
        return self._enter(self._next_entry)

    def _next_entry(self) -> bool:
        self._buffer = self._buffer.lstrip(" ")
        if not self._buffer:
            return False
        if self._brackets[-1] == "[" or self._buffer.startswith(("}", ")", *self._quotes)):
            return self._enter(self._value)
        key, assignment, _ = self._buffer.partition(self._assignment)
        if not assignment:
            return False
        self._add_arguments(f"{json.dumps(key, ensure_ascii=False)}: ")
        return self._enter(self._value, len(key + assignment))

    def _value(self) -> bool:
        """Reads a value, or the punctuation around one."""
        for quote in self._quotes:
            if self._buffer.startswith(quote):
                self._add_arguments('"')
                return self._enter(partial(self._string, quote), len(quote))
        character = self._buffer[0]
        if character not in " {[,:]})":
            word = _WORD.match(self._buffer)
            if word:
                self._add_arguments(WORDS.get(word[0], word[0]))
                self._take(word.end())
            return bool(word)
        self._take(1)
        if character in "{[":
            return self._open(character)
        if character in "]})":
            self._add_arguments("]" if self._brackets.pop() == "[" else "}")
            return self._enter(self._value if self._brackets else self._before_call)
        if character != " ":
            self._add_arguments(f"{character} ")
        return self._enter(self._next_entry if character == "," else self._value)

    def _string(self, quote: str) -> bool:
        characters, ended = self._take_string(quote)
        self._add_arguments(characters + ('"' if ended else ""))
        return ended and self._enter(self._value)
