"""Enforces `allowed_token_ids` and `bad_words`, through the same masks as a grammar."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from polyrank.kernels.interface import ceil_div
from polyrank.structure.constraint import Constraint


def _clear(mask: NDArray[np.int32], tokens: Collection[int]) -> None:
    ids = np.fromiter(tokens, np.uint32, len(tokens))
    np.bitwise_and.at(mask.view(np.uint32), ids >> 5, ~(np.uint32(1) << (ids & 31)))


class TokenRules:
    """The tokens that a request allows, and the runs of tokens that its answers must not complete.

    The runs are kept in a trie that is read backwards from an answer's end, so a step's work follows the length of the
    match, and not the number of runs.
    """

    def __init__(self, vocabulary: int, allowed: Sequence[int] | None, banned_runs: Iterable[Sequence[int]]) -> None:
        bits = np.zeros(32 * ceil_div(vocabulary, 32), bool)
        bits[slice(vocabulary) if allowed is None else allowed] = True
        self.mask = np.packbits(bits, bitorder="little").view(np.int32)
        self._children: dict[tuple[int, int], int] = {}  # by node and earlier token; the root is 0
        self._banned: defaultdict[int, list[int]] = defaultdict(list)  # by node
        for *before, last in banned_runs:
            if last >= vocabulary:
                continue
            node = 0
            for token in reversed(before):
                node = self._children.setdefault((node, token), len(self._children) + 1)
            self._banned[node].append(last)
        _clear(self.mask, self._banned.pop(0, []))

    @property
    def look_back(self) -> bool:
        """Whether the mask depends on the answer so far."""
        return bool(self._children)

    def banned_after(self, answer: Sequence[int]) -> Iterator[int]:
        node = 0
        for token in reversed(answer):
            node = self._children.get((node, token), 0)
            if not node:
                return
            yield from self._banned.get(node, ())


class TokenFilter:
    """Applies `TokenRules` to one sequence, on top of its grammar if it has one. It is used as a `Constraint` is.

    It knows of the stop tokens that `min_tokens` bans, only so that it can tell when no token is left.
    """

    def __init__(
        self, rules: TokenRules, grammar: Constraint | None, stop_tokens: Collection[int], min_tokens: int
    ) -> None:
        self._rules = rules
        self._grammar = grammar
        self._stop_tokens = [token for token in stop_tokens if token < 32 * len(rules.mask)]
        self._min_tokens = min_tokens
        self._answer: list[int] = []
        self._unread: list[Callable[[], int]] = []  # for the tokens after those
        self._error = ""

    @property
    def words(self) -> int:
        return max(len(self._rules.mask), self._grammar.words if self._grammar else 0)

    @property
    def error(self) -> str:
        return (self._grammar.error if self._grammar else "") or self._error

    def expect(self, token: Callable[[], int]) -> None:
        if self._grammar:
            self._grammar.expect(token)
        if self._rules.look_back:
            self._unread.append(token)

    def fill(self, mask: NDArray[np.int32], index: int) -> None:
        own = mask[: len(self._rules.mask)]
        if self._grammar:
            self._grammar.fill(mask, index)
            own &= self._rules.mask
            mask[len(own) :] = 0
        else:
            own[:] = self._rules.mask
        del self._answer[index:]  # after a failed step, an index is filled again
        self._answer += [token() for token in self._unread[: index - len(self._answer)]]
        self._unread.clear()
        banned = list(self._rules.banned_after(self._answer))
        if index < self._min_tokens:
            banned += self._stop_tokens
        if banned:
            _clear(own, banned)
        if not own.any() and not self._error:
            self._error = f"allowed_token_ids or bad_words leave no choice for token {index + 1} of the answer"


AnyConstraint = Constraint | TokenFilter
