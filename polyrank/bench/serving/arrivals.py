"""Open-loop traffic: requests arrive at random times, whether or not the server keeps up."""

import asyncio
import itertools
import math
import time
from collections.abc import Mapping, Sequence

from aiohttp import ClientSession

from polyrank.bench.serving.client import Exchange, Report, Selector
from polyrank.bench.serving.workloads import Arrival, Targets

_MISSED_SHARE = 0.05  # of the times may be over their target, which is then a p95
_BACKLOG_GROWTH = 0.1  # the most that open requests may grow, as a share of those that arrive meanwhile
_CHECK_SECONDS = 0.25

FIRST_TOKEN = "first token"
BETWEEN_TOKENS = "between tokens"
BACKLOG = "backlog"


def _allowed_misses(count: int) -> int:
    return math.floor(_MISSED_SHARE * count)


def _p95(seconds: Sequence[float]) -> float:
    return sorted(seconds)[-1 - _allowed_misses(len(seconds))] if seconds else 0.0


def backlog_growth(spans: Sequence[tuple[float, float]]) -> float:
    """Returns how much the mean number of open requests grew from the first half of the arrivals to the second.

    `spans` are each request's start and end, in order of arrival. The result is a share of the requests in one half,
    so a server that completes only 80% of what arrives gets about 0.2.
    """
    end = spans[-1][0]
    middle = end / 2

    def mean_open(start: float, stop: float) -> float:
        return sum(max(0, min(ended, stop) - max(due, start)) for due, ended in spans) / (stop - start)

    return (mean_open(middle, end) - mean_open(0, middle)) / (len(spans) / 2)


class _Request:
    """An arrival as it is sent. Its times count from when it was due, so a late client cannot flatter the server."""

    def __init__(self, arrival: Arrival, selector: Selector) -> None:
        self.arrival = arrival
        self.exchange = Exchange(selector, arrival.prompt, arrival.tokens)
        self.due_at = math.inf  # by the real clock
        self.ended = math.inf  # by the trace's clock, which skips idle time

    def trace_time(self, real_time: float) -> float:
        return self.arrival.due + real_time - self.due_at

    async def send(self, http: ClientSession) -> None:
        await self.exchange.send(http)
        self.ended = self.trace_time(time.perf_counter())


class _Trial:
    """One attempt to serve a list of arrivals within the targets."""

    def __init__(self, requests: Sequence[_Request], targets: Targets) -> None:
        self._requests = requests
        self._targets = targets
        self._last_due = requests[-1].arrival.due
        self._most_gaps = sum(request.arrival.tokens - 1 for request in requests)
        self._open: set[asyncio.Task[None]] = set()
        self.sent = 0

    async def run(self, http: ClientSession) -> str | None:
        """Sends the requests. As soon as a target is sure to be missed, it drops those that are open and names it."""
        origin = time.perf_counter()
        try:
            for request in self._requests:
                if missed := await self._wait(until=origin + request.arrival.due):
                    return missed
                # While nothing is open, waiting would change no figure, so the trace's clock jumps ahead.
                origin = min(origin, time.perf_counter() - request.arrival.due)
                request.due_at = origin + request.arrival.due
                self._open.add(asyncio.create_task(request.send(http)))
                self.sent += 1
            if self.backlog_growth() > _BACKLOG_GROWTH:
                return BACKLOG
            return await self._wait(until=math.inf)
        finally:
            for task in self._open:
                task.cancel()
            await asyncio.gather(*self._open, return_exceptions=True)

    async def _wait(self, until: float) -> str | None:
        """Waits until that time, or until no request is open, or until a target is sure to be missed."""
        while self._open and (left := until - time.perf_counter()) > 0:
            done, self._open = await asyncio.wait(self._open, timeout=min(left, _CHECK_SECONDS))
            await asyncio.gather(*done)  # raises a request's error
            if missed := self._sure_miss():
                return missed
        return None

    def _sure_miss(self) -> str | None:
        """Judges by when bytes came, without parsing them. A token never comes before its bytes."""
        now = time.perf_counter()
        late = 0
        slow = 0
        for request in self._requests[: self.sent]:
            times = [arrived for arrived, _ in request.exchange.chunks]
            late += (times[0] if times else now) - request.due_at > self._targets.first_token
            slow += sum(gap > self._targets.between_tokens for gap in self._gaps(request, times))
        if late > _allowed_misses(len(self._requests)):
            return FIRST_TOKEN
        return BETWEEN_TOKENS if slow > _allowed_misses(self._most_gaps) else None

    def _gaps(self, request: _Request, times: Sequence[float]) -> list[float]:
        """Leaves out the gaps that begin after the last arrival, when the server has no more prompts to compute."""
        last = request.due_at + self._last_due - request.arrival.due
        return [later - earlier for earlier, later in itertools.pairwise(times) if earlier <= last]

    def backlog_growth(self) -> float:
        return backlog_growth([(request.arrival.due, request.ended) for request in self._requests])

    def latencies(self) -> tuple[list[float], list[float]]:
        """Returns the times to the first token and between tokens, once every request has ended."""
        first_tokens = []
        gaps = []
        for request in self._requests:
            times = request.exchange.timing().arrivals
            first_tokens.append(times[0] - request.due_at)
            gaps += self._gaps(request, times)
        return first_tokens, gaps


async def offer(
    http: ClientSession, arrivals: Sequence[Arrival], selectors: Mapping[str | None, Selector], targets: Targets
) -> Report:
    """Sends the arrivals, and reports under `missed` which target the server missed, or None.

    A trial that stopped early has no latencies, and may leave the server busy with the requests that it dropped.
    """
    trial = _Trial([_Request(arrival, selectors[arrival.adapter]) for arrival in arrivals], targets)
    start = time.perf_counter()
    missed = await trial.run(http)
    report: Report = {"requests": len(arrivals), "sent": trial.sent, "seconds": time.perf_counter() - start}
    if trial.sent == len(arrivals):
        report["backlog_growth"] = trial.backlog_growth()
    if not missed:
        first_token, between_tokens = map(_p95, trial.latencies())
        report["first_token_p95_ms"] = 1000 * first_token
        report["between_tokens_p95_ms"] = 1000 * between_tokens
        if first_token > targets.first_token:
            missed = FIRST_TOKEN
        elif between_tokens > targets.between_tokens:
            missed = BETWEEN_TOKENS
    return report | {"missed": missed}
