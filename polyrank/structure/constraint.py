"""Which tokens a grammar allows next, from llguidance, which is imported at the first grammar."""

import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from polyrank.errors import RequestError
from polyrank.kernels.interface import ceil_div
from polyrank.structure.form import AnswerFormat
from polyrank.structure.options import MOST_GRAMMAR_CHARACTERS

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_COMPILED = 64


class Constraint:
    """One sequence's place in its grammar. Only the sampler uses it, and `error` may be read once that has failed."""

    def __init__(self, matcher: "LLMatcher", words: int) -> None:
        self._start, self.words = matcher, words
        self._matcher: LLMatcher | None = None
        self._drawn: list[Callable[[], int] | int] = []
        self._consumed = 0

    def fresh(self) -> "Constraint":
        return Constraint(self._start, self.words)

    @property
    def error(self) -> str:
        return self._matcher.get_error() if self._matcher else ""

    def expect(self, token: Callable[[], int]) -> None:
        """After `fill`: how to get the token that was drawn, once it is needed."""
        self._drawn.append(token)

    def fill(self, mask: NDArray[np.int32], index: int) -> None:
        """Set a bit for each token that may be the answer's number `index`. A failed step repeats an index."""
        del self._drawn[index:]
        if not self._matcher or index < self._consumed:
            self._matcher, self._consumed = self._start.deep_copy(), 0
        for at in range(self._consumed, index):
            token = self._drawn[at]
            token = self._drawn[at] = token if isinstance(token, int) else token()
            if token >= 0 and not self._matcher.is_stopped():
                self._matcher.consume_token(token)
        self._consumed = index
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, 4 * self.words)
        if self._matcher.is_error():
            mask[:] = 0


class Grammars:
    """For one tokenizer and its end tokens. Safe to use from any thread."""

    def __init__(self, describe: Callable[[], str], end_tokens: Collection[int]) -> None:
        self._describe, self._end_tokens = describe, sorted(end_tokens)
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled: LRUCache[tuple[bytes, str], Constraint] = LRUCache(_COMPILED)

    def _open(self, field: str) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            try:
                self._tokenizer = self._tokenizer or LLTokenizer(self._describe(), eos_token=self._end_tokens)
            except ValueError as error:
                raise RequestError(f"This model's tokenizer cannot follow a grammar: {error}", field) from error
            return self._tokenizer

    def constraint(self, form: AnswerFormat, scope: bytes) -> Constraint:
        """Grammars are kept by `scope`, or the time to compile would tell one tenant of another's."""
        from llguidance import LLMatcher, LLParserLimits

        tokenizer = self._open(form.field)

        def special(text: str) -> int | None:
            tokens = tokenizer.tokenize_str(text, parse_special=True)
            return tokens[0] if len(tokens) == 1 and tokenizer.is_special_token(tokens[0]) else None

        key = scope, form.grammar(special)
        if len(key[1]) > 2 * MOST_GRAMMAR_CHARACTERS:
            raise RequestError(f"The grammar has more than {MOST_GRAMMAR_CHARACTERS:,} characters", form.field)
        with self._lock:
            known = self._compiled.get(key)
        if not known:
            # llguidance's own bounds on the work for one token come to about 15 ms, for which the batch would wait.
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(tokenizer, key[1], log_level=0, limits=limits)
            matcher.compute_bitmask()  # builds the lexer's first states here, off the engine's thread
            if matcher.is_error():
                raise RequestError(f"The grammar cannot be followed: {matcher.get_error()[:500]}", form.field)
            with self._lock:
                known = self._compiled[key] = Constraint(matcher, ceil_div(tokenizer.vocab_size, 32))
        return known
