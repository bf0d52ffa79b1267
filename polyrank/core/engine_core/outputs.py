"""Takes each step's outputs to the event loops of the requests that they belong to."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from polyrank import tracing
from polyrank.core.scheduler.output import EngineOutput, StepOutputs


@dataclass(frozen=True)
class OutputSink:
    """Where a request's outputs go.

    `receive` is called on the caller's event loop, with the outputs of all the steps since its last call. It must not
    raise.
    """

    loop: asyncio.AbstractEventLoop
    receive: Callable[[list[EngineOutput]], None]
    waiting: deque[EngineOutput] = field(default_factory=deque)


def _hand_over(sinks: list[OutputSink]) -> None:
    with tracing.span("detokenise", "text"):
        for sink in sinks:
            waiting = sink.waiting
            outputs = []
            while waiting:
                outputs.append(waiting.popleft())
            if outputs:
                sink.receive(outputs)


class OutputRouter:
    """The sink of each open sequence. It is safe to use from any thread.

    `abort` is called for a sequence whose event loop has closed.
    """

    def __init__(self, abort: Callable[[int], None]) -> None:
        self._abort = abort
        self._sinks: dict[int, OutputSink] = {}

    def __len__(self) -> int:
        return len(self._sinks)

    def open(self, sequences: Iterable[int], sink: OutputSink) -> None:
        self._sinks.update(dict.fromkeys(sequences, sink))

    def forget(self, sequence: int) -> None:
        self._sinks.pop(sequence, None)

    def deliver(self, outputs: StepOutputs) -> None:
        """Hands outputs to their requests, and wakes each event loop once for all of them."""
        by_loop: defaultdict[asyncio.AbstractEventLoop, list[OutputSink]] = defaultdict(list)
        sinks = self._sinks
        for output in outputs.expanded():
            sink = sinks.pop(output.sequence, None) if output.finish else sinks.get(output.sequence)
            if sink:
                sink.waiting.append(output)
                by_loop[sink.loop].append(sink)
        for loop, its_sinks in by_loop.items():
            try:
                loop.call_soon_threadsafe(_hand_over, its_sinks)
            except RuntimeError:  # the loop is closed, so nobody listens
                for sequence, sink in sinks.copy().items():
                    if sink.loop is loop:
                        self._abort(sequence)

    def fail_all(self, reason: str) -> None:
        """Sends every open request the error. Each caller then aborts its own sequences."""
        errors = [EngineOutput(number, [], None, error=reason) for number in self._sinks.copy()]
        self.deliver(StepOutputs([], [], errors))
