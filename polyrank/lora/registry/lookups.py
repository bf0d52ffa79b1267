"""Lets the collector of unused content wait for the lookups under way, while lookups never wait for each other."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Lookups:
    """The lookups of names that are in progress, on any threads."""

    def __init__(self) -> None:
        self._under_way: set[object] = set()
        self._changed = threading.Condition()

    @contextmanager
    def one(self) -> Iterator[None]:
        lookup = object()
        with self._changed:
            self._under_way.add(lookup)
        try:
            yield
        finally:
            with self._changed:
                self._under_way.remove(lookup)
                self._changed.notify_all()

    def wait_for_earlier(self) -> None:
        """Returns once those that had started before this call have ended."""
        with self._changed:
            earlier = set(self._under_way)
            self._changed.wait_for(lambda: earlier.isdisjoint(self._under_way))
