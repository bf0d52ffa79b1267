"""Keeps one tenant's parsing, templates, grammars and formatting from taking most of the GIL while others need it.

Against a busy thread, each other thread waits for the GIL whenever it has let go of it, as it does in every tensor
operation and system call. A small request then takes ten times as long.
"""

import functools
import time
from collections.abc import Callable, Sized
from typing import Any, TypeVar

from polyrank.cancellation import checkpoint, on_checkpoints

Value = TypeVar("Value")

SHARE = 1 / 5  # of the time. A job also waits for the GIL, so it competes for about twice as long
_BURST_SECONDS = 0.02  # of work that is never slowed, after a rest
_SLICE_SECONDS = 0.002  # of work between two pauses
_LONGEST_PAUSE_SECONDS = 0.1  # at one checkpoint, so that a cancelled job soon stops
_MOST_OWED_SECONDS = 0.2  # of work, which later checkpoints make up for
_REMEMBERED_TENANTS = 4096


class Pacer:
    """A token bucket of one tenant's processor time."""

    def __init__(self, others_are_served: Callable[[], bool]) -> None:
        self._others_are_served = others_are_served
        self._balance = _BURST_SECONDS
        self._refilled = time.monotonic()

    def run(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Runs a job's function, which then pauses at its checkpoints for as long as it is ahead of its share."""
        charged = time.thread_time()

        def charge(thread_time: float) -> None:
            nonlocal charged
            seconds = thread_time - charged
            charged = thread_time
            self._pay(seconds)

        on_checkpoints(charge)
        try:
            return function(*arguments)
        finally:
            checkpoint()  # a request that is refused has had its time too
            on_checkpoints(None)

    def _pay(self, seconds: float) -> None:
        now = time.monotonic()
        balance = self._balance + SHARE * (now - self._refilled) - seconds
        most_owed = _MOST_OWED_SECONDS if self._others_are_served() else 0.0
        balance = max(-most_owed, min(balance, _BURST_SECONDS))
        self._balance = balance
        self._refilled = now
        if balance < -_SLICE_SECONDS:
            time.sleep(min(-balance / SHARE, _LONGEST_PAUSE_SECONDS))


class Pacers:
    """Each tenant's pacer, which all stages of all its requests share.

    A server sets `served` to its own collection of those whom it is serving. With fewer than two, nothing is slowed.
    """

    def __init__(self) -> None:
        self.served: Sized = ()
        self.of = functools.lru_cache(_REMEMBERED_TENANTS)(self._new_pacer)

    def _new_pacer(self, tenant: str) -> Pacer:
        return Pacer(others_are_served=lambda: len(self.served) > 1)
