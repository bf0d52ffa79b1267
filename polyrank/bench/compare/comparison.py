"""`polyrank bench compare`: the same traffic against Polyrank and its peers, in turn."""

import contextlib
import dataclasses
import logging
import math
import random
import secrets
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from polyrank.bench.compare import results
from polyrank.bench.compare.cases import ARRIVALS, SECTIONS, SWEEPS, Case
from polyrank.bench.compare.fixtures import Fixtures
from polyrank.bench.compare.peers import Peer, Room
from polyrank.bench.compare.rate_search import LOWEST_RATE, highest_rate
from polyrank.bench.compare.results import REQUEST_RATE
from polyrank.bench.compare.servers import HttpServer, Measured, Server
from polyrank.bench.precisions import are_comparable
from polyrank.bench.serving.client import BenchError, Report
from polyrank.bench.serving.serve import summarise
from polyrank.bench.serving.workloads import Traffic, Workload
from polyrank.errors import PolyrankError

logger = logging.getLogger(__name__)

_WARM_UP = "warm-up"
_WARM_UP_ARRIVALS = 8


@dataclass(frozen=True)
class RunLimits:
    repeats: int
    sweep_repeats: int
    sweep_seconds: float  # a peer stops before a point that would take it longer
    drop_below: float  # a peer under this share of the fastest peer is not run again
    minutes: float | None  # no run begins later
    run_seconds: float | None = None  # a server that takes longer over one run fails
    arrival_start: Mapping[str, float] = field(default_factory=dict)  # the first rate to try, by peer


def in_turn(peers: Sequence[Peer], repeat: int, repeats: int) -> list[Peer]:
    """Returns the order of one round. Over all the rounds, each peer has places spread evenly through the order."""
    first = repeat * max(1, round(len(peers) / repeats)) % max(1, len(peers))
    return [*peers[first:], *peers[:first]]


class Comparison:
    """Runs every case against every peer, and fills in `report`.

    `report[section][case]["servers"][peer]` is a cell. It holds figures, a `failure`, or both if a later run failed.
    `models` is keyed by whether the model takes images. `save` is given the report after every run.
    """

    def __init__(
        self,
        peers: Sequence[Peer],
        models: Mapping[bool, Fixtures],
        cases: Sequence[Case],
        limits: RunLimits,
        save: Callable[[Report], None],
    ) -> None:
        self._peers = peers
        self._models = models
        self._cases = cases
        self._limits = limits
        self._save = save
        self._runs: dict[tuple[Case, Peer], list[Measured]] = defaultdict(list)
        self._rooms: dict[Peer, Room] = {}
        self._salt = secrets.randbits(64)
        self._began = time.monotonic()
        self.report: Report = {
            **results.heading(),
            "limits": dataclasses.asdict(limits),
            "versions": {peer.name: peer.version for peer in peers},
            **{section: {} for section in SECTIONS},
        }
        for case in cases:
            cells = {
                peer.name: {"precision": peer.precision(models[case.images]), "notes": []}
                for peer in peers
                if peer.runs(case)
            }
            self.report[case.section][case.name] = {"workload": dataclasses.asdict(case.workload), "servers": cells}

    def prepare(self, most_for_peers: int) -> None:
        """Writes and converts files ahead of a run."""
        for case in self._cases:
            fixtures = self._models[case.images]
            for name in case.adapters:
                fixtures.adapter(name)
            for peer in self._peers:
                if not peer.runs(case) or len(case.adapters) > most_for_peers:
                    continue
                try:
                    peer.prepare(fixtures, case.adapters)
                except PolyrankError as error:
                    logger.warning("%s cannot be prepared for %s: %s", peer.name, case.name, error)

    def run(self) -> None:
        """Runs all the cases. The sweeps come last, so they are what a time limit cuts.

        Cases of one group share their servers. `arrivals` has its own, since it needs more room than the others.
        """
        with_images = [case for case in self._cases if case.images]
        arrivals = [case for case in self._cases if case.section == ARRIVALS]
        others = [case for case in self._cases if case not in with_images + arrivals]
        for group in with_images, arrivals, others:
            with contextlib.ExitStack() as running:
                for peer in self._peers:
                    if own := [case for case in group if peer.runs(case)]:
                        self._rooms[peer] = Room.for_cases(own)
                        running.callback(peer.close)
                for section in SECTIONS:
                    repeats = self._limits.sweep_repeats if section in SWEEPS else self._limits.repeats
                    self._rounds([case for case in group if case.section == section], repeats)

    def _rounds(self, cases: Sequence[Case], repeats: int) -> None:
        for repeat in range(repeats):
            for place, case in enumerate(cases):
                previous = cases[place - 1] if place else None
                for peer in in_turn([peer for peer in self._peers if peer.runs(case)], repeat, repeats):
                    self._turn(case, peer, repeat, previous)

    def _cell(self, case: Case, peer: Peer) -> Report:
        cell: Report = self.report[case.section][case.name]["servers"][peer.name]
        return cell

    def _turn(self, case: Case, peer: Peer, repeat: int, previous: Case | None) -> None:
        cell = self._cell(case, peer)
        figure = results.figure_of(case.section)
        if "failure" in cell or len(cell.get(f"{figure}_by_run", ())) < repeat:
            return
        if repeat and cell[figure] < self._least_to_stay(case, peer):
            cell["notes"].append(f"not run again, being under {self._limits.drop_below:.0%} of the fastest peer")
            return
        try:
            self._check_time()
            if case.section in SWEEPS and previous and not repeat:
                self._check_sweep(case, peer, previous)
            if isinstance(case.workload, Traffic):
                self._search(case, case.workload, peer, repeat)
            else:
                self._measure_or_fall_back(case, case.workload, peer, repeat)
            logger.info("%s %s, %s: %s %.4g", case.section, case.name, peer.name, figure, cell[f"{figure}_by_run"][-1])
        except Exception as error:  # another program may answer with anything, and the other servers must go on
            expected = isinstance(error, PolyrankError)
            cell["failure"] = str(error) if expected else f"{type(error).__name__}: {error}"
            logger.warning("%s %s, %s: %s", case.section, case.name, peer.name, error, exc_info=not expected)
        self._write()

    def _write(self) -> None:
        self.report["seconds"] = time.monotonic() - self._began
        self._save(self.report)

    def _least_to_stay(self, case: Case, peer: Peer) -> float:
        """Returns the figure that a peer needs to be run on, given the other peers that do the same work."""
        if peer.ours:
            return 0.0
        cell = self._cell(case, peer)
        rivals = [self._cell(case, other) for other in self._peers if other.runs(case) and not other.ours]
        figures = [
            rival.get(results.figure_of(case.section), 0.0)
            for rival in rivals
            if "failure" not in rival
            and rival.get("adapted") == cell.get("adapted")
            and (rival["precision"] == cell["precision"] or are_comparable(rival["precision"], cell["precision"]))
        ]
        return float(self._limits.drop_below * max(figures))

    def _check_time(self) -> None:
        if time.monotonic() - self._began > 60 * (self._limits.minutes or math.inf):
            raise BenchError(f"The run's {self._limits.minutes:g} minutes were over")

    def _check_sweep(self, case: Case, peer: Peer, previous: Case) -> None:
        runs = self._runs[previous, peer]
        if not runs:
            raise BenchError("It stopped at an earlier point")
        seconds = runs[0][0].seconds * case.workload.requests / previous.workload.requests
        if not peer.ours and case.section == "adapters" and seconds > self._limits.sweep_seconds:
            raise BenchError(f"Not tried: it would take about {seconds:.0f} s, which is over --sweep-seconds")

    def _seed(self, case: Case, *run: object) -> int:
        """Returns a seed for prompts and images. All servers get the same ones, and no cache has seen them."""
        return random.Random(repr((self._salt, case.section, case.name, *run))).getrandbits(64)

    def _server(self, case: Case, adapters: Sequence[str], peer: Peer) -> Server:
        fixtures = self._models[case.images]
        server = peer.server(fixtures, adapters, self._rooms[peer])
        server.run_seconds = self._limits.run_seconds
        return server

    def _describe(self, case: Case, peer: Peer, server: Server, adapted: bool) -> None:
        words = server.process.words if server.process else None
        settings = results.launch_line(words, server.fixtures.model) if words else "started by the user"
        self._cell(case, peer).update(adapted=adapted, settings=settings)

    def _measure_or_fall_back(self, case: Case, workload: Workload, peer: Peer, repeat: int) -> None:
        cell = self._cell(case, peer)
        try:
            self._measure(case, workload, case.adapters if cell.get("adapted", True) else (), peer, repeat)
        except BenchError as error:
            if not case.images or peer.ours or repeat:
                raise
            self._measure(case, workload, (), peer, repeat)
            cell["notes"].append(f"run without adapters, since with them: {error}")

    def _measure(self, case: Case, workload: Workload, adapters: Sequence[str], peer: Peer, repeat: int) -> None:
        server = self._server(case, adapters, peer)
        runs = self._runs[case, peer]
        with server.awake():
            if not repeat:
                server.provide(adapters)
                server.run(workload.warm_up(), adapters, self._seed(case, _WARM_UP, bool(adapters)))
            runs.append(server.run(workload, adapters, self._seed(case, repeat, bool(adapters))))
        cell = self._cell(case, peer)
        cell |= summarise([run for run, _ in runs])
        cell["peak_memory_bytes"] = max(peak or 0 for _, peak in runs) or None
        cell["runs"] = [results.one_run(run, peak) for run, peak in runs]
        self._describe(case, peer, server, adapted=bool(adapters))

    def _search(self, case: Case, traffic: Traffic, peer: Peer, repeat: int) -> None:
        """Finds the highest rate that the peer sustains under this round's seed."""
        server = self._server(case, case.adapters, peer)
        assert isinstance(server, HttpServer)
        cell = self._cell(case, peer)
        self._describe(case, peer, server, adapted=True)
        rates = cell.get(f"{REQUEST_RATE}_by_run", [])

        def sustains(rate: float) -> bool:
            self._check_time()
            requests = traffic.arrivals(rate, case.adapters, repeat, self._seed(case, repeat, rate))
            trial = {"seed": repeat, "rate": rate, **server.offer(requests, traffic.targets)}
            outcome = f"missed {trial['missed']}" if trial["missed"] else "sustained"
            logger.info("arrivals, %s at %.3g requests/s: %s, in %.0f s", peer.name, rate, outcome, trial["seconds"])
            cell.setdefault("trials", []).append(trial)
            self._write()
            return not trial["missed"]

        lowest = LOWEST_RATE if repeat else max(LOWEST_RATE, self._least_to_stay(case, peer))
        with server.awake():
            start = cell[REQUEST_RATE] if repeat else self._warm_up_for_arrivals(case, traffic, peer, server)
            rate = highest_rate(sustains, start, lowest)
        if not rate and lowest > LOWEST_RATE:
            tried = cell["trials"][-1]["rate"]
            raise BenchError(f"It sustains under {tried:.3g} requests/s, and --drop-below ended the search there")
        rates.append(rate)
        cell |= {REQUEST_RATE: statistics.median(rates), f"{REQUEST_RATE}_by_run": rates}

    def _warm_up_for_arrivals(self, case: Case, traffic: Traffic, peer: Peer, server: HttpServer) -> float:
        """Returns the first rate to try."""
        server.provide(case.adapters)
        few = replace(traffic, requests=_WARM_UP_ARRIVALS, seconds=0)
        rate = server.warm_up(case.adapters, few.arrivals(1, case.adapters, 0, self._seed(case, _WARM_UP)))
        return self._limits.arrival_start.get(peer.name, rate)
