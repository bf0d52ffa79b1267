"""Spans of time from any thread, for a Chrome trace. A process makes one recording at a time."""

import itertools
import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, NamedTuple

_NOTHING = nullcontext()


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
        """Spans that follow each other, with one more time than names. They cost nothing until they are read."""
        self._series.append((names, category, times, threading.current_thread().name))

    def add(self, name: str, category: str, start: int, end: int, track: str | None = None) -> None:
        """By default, on this thread's track."""
        self._spans.append(Span(name, category, start, end, track or threading.current_thread().name))

    @contextmanager
    def span(self, name: str, category: str, track: str | None) -> Iterator[None]:
        start = time.time_ns()
        try:
            yield
        finally:
            self.add(name, category, start, time.time_ns(), track)

    def write(self, file: IO[str]) -> None:
        spans, process = sorted(self.spans, key=lambda each: each.start), os.getpid()
        tracks = {track: number for number, track in enumerate(dict.fromkeys(each.track for each in spans))}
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
    _current = made = Recording()
    try:
        yield made
    finally:
        _current = None


def span(name: str, category: str, track: str | None = None) -> AbstractContextManager[None]:
    """Costs next to nothing while nothing is recorded."""
    return _current.span(name, category, track) if _current else _NOTHING
