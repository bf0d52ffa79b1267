"""A thread pool whose time is shared fairly between tenants."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from polyrank.fairness.queues import FairQueues
from polyrank.fairness.share import Share

Value = TypeVar("Value")

_Job = tuple[Share, Callable[[], Any], Future[Any]]


class FairExecutor:
    """A thread pool that takes its next job from the tenant that has had the least of its time.

    Where jobs may be long, `per_tenant` limits how many threads one tenant has at once, so that others need not wait.
    """

    def __init__(
        self, workers: int, name: str, initializer: Callable[[], None] | None = None, per_tenant: int | None = None
    ) -> None:
        self._threads = ThreadPoolExecutor(workers, f"polyrank-{name}", initializer)
        self._per_tenant = per_tenant or workers
        self._jobs: FairQueues[_Job] = FairQueues()
        self._running: Counter[str] = Counter()
        self._lock = threading.Lock()

    def submit(self, share: Share, function: Callable[..., Value], *arguments: Any) -> Future[Value]:
        future: Future[Value] = Future()
        with self._lock:
            self._threads.submit(self._run_all)
            self._jobs.add(share, (share, partial(function, *arguments), future))
        return future

    def close(self, wait: bool = False) -> None:
        with self._lock:
            for *_, future in self._jobs:
                future.cancel()
        self._threads.shutdown(wait)

    def _run_all(self) -> None:
        """Runs jobs until none may start. A tenant at its limit has threads that will come back for its other jobs."""
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            at_limit = {name for name, count in self._running.items() if count >= self._per_tenant}
            if self._jobs.queues.keys() <= at_limit:
                return False
            share, job, future = self._jobs.pop(skipped=at_limit)
            if not future.set_running_or_notify_cancel():
                return True
            self._running[share.name] += 1
        start = time.monotonic()
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
            del job, future  # the error's traceback holds this frame
        with self._lock:
            self._running -= Counter([share.name])
            self._jobs.charge(share, time.monotonic() - start)
        return True
