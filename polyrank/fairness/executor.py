"""A thread pool whose time is shared fairly between tenants, and whose jobs stop when their callers do."""

import asyncio
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Generic, TypeVar

import anyio

from polyrank.cancellation import Cancellation
from polyrank.fairness.queues import FairQueues
from polyrank.fairness.share import Share

Value = TypeVar("Value")


def threads_for_a_tenant() -> int:
    """How many threads of a pool that computes without the GIL one tenant may have. The model needs cores too."""
    return max(1, min(8, (os.cpu_count() or 1) // 4))


class Job(Future[Value], Generic[Value]):
    """A call that is queued or running. Cancelling one that runs makes it stop at its next `checkpoint`."""

    def __init__(self, share: Share, call: Callable[[], Value]) -> None:
        super().__init__()
        self.share = share
        self.cancellation = Cancellation()
        self._call: Callable[[], Value] | None = call

    def cancel(self) -> bool:
        self.cancellation.requested = True
        if cancelled := super().cancel():
            self._call = None  # the job may stay in its queue for a while, but its input need not
        return cancelled

    def call(self) -> Value:
        call = self._call
        self._call = None
        assert call
        with self.cancellation.watching():
            return call()

    async def stop(self) -> None:
        """Cancels the job, and waits until it has ended. So it counts against its tenant's limits until then."""
        if not self.cancel() and not self.done():
            with anyio.CancelScope(shield=True):
                await asyncio.gather(asyncio.wrap_future(self), return_exceptions=True)


class FairExecutor:
    """A thread pool that takes its next job from the tenant that has had the least of its time.

    A tenant has at most `per_tenant` threads at once. If that is less than all, the last free thread goes only to a
    tenant that has none, so that long jobs keep no newcomer waiting.
    """

    def __init__(
        self, workers: int, name: str, initializer: Callable[[], None] | None = None, per_tenant: int | None = None
    ) -> None:
        self.workers = workers
        self._threads = ThreadPoolExecutor(workers, f"polyrank-{name}", initializer)
        self._per_tenant = per_tenant or workers
        self._jobs: FairQueues[Job[Any]] = FairQueues()
        self._running: Counter[str] = Counter()
        self._started: set[Job[Any]] = set()
        self._lock = threading.Lock()

    @classmethod
    def for_computing(cls, name: str) -> "FairExecutor":
        """Returns a pool in which two tenants can have their full shares, and a third still finds a thread."""
        per_tenant = threads_for_a_tenant()
        return cls(2 * per_tenant + 1, name, per_tenant=per_tenant)

    def submit(self, share: Share, function: Callable[..., Value], *arguments: Any) -> Job[Value]:
        job = Job(share, partial(function, *arguments))
        with self._lock:
            self._threads.submit(self._run_all)
            self._jobs.add(share, job)
        return job

    async def run(self, share: Share, function: Callable[..., Value], *arguments: Any) -> Value:
        """Returns a job's result. If the caller is cancelled, so is the job, and the caller waits for it to stop."""
        job = self.submit(share, function, *arguments)
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            await job.stop()
            raise
        finally:
            del job  # an error's traceback holds this frame

    def close(self, wait: bool = False) -> None:
        """Cancels the jobs. With `wait`, those that have started run to their end."""
        with self._lock:
            jobs = [*self._jobs, *(() if wait else self._started)]
        for job in jobs:
            job.cancel()
        self._threads.shutdown(wait)

    def _run_all(self) -> None:
        """Runs jobs until none may start. A tenant at its limit has threads that will come back for its other jobs."""
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            is_last_thread = self._per_tenant < self.workers == len(self._started) + 1
            limit = 1 if is_last_thread else self._per_tenant
            at_limit = {name for name, count in self._running.items() if count >= limit}
            if self._jobs.queues.keys() <= at_limit:
                return False
            job = self._jobs.pop(skipped=at_limit)
            if not job.set_running_or_notify_cancel():
                return True
            share = job.share
            self._running[share.name] += 1
            self._started.add(job)
        start = time.monotonic()
        try:
            job.set_result(job.call())
        except BaseException as error:
            job.set_exception(error)
        with self._lock:
            self._started.remove(job)
            self._running -= Counter([share.name])
            self._jobs.charge(share, time.monotonic() - start)
        del job  # an error's traceback holds this frame
        return True
