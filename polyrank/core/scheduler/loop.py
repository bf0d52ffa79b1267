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
from typing import Protocol

from polyrank import tracing
from polyrank.core.scheduler.output import EngineOutput, RunnerOutput, SchedulerOutput
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.watchdog import Watchdog, log_stacks
from polyrank.errors import UnavailableError

logger = logging.getLogger(__name__)


class Executor(Protocol):
    """What the loop needs of a model runner. `worker/model_runner.py` describes each member."""

    on_copied: Callable[[int, Future[None]], None]
    on_lost: Callable[[str], None]

    def overlap(self) -> None: ...

    def warm_up(self) -> None: ...

    def launch(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]: ...

    def reset(self) -> None: ...

    def close(self) -> None: ...


class StepTrace(Protocol):
    """What the loop needs of `worker/trace.py`."""

    def start(self) -> None: ...

    def count_step(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class OutputSink:
    """Where a request's outputs go: a function that is called on the caller's event loop, and must not raise."""

    loop: asyncio.AbstractEventLoop
    receive: Callable[[EngineOutput], None]


def _hand_over(deliveries: list[tuple[OutputSink, EngineOutput]]) -> None:
    with tracing.span("detokenise", "text"):
        for sink, output in deliveries:
            sink.receive(output)


class EngineLoop:
    """Schedules, launches and commits steps, of which `depth` may be in flight.

    The public methods may be called from any thread. They leave a message that the loop reads between two steps.
    """

    def __init__(
        self, scheduler: Scheduler, runner: Executor, depth: int, stall_seconds: float, trace: StepTrace | None = None
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.depth = depth
        self._trace = trace
        self._messages: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._in_flight: deque[tuple[SchedulerOutput, Callable[[], RunnerOutput]]] = deque()
        self._open: dict[int, tuple[Sequence, OutputSink]] = {}
        self._lock = threading.Lock()  # a sequence is either refused, or open before `_fail_all` looks
        self._stop_reason: str | None = None
        self._watchdog = Watchdog(stall_seconds, self._fail_all)
        if depth > 1:
            runner.overlap()
        runner.on_copied = lambda number, copy: self._messages.put(partial(self._finish_load, number, copy))
        runner.on_lost = self._die
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(ready,), name="polyrank-engine", daemon=True)
        self._thread.start()
        ready.result()

    @property
    def alive(self) -> bool:
        return self._stop_reason is None and not self._watchdog.stalled

    def check_alive(self) -> None:
        if not self.alive:
            raise UnavailableError(self._stop_reason or self._watchdog.reason)

    def submit(self, sequences: list[Sequence], sink: OutputSink) -> None:
        with self._lock:
            self.check_alive()
            self._open.update({sequence.id: (sequence, sink) for sequence in sequences})
            self._messages.put(partial(self._add, sequences))

    def abort(self, sequence: int) -> None:
        self._messages.put(partial(self._abort, sequence))

    def evict_adapter(self, digest: str) -> None:
        self._messages.put(lambda: self.scheduler.adapters.evict(digest))

    def pin_adapters(self, digests: Collection[str]) -> None:
        self._messages.put(partial(self.scheduler.pin, digests))

    def close(self) -> None:
        self._stop("The engine was closed")
        while self._thread.is_alive() and not self._watchdog.stalled:
            self._thread.join(0.1)
        self._watchdog.close()

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stop_reason = self._stop_reason or reason
            self._messages.put(lambda: None)

    def _die(self, reason: str) -> None:
        """Fails the open requests from another thread, since the engine's own may be stuck waiting for the device."""
        if not self._stop_reason:
            logger.error("%s", reason)
            self._stop(reason)
            self._fail_all(reason)

    def _run(self, ready: Future[None]) -> None:
        try:
            self.runner.warm_up()
            if self._trace:
                self._trace.start()
            ready.set_result(None)
            made_progress = False
            while not self._stop_reason:
                self._read_messages(wait=not made_progress)
                with self._watchdog.step():
                    made_progress = self._step()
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
        self._fail_all(self._stop_reason or "")
        self._in_flight.clear()
        self.runner.close()
        if self._trace:
            self._trace.close()

    def _fail_all(self, reason: str) -> None:
        """Sends every open request the error, from any thread. Each caller then aborts its own sequences."""
        with self._lock:
            numbers = list(self._open.copy())
        self._deliver([EngineOutput(number, [], None, error=reason) for number in numbers])

    def _read_messages(self, wait: bool) -> None:
        while wait or not self._messages.empty():
            message = self._messages.get()
            message()
            wait = False

    def _add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.add(sequence)

    def _abort(self, number: int) -> None:
        if number in self._open:
            sequence, _ = self._open.pop(number)
            self.scheduler.abort(sequence)

    def _finish_load(self, number: int, copy: Future[None]) -> None:
        copy.result()
        self.scheduler.adapters.land(number)

    def _step(self) -> bool:
        """Launches a step, commits one, or both. Returns False if nothing can happen until the next message."""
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
        """Returns False if that step has failed."""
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

    def _deliver(self, outputs: list[EngineOutput]) -> None:
        """Hands outputs to their requests, and wakes each event loop once for the whole step."""
        by_loop: defaultdict[asyncio.AbstractEventLoop, list[tuple[OutputSink, EngineOutput]]] = defaultdict(list)
        open_requests = self._open
        for output in outputs:
            request = open_requests.pop(output.sequence, None) if output.finish else open_requests.get(output.sequence)
            if request:
                sink = request[1]
                by_loop[sink.loop].append((sink, output))
        for loop, deliveries in by_loop.items():
            try:
                loop.call_soon_threadsafe(_hand_over, deliveries)
            except RuntimeError:  # the loop is closed, so nobody listens
                for _, output in deliveries:
                    self.abort(output.sequence)
