"""Notices a step that does not end."""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


def log_stacks(reason: str) -> None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    stacks = []
    for thread_id, frame in frames.items():
        stack = "".join(traceback.format_stack(frame))
        stacks.append(f"Thread {names.get(thread_id, thread_id)}:\n{stack}")
    logger.error("%s\n%s", reason, "\n".join(stacks))


class Watchdog:
    """Watches, from a thread of its own, for a step that takes longer than `seconds`.

    `on_stall` is called once for each stall, on that thread. A stall is over if its step does end.
    """

    def __init__(self, seconds: float, on_stall: Callable[[str], None], symptom: str = "a step has taken") -> None:
        self._seconds = seconds
        self._on_stall = on_stall
        self._started: float | None = None
        self._overdue: float | None = None  # the start of the last step that was seen past its time
        self._stalled: float | None = None  # the start of the last step that stalled
        self._closed = threading.Event()
        self.reason = f"The engine has stalled: {symptom} over {seconds:g} s (--stall-seconds)"
        threading.Thread(target=self._watch, name="polyrank-watchdog", daemon=True).start()

    @property
    def stalled(self) -> bool:
        return self._stalled is not None and self._stalled == self._started

    def restart(self) -> None:
        """Ends the step that is being watched, if any, and starts another."""
        self._started = time.monotonic()

    @contextmanager
    def step(self) -> Iterator[None]:
        self.restart()
        try:
            yield
        finally:
            self._started = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(min(1.0, self._seconds / 4)):
            self._look()

    def _look(self) -> None:
        """It takes two looks to find a stall, since after the process was suspended any step seems overdue at first."""
        started = self._started
        if started is None or started == self._stalled or time.monotonic() - started <= self._seconds:
            return
        if started != self._overdue:
            self._overdue = started
            return
        self._stalled = started
        log_stacks(self.reason)
        self._on_stall(self.reason)
