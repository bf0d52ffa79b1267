"""Lets work on another thread notice that it is no longer wanted, or has had its time.

A thread cannot be interrupted, so long work calls `checkpoint` between its pieces.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from polyrank.errors import RequestError

Item = TypeVar("Item")

JOB_SECONDS = 120  # of processor time, for one stage of a request, such as decoding a video
_ITEMS_BETWEEN_CHECKS = 256


class Cancellation:
    """The state that one job shares with whoever waits for it."""

    def __init__(self) -> None:
        self.requested = False
        self.on_check: Callable[[float], None] | None = None
        self._deadline = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Makes `checkpoint` answer for this job, on the calling thread."""
        self._deadline = time.thread_time() + JOB_SECONDS
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def check(self) -> None:
        if self.requested:
            raise CancelledError
        thread_time = time.thread_time()
        if self.on_check:
            self.on_check(thread_time)
        if thread_time > self._deadline:
            raise RequestError(f"Handling it takes more than the limit of {JOB_SECONDS} s of processor time")


_current: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def checkpoint() -> None:
    """Raises if this thread's job is to stop. Outside a job it does nothing."""
    if cancellation := _current.get():
        cancellation.check()


def on_checkpoints(function: Callable[[float], None] | None) -> None:
    """Has each later checkpoint of this thread's job call a function, with the thread's processor time."""
    cancellation = _current.get()
    assert cancellation
    cancellation.on_check = function


def is_job() -> bool:
    """Whether this thread is running a job, as opposed to an event loop."""
    return _current.get() is not None


def checked(items: Iterable[Item]) -> Iterator[Item]:
    """Yields items that each cost little, with a `checkpoint` now and then."""
    for count, item in enumerate(items, 1):
        if not count % _ITEMS_BETWEEN_CHECKS:
            checkpoint()
        yield item
