"""The budget for the memory in which media are decoded and processed, which is many times a file's size."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from polyrank.cancellation import checkpoint

_KEPT_FREE = 0.25  # of the budget, for the tenants that hold none of it
_LOOK_SECONDS = 0.1

_reserve: ContextVar[Callable[[int], None]] = ContextVar("reserve")


def reserve(size: int) -> None:
    """Waits until the item that this thread is processing may take `size` bytes in all.

    A decoder calls it as soon as a header tells the size. Outside the loader's threads it does nothing.
    """
    if reserve_for_item := _reserve.get(None):
        reserve_for_item(size)


class DecodingBudget:
    """Lets items be decoded only as far as they fit. One that is larger than the whole budget is decoded alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: Counter[str] = Counter()
        self._changed = threading.Condition()

    @contextmanager
    def item(self, tenant: str) -> Iterator[None]:
        """Answers `reserve` within the block, and takes the memory back at its end."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            with self._changed:
                self._held -= Counter({tenant: held})  # two items that kept theirs could wait for each other
                held = 0
                self._changed.notify_all()
                while size and not self._fits(tenant, size):
                    checkpoint()
                    self._changed.wait(_LOOK_SECONDS)
                self._held += Counter({tenant: size})
                held = size

        token = _reserve.set(hold)
        try:
            yield
        finally:
            _reserve.reset(token)
            hold(0)

    def _fits(self, tenant: str, size: int) -> bool:
        room = self._capacity * (1 - _KEPT_FREE) if tenant in self._held else self._capacity
        return not self._held or self._held.total() + size <= room
