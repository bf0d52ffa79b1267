"""Keeps one tenant's parsing and formatting from taking most of the GIL while other tenants need it.

Against a busy thread, each other thread waits for the GIL whenever it has let go of it, as it does in every tensor
operation and system call. A small request then takes ten times as long.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from polyrank.cancellation import checkpoint, on_checkpoints

Value = TypeVar("Value")

SHARE = 1 / 3  # of the time
_BURST_SECONDS = 0.02  # of work that is never slowed, after a rest
_SLICE_SECONDS = 0.002  # of work between two pauses
_LONGEST_PAUSE_SECONDS = 0.1


class Pacer:
    """A token bucket of one tenant's processor time. One thread uses it at a time."""

    def __init__(self, others_are_served: Callable[[], bool]) -> None:
        self._others_are_served = others_are_served
        self._balance = _BURST_SECONDS
        self._refilled = time.monotonic()
        self._charged = 0.0  # the thread's processor time

    def run(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Runs a job's function, which then pauses at its checkpoints for as long as it is ahead of its share."""
        self._charged = time.thread_time()
        on_checkpoints(self._pause)
        value = function(*arguments)
        checkpoint()
        return value

    def _pause(self, thread_time: float) -> None:
        now = time.monotonic()
        balance = self._balance + SHARE * (now - self._refilled) - (thread_time - self._charged)
        self._balance = max(-SHARE * _LONGEST_PAUSE_SECONDS, min(balance, _BURST_SECONDS))
        self._refilled = now
        self._charged = thread_time
        if self._balance < -_SLICE_SECONDS and self._others_are_served():
            time.sleep(-self._balance / SHARE)
