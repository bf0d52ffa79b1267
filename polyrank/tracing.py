"""Records spans of time from any thread, for a Chrome trace. A process makes one recording at a time."""

import itertools
import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, NamedTuple

_NO_SPAN = nullcontext()


class Span(NamedTuple):
    name: str
    category: str
    start: int  # Unix nanoseconds
    end: int
    track: str


class Recording:
    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._series: list[tuple[Iterable[str], str, Iterable[int], str]] = []

    @property
    def spans(self) -> list[Span]:
        return self._spans + [
            Span(name, category, start, end, track)
            for names, category, times, track in self._series
            for name, (start, end) in zip(names, itertools.pairwise(times), strict=True)
        ]

    def add_series(self, names: Iterable[str], category: str, times: Iterable[int]) -> None:
        """Adds back-to-back spans, given their names and the times of their boundaries (one more than the names).

        The spans are not built until they are read, so this costs next to nothing.
        """
        self._series.append((names, category, times, threading.current_thread().name))

    def add(self, name: str, category: str, start: int, end: int, track: str | None = None) -> None:
        """Adds one span, by default on the calling thread's track."""
        self._spans.append(Span(name, category, start, end, track or threading.current_thread().name))

    @contextmanager
    def span(self, name: str, category: str, track: str | None) -> Iterator[None]:
        start = time.time_ns()
        try:
            yield
        finally:
            self.add(name, category, start, time.time_ns(), track)

    def write(self, file: IO[str]) -> None:
        spans = sorted(self.spans, key=lambda span: span.start)
        process = os.getpid()
        tracks = {track: number for number, track in enumerate(dict.fromkeys(span.track for span in spans))}
        names = [
            {"ph": "M", "name": "thread_name", "pid": process, "tid": number, "args": {"name": track}}
            for track, number in tracks.items()
        ]
        events = [
            {"ph": "X", "name": name, "cat": category, "pid": process, "tid": tracks[track]}
            | {"ts": (start - spans[0].start) / 1000, "dur": (end - start) / 1000}
            for name, category, start, end, track in spans
        ]
        json.dump({"traceEvents": [*names, *events]}, file)


_current: Recording | None = None


def recording() -> Recording | None:
    return _current


@contextmanager
def record() -> Iterator[Recording]:
    global _current
    _current = new_recording = Recording()
    try:
        yield new_recording
    finally:
        _current = None


def span(name: str, category: str, track: str | None = None) -> AbstractContextManager[None]:
    """Times the block as a span. It costs next to nothing while no recording is being made."""
    return _current.span(name, category, track) if _current else _NO_SPAN
