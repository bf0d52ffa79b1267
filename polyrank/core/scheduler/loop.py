"""The engine's thread: the only one that touches the scheduler or the device."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol, TypeVar

from polyrank import tracing
from polyrank.core.scheduler.output import EngineOutput, RunnerOutput, SchedulerOutput, StepOutputs
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.watchdog import Watchdog, log_stacks
from polyrank.errors import LoadError, UnavailableError

logger = logging.getLogger(__name__)

_Value = TypeVar("_Value")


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


class Listener(Protocol):
    """Whoever takes the loop's outputs to the requests."""

    def deliver(self, outputs: StepOutputs) -> None:
        """Takes the outputs of one step, on the engine's thread."""

    def fail_all(self, reason: str) -> None:
        """Is told, on any thread, that the engine has stopped or stalled. `EngineLoop.problem` says so by then."""


class EngineLoop:
    """Schedules, launches and commits steps, of which `depth` may be in flight.

    The public methods may be called from any thread. They leave a message that the loop reads between two steps.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Executor,
        depth: int,
        stall_seconds: float,
        listener: Listener,
        trace: StepTrace | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.depth = depth
        self._trace = trace
        self._messages: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._in_flight: deque[tuple[SchedulerOutput, Callable[[], RunnerOutput]]] = deque()
        self._timed_from = 0.0  # since when the oldest step in flight has been the oldest
        self._listener = listener
        self._open: dict[int, Sequence] = {}
        self.defers_arrivals = False
        self.deferred: dict[int, Sequence] = {}  # arrivals that the scheduler gets only at `resume`
        self.paused = False  # no step runs
        self._operations: set[Future[Any]] = set()  # that have yet to run
        self._lock = threading.Lock()  # an operation is either refused, or waiting before `_fail_all` looks
        self._stop_reason: str | None = None
        self._watchdog = Watchdog(stall_seconds, listener.fail_all)
        if depth > 1:
            runner.overlap()
        runner.on_copied = lambda number, copy: self._messages.put(partial(self._finish_load, number, copy))
        runner.on_lost = self._die
        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=(ready,), name="polyrank-engine", daemon=True)
        self._thread.start()
        ready.result()

    @property
    def problem(self) -> str | None:
        """Why the loop takes no sequences now, if it has stopped or stalled."""
        return self._stop_reason or (self._watchdog.reason if self._watchdog.stalled else None)

    def submit(self, sequences: list[Sequence]) -> None:
        self._messages.put(partial(self._add, sequences))

    def abort(self, sequence: int) -> None:
        self._messages.put(partial(self._abort, sequence))

    def set_held(self, sequences: list[int], held: bool) -> None:
        self._messages.put(partial(self._set_held, sequences, held))

    def between_steps(self, operation: Callable[[], _Value]) -> Future[_Value]:
        """Runs an operation on the engine's thread, once the steps in flight have committed."""
        outcome: Future[_Value] = Future()
        outcome.set_running_or_notify_cancel()
        with self._lock:
            if self._stop_reason:
                outcome.set_exception(UnavailableError(self._stop_reason))
            else:
                self._operations.add(outcome)
                self._messages.put(partial(self._operate, operation, outcome))
        return outcome

    def close(self) -> None:
        self._stop("The engine was closed")
        while self._thread.is_alive() and not self._watchdog.stalled:
            self._thread.join(0.1)
        self._watchdog.close()

    def resume(self) -> None:
        """Ends a pause. Only an operation may call it."""
        arrivals = list(self.deferred.values())
        self.deferred.clear()
        self.defers_arrivals = False
        self.paused = False
        self._add(arrivals)

    def abort_all(self, reason: str) -> None:
        """Ends all sequences but the deferred, and tells their requests why. Only an operation may call it."""
        numbers = list(self._open)
        for number in numbers:
            self._abort(number)
        self._deliver_errors([EngineOutput(number, [], "abort", error=reason) for number in numbers])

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
                    made_progress = not self.paused and self._step()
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
        """Fails the open requests and the waiting operations, from any thread."""
        self._listener.fail_all(reason)
        with self._lock:
            operations = self._operations
            self._operations = set()
        for outcome in operations:
            outcome.set_exception(UnavailableError(reason))

    def _read_messages(self, wait: bool) -> None:
        while wait or not self._messages.empty():
            message = self._messages.get()
            message()
            wait = False

    def _add(self, sequences: list[Sequence]) -> None:
        if self.defers_arrivals:
            self.deferred.update({sequence.id: sequence for sequence in sequences})
            return
        for sequence in sequences:
            self._open[sequence.id] = sequence
            self.scheduler.add(sequence)

    def _abort(self, number: int) -> None:
        self.deferred.pop(number, None)
        if number in self._open:
            self.scheduler.abort(self._open.pop(number))

    def _set_held(self, numbers: list[int], held: bool) -> None:
        for number in reversed(numbers):  # each returns to the front of its queue
            if number in self._open:
                self.scheduler.set_held(self._open[number], held)
            elif number in self.deferred:
                self.deferred[number].held = held

    def _operate(self, operation: Callable[[], _Value], outcome: Future[_Value]) -> None:
        with self._watchdog.step():
            while self._in_flight:
                self._commit_oldest()
        with self._lock:
            if outcome not in self._operations:
                return
            self._operations.remove(outcome)
        try:
            outcome.set_result(operation())
        except Exception as error:
            outcome.set_exception(error)

    def _finish_load(self, number: int, copy: Future[None]) -> None:
        digest = self.scheduler.adapters.land(number)
        if digest and (error := copy.exception()):
            self._fail_load(digest, error)

    def _fail_load(self, digest: str, error: BaseException) -> None:
        logger.error("An adapter could not be copied to the device", exc_info=error)
        reason = f"An adapter could not be copied to the device: {error!r}"
        self._deliver_errors(self.scheduler.fail_load(digest, reason))

    def _step(self) -> bool:
        """Launches a step, commits one, or both. Returns False if nothing can happen until the next message."""
        if not self._in_flight:
            self._timed_from = time.monotonic()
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
        now = time.monotonic()
        self.scheduler.prefill_pacer.count(step, now - self._timed_from)
        self._timed_from = now
        if self._trace:
            self._trace.count_step()
        return True

    def _recover(self, step: SchedulerOutput, error: Exception) -> None:
        self.scheduler.counts.failed_steps += 1
        if isinstance(error, LoadError):
            self._fail_load(error.digest, error.__cause__ or error)
            step = SchedulerOutput()  # its other sequences are not to blame
        elif not step.sequences:
            raise error
        else:
            logger.error("A step of %d sequences failed", len(step.sequences), exc_info=error)
        self._in_flight.clear()
        self.runner.reset()
        self._deliver_errors(self.scheduler.recover(step, f"The engine failed on this request: {error!r}"))

    def _deliver_errors(self, errors: list[EngineOutput]) -> None:
        self._deliver(StepOutputs([], [], errors))

    def _deliver(self, outputs: StepOutputs) -> None:
        for index, output in enumerate(outputs.others):
            if output.finish:
                sequence = self._open.pop(output.sequence, None)
                if output.error and sequence and sequence.constraint and sequence.constraint.error:
                    outputs.others[index] = output._replace(finish="grammar_error", error=sequence.constraint.error)
        self._listener.deliver(outputs)
