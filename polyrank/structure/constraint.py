"""Computes which tokens a grammar allows next. It uses llguidance, which is imported when first needed."""

import hashlib
import threading
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from polyrank.cancellation import checkpoint
from polyrank.errors import RequestError
from polyrank.kernels.interface import ceil_div
from polyrank.sandbox import Sandbox, SandboxError
from polyrank.structure.form import AnswerFormat
from polyrank.structure.options import MOST_GRAMMAR_CHARACTERS, MOST_OPTIONAL_PROPERTIES
from polyrank.structure.trial import SMALL_GRAMMAR, TRIAL_SECONDS, try_compiling

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 64
# What the parser may track at one place in an answer. Each optional property that may come next takes up to five.
_ROW_ITEMS = 6 * MOST_OPTIONAL_PROPERTIES
_ADVICE_ON_ONE_OF = ". Enable 'coerce_one_of' option to approximate oneOf with anyOf"  # no request can follow it


class Constraint:
    """One sequence's position in its grammar.

    Only the sampler uses it, and `error` may be read once sampling has failed.
    """

    def __init__(self, matcher: "LLMatcher", tokenizer: "LLTokenizer", more_ends: Collection[int] = ()) -> None:
        self._start = matcher
        self._tokenizer = tokenizer
        self._more_ends = more_ends
        self._matcher_words = ceil_div(tokenizer.vocab_size, 32)
        self.words = max(self._matcher_words, max(more_ends, default=0) // 32 + 1)
        self._matcher: LLMatcher | None = None
        self._sampled: list[Callable[[], int] | int] = []
        self._consumed = 0

    def fresh(self) -> "Constraint":
        return self.with_ends(self._more_ends)

    def with_ends(self, tokens: Collection[int]) -> "Constraint":
        """Returns a new constraint, whose answer may end with these tokens as well as with the tokenizer's."""
        return Constraint(self._start, self._tokenizer, tokens)

    @property
    def error(self) -> str:
        return self._matcher.get_error() if self._matcher else ""

    def expect(self, token: Callable[[], int]) -> None:
        """Registers how to get the token that was sampled after the last `fill`. It is fetched only when needed."""
        self._sampled.append(token)

    def fill(self, mask: NDArray[np.int32], index: int) -> None:
        """Sets a bit in `mask` for each token allowed at position `index` of the answer.

        After a failed step, the same index is filled again.
        """
        del self._sampled[index:]
        if not self._matcher or index < self._consumed:
            self._matcher = self._start.deep_copy()
            self._consumed = 0
        for position in range(self._consumed, index):
            token = self._sampled[position]
            if not isinstance(token, int):
                token = self._sampled[position] = token()
            if token >= 0 and not self._matcher.is_stopped():
                self._consume(self._matcher, token)
        self._consumed = index
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, 4 * self._matcher_words)
        if self._matcher.is_error():
            mask[:] = 0
        elif self._more_ends and (self._matcher.is_stopped() or self._matcher.is_accepting()):
            for token in self._more_ends:
                mask.view(np.uint32)[token // 32] |= 1 << token % 32

    def _consume(self, matcher: "LLMatcher", token: int) -> None:
        """An end token counts as text until the grammar is complete, as llguidance has it for the tokenizer's own."""
        is_end = token in self._more_ends
        if not (is_end and matcher.is_accepting()):
            matcher.consume_token(token)
        if is_end and matcher.is_accepting():
            matcher.consume_token(self._tokenizer.eos_token)


class Grammars:
    """Compiles and caches grammars for one tokenizer and its end tokens. It is safe to use from any thread."""

    def __init__(self, describe: Callable[[], str], end_tokens: Collection[int]) -> None:
        self._describe = describe
        self._end_tokens = sorted(end_tokens)
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._compiled: LRUCache[tuple[bytes, str], Constraint] = LRUCache(_CACHED_GRAMMARS)
        self._tried: LRUCache[tuple[bytes, bytes], bool] = LRUCache(_CACHED_GRAMMARS)

    def _open(self, field: str) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            try:
                self._tokenizer = self._tokenizer or LLTokenizer(self._describe(), eos_token=self._end_tokens)
            except ValueError as error:
                raise RequestError(f"This model's tokenizer cannot follow a grammar: {error}", field) from error
            return self._tokenizer

    def constraint(self, answer_format: AnswerFormat, scope: bytes, sandbox: Sandbox | None = None) -> Constraint:
        """Returns the compiled constraint for an answer format.

        Compiling cannot be interrupted. So a large grammar is first tried in the `sandbox`, under a time limit.
        """
        field = answer_format.field
        grammar = answer_format.grammar(cache(partial(self.special_token, field=field)))
        if len(grammar) > 2 * MOST_GRAMMAR_CHARACTERS:
            raise RequestError(f"The grammar has more than {MOST_GRAMMAR_CHARACTERS:,} characters", field)
        if sandbox and len(grammar) > SMALL_GRAMMAR:
            self._try(grammar, scope, field, sandbox)
        checkpoint()
        return self.compile(grammar, scope, field)

    def _try(self, grammar: str, scope: bytes, field: str, sandbox: Sandbox) -> None:
        key = scope, hashlib.sha256(grammar.encode()).digest()
        with self._lock:
            if self._tried.get(key):
                return
        try:
            sandbox.call(try_compiling, grammar, seconds=TRIAL_SECONDS)
        except SandboxError as error:
            raise RequestError(f"The grammar cannot be compiled: {error}", field) from error
        with self._lock:
            self._tried[key] = True

    def special_token(self, text: str, field: str) -> int | None:
        """Returns the special token that a text spells, if any. `field` is the request's, to blame for an error."""
        tokenizer = self._open(field)
        tokens = tokenizer.tokenize_str(text, parse_special=True)
        return tokens[0] if len(tokens) == 1 and tokenizer.is_special_token(tokens[0]) else None

    def compile(self, grammar: str, scope: bytes, field: str) -> Constraint:
        """Compiles a grammar, unless it is in the cache.

        The cache is keyed by `scope`, since otherwise the time to compile would tell one tenant about another's
        grammars.
        """
        from llguidance import LLMatcher, LLParserLimits

        tokenizer = self._open(field)
        key = scope, grammar
        with self._lock:
            known = self._compiled.get(key)
        if not known:
            # llguidance's own bounds on the work for one token come to about 20 ms, for which the batch would wait.
            limits = LLParserLimits(max_items_in_row=_ROW_ITEMS, verbose_errors=False)
            matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
            matcher.compute_bitmask()  # builds the lexer's first states here, off the engine's thread
            if matcher.is_error():
                cause = matcher.get_error().replace(_ADVICE_ON_ONE_OF, " unless the members exclude each other")
                raise RequestError(f"The grammar cannot be followed: {cause[:500]}", field)
            with self._lock:
                known = self._compiled[key] = Constraint(matcher, tokenizer)
        return known
