"""Runs the parts of a stage in a worker process, so that a part which fails, crashes or hangs costs only itself.

A GPU error can spoil a process's CUDA context for good, so the part after a failed one gets a new worker.
"""

import logging
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

Figures = Iterator[tuple[str, float]]
Report = dict[str, dict[str, Any]]

GRACE_SECONDS = 40  # how long a running part may go on after the time is up
_EXIT_SECONDS = 3


class Part(NamedTuple):
    name: str
    run: Callable[[], Figures]  # it is sent to the worker, so it must be picklable


def _work(pipe: Connection) -> None:
    """The worker's program. For each part it sends the figures, and then None or the text of a failure."""
    while True:
        try:
            run = pipe.recv()
        except EOFError:
            return
        try:
            for figure in run():
                pipe.send(figure)
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {str(error).strip()}\n{traceback.format_exc()}")
        else:
            pipe.send(None)


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._pipe, own_end = context.Pipe()
        self._process = context.Process(target=_work, args=(own_end,), daemon=True)
        self._process.start()
        own_end.close()

    def run(self, part: Part, figures: dict[str, float], deadline: float) -> str | None:
        """Puts the part's figures into `figures` as they come. Returns why it failed, if it did."""
        try:
            self._pipe.send(part.run)
            while self._pipe.poll(max(0, deadline - time.monotonic())):
                message: tuple[str, float] | str | None = self._pipe.recv()
                if not isinstance(message, tuple):
                    return message
                name, value = message
                figures[name] = value
        except (EOFError, ConnectionError):
            self._process.join()
            return f"Its process ended with the status {self._process.exitcode}"
        return "It was stopped, as the time was up"

    def close(self) -> None:
        self._pipe.close()
        self._process.join(_EXIT_SECONDS)
        self._process.kill()
        self._process.join()


def run_parts(parts: Sequence[Part], seconds: float, save: Callable[[Report], None]) -> Report:
    """Returns each part's figures, `run`, and `failures` if there were any. No part starts after `seconds`.

    `save` gets the report so far after each part.
    """
    figures: Report = {}
    failures: dict[str, str] = {}
    start = time.monotonic()

    def report(complete: bool) -> Report:
        run = {"seconds": time.monotonic() - start, "complete": int(complete)}
        return figures | {"run": run} | ({"failures": failures} if failures else {})

    worker = None
    try:
        for number, part in enumerate(parts):
            save(report(complete=False))
            if number and time.monotonic() - start > seconds:
                left_out = ", ".join(repr(later.name) for later in parts[number:])
                logger.warning("Out of time. Raise --seconds, or use --only, for: %s", left_out)
                break
            logger.info("Running %s", part.name)
            worker = worker or _Worker()
            figures[part.name] = {}
            failure = worker.run(part, figures[part.name], start + seconds + GRACE_SECONDS)
            if failure:
                logger.error("%s has failed: %s", part.name, failure)
                failures[part.name] = failure
                worker.close()
                worker = None
    finally:
        if worker:
            worker.close()
    final = report(complete=len(figures) == len(parts))
    save(final)
    return final
