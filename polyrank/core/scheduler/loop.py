"""The engine's thread: the only one that touches the scheduler or the device."""

import asyncio
import logging
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import torch

from polyrank import tracing
from polyrank.core.scheduler.output import RunnerOutput, SchedulerOutput
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.scheduler.sequence import EngineOutput, Sequence
from polyrank.core.scheduler.watchdog import Watchdog, log_stacks
from polyrank.core.worker.model_runner import ModelRunner
from polyrank.core.worker.trace import Trace
from polyrank.errors import UnavailableError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputQueue:
    """Where a request's progress goes: a queue that belongs to the caller's event loop."""

    loop: asyncio.AbstractEventLoop
    queue: asyncio.Queue[EngineOutput]


def _put_all(mail: list[tuple[OutputQueue, EngineOutput]]) -> None:
    for output_queue, progress in mail:
        output_queue.queue.put_nowait(progress)


class EngineLoop:
    """The public methods may be called from any thread. `depth` is how many steps may be in flight."""

    def __init__(
        self, scheduler: Scheduler, runner: ModelRunner, depth: int, stall_seconds: float, trace: Trace | None = None
    ) -> None:
        self.scheduler, self.runner, self.depth, self._trace = scheduler, runner, depth, trace
        if depth > 1:
            runner.overlap()
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._in_flight: deque[tuple[SchedulerOutput, Callable[[], RunnerOutput]]] = deque()
        self._open: dict[int, tuple[Sequence, OutputQueue]] = {}
        self._lock = threading.Lock()  # a sequence is either refused, or open before `_fail_all` looks
        self._stopped: str | None = None
        self._watchdog = Watchdog(stall_seconds, self._fail_all)
        runner.on_copied = lambda number, copy: self._inbox.put(partial(self._land, number, copy))
        runner.on_lost = self._die
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(ready,), name="polyrank-engine", daemon=True)
        self._thread.start()
        ready.result()

    @property
    def alive(self) -> bool:
        return self._stopped is None and not self._watchdog.stalled

    def check_alive(self) -> None:
        if not self.alive:
            raise UnavailableError(self._stopped or self._watchdog.reason)

    def submit(self, sequences: list[Sequence], output_queue: OutputQueue) -> None:
        with self._lock:
            self.check_alive()
            self._open.update({sequence.id: (sequence, output_queue) for sequence in sequences})
            self._inbox.put(partial(self._add, sequences))

    def abort(self, sequence: int) -> None:
        self._inbox.put(partial(self._abort, sequence))

    def evict_adapter(self, digest: str) -> None:
        self._inbox.put(lambda: self.scheduler.adapters.evict(digest))

    def pin_adapters(self, digests: Collection[str]) -> None:
        self._inbox.put(partial(self.scheduler.pin, digests))

    def close(self) -> None:
        self._stop("The engine was closed")
        while self._thread.is_alive() and not self._watchdog.stalled:
            self._thread.join(0.1)
        self._watchdog.close()

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stopped = self._stopped or reason
            self._inbox.put(lambda: None)

    def _die(self, reason: str) -> None:
        """The engine's thread may be waiting for the device, so the requests do not wait for that thread."""
        if not self._stopped:
            logger.error("%s", reason)
            self._stop(reason)
            self._fail_all(reason)

    def _run(self, ready: Future[None]) -> None:
        torch.set_grad_enabled(False)  # for this thread only
        try:
            self.runner.warm_up()
            if self._trace:
                self._trace.start()
            ready.set_result(None)
            moved = False
            while not self._stopped:
                self._read_inbox(wait=not moved)
                with self._watchdog.step():
                    moved = self._turn()
        except Exception as error:
            self._stop(f"The engine has died: {error!r}")
            if not ready.done():
                self._watchdog.close()
                try:
                    self.runner.close()
                finally:
                    ready.set_exception(error)
                return
            logger.exception("The engine has died")
            log_stacks("The other threads at that time")
        self._fail_all(self._stopped or "")
        self._in_flight.clear()
        self.runner.close()
        if self._trace:
            self._trace.close()

    def _fail_all(self, reason: str) -> None:
        """From any thread. Each caller then aborts its own sequences."""
        with self._lock:
            numbers = list(self._open.copy())
        self._deliver([EngineOutput(number, [], None, error=reason) for number in numbers])

    def _read_inbox(self, wait: bool) -> None:
        if wait:
            self._inbox.get()()
        while not self._inbox.empty():
            self._inbox.get()()

    def _add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.add(sequence)

    def _abort(self, number: int) -> None:
        if number in self._open:
            self.scheduler.abort(self._open.pop(number)[0])

    def _land(self, number: int, copy: Future[None]) -> None:
        copy.result()
        self.scheduler.adapters.land(number)

    def _turn(self) -> bool:
        """Returns False if nothing can happen until the next letter in the inbox."""
        with tracing.span("schedule", "scheduler"):
            step = self.scheduler.schedule()
        if not step and not self._in_flight:
            return False
        if step:
            try:
                self._in_flight.append((step, self.runner.launch(step)))
            except Exception as error:
                if all(self._commit_oldest() for _ in range(len(self._in_flight))):
                    self._recover(step, error)
                return True
        if not step or len(self._in_flight) >= self.depth:
            self._commit_oldest()
        return True

    def _commit_oldest(self) -> bool:
        step, wait = self._in_flight.popleft()
        try:
            with tracing.span("wait", "runner"):
                result = wait()
        except Exception as error:
            self._recover(step, error)
            return False
        with tracing.span("commit", "scheduler"):
            self._deliver(self.scheduler.commit(step, result))
        if self._trace:
            self._trace.count_step()
        return True

    def _recover(self, step: SchedulerOutput, error: Exception) -> None:
        self.scheduler.counts.failed_steps += 1
        if not step.sequences:  # it only loaded adapters, so there is no request to blame
            raise error
        logger.error("A step of %d sequences failed", len(step.sequences), exc_info=error)
        self._in_flight.clear()
        self.runner.reset()
        self._deliver(self.scheduler.recover(step, f"The engine failed on this request: {error!r}"))

    def _deliver(self, updates: list[EngineOutput]) -> None:
        """Wakes each event loop once for the whole step."""
        mail: defaultdict[asyncio.AbstractEventLoop, list[tuple[OutputQueue, EngineOutput]]] = defaultdict(list)
        for progress in updates:
            if entry := self._open.pop(progress.sequence) if progress.finish else self._open.get(progress.sequence):
                output_queue = entry[1]
                mail[output_queue.loop].append((output_queue, progress))
        for loop, letters in mail.items():
            try:
                loop.call_soon_threadsafe(_put_all, letters)
            except RuntimeError:  # the loop is closed, so nobody listens
                for _, progress in letters:
                    self.abort(progress.sequence)
