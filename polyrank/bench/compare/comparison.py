"""`polyrank bench compare`: the same traffic against Polyrank and its peers, in turn."""

import contextlib
import dataclasses
import itertools
import logging
import math
import platform
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from polyrank.bench.compare.fixtures import NARROW, ON_EXPERTS, SMALL, USUAL, WIDE, Fixtures, names
from polyrank.bench.compare.peers import OURS, Peer, Room, cores
from polyrank.bench.compare.servers import Measured
from polyrank.bench.serving.client import BenchError, Report
from polyrank.bench.serving.serve import summarise
from polyrank.bench.serving.workloads import WORKLOADS, Workload

logger = logging.getLogger(__name__)

RATE = "output_tokens_per_second"
SECTIONS = "workloads", "load", "adapters"
_WORKLOADS = WORKLOADS | {"ranks": WORKLOADS["mixed"], "experts": Workload(adapters=8)}
_ADAPTER_SWEEP = Workload(requests=64, prompt_tokens=16, output_tokens=8)
_LOAD_SWEEP = Workload(prompt_tokens=64, output_tokens=16)


@dataclass(frozen=True)
class Case:
    section: str
    name: str  # in a sweep, the number that varies
    workload: Workload
    adapters: tuple[str, ...]
    ours_only: bool = False


def cases_of(
    workloads: Sequence[str], users: Sequence[int], adapter_counts: Sequence[int], changes: Mapping[str, int]
) -> list[Case]:
    """Returns the cases to run.

    `changes` override the workloads' sizes, but never add adapters or images to a workload that has none.
    """

    def changed(workload: Workload) -> Workload:
        return replace(workload, **{name: value for name, value in changes.items() if getattr(workload, name)})

    found = []
    for name in dict.fromkeys(workloads):
        workload = changed(_WORKLOADS[name])
        if name == "single":
            workload = replace(workload, adapters=1)
        adapters = names(ON_EXPERTS if name == "experts" else USUAL, workload.adapters)
        if name == "ranks":
            adapters = names(NARROW, workload.adapters - 1) + names(WIDE, 1)
        found.append(Case("workloads", name, workload, tuple(adapters), ours_only=name == "ranks"))
    for count in sorted(set(users)):
        workload = replace(changed(_LOAD_SWEEP), concurrency=count, requests=2 * count)
        found.append(Case("load", str(count), workload, tuple(names(USUAL, workload.adapters))))
    for count in sorted(set(adapter_counts)):
        workload = changed(_ADAPTER_SWEEP)
        workload = replace(workload, adapters=count, requests=max(workload.requests, count))  # each one is used
        found.append(Case("adapters", str(count), workload, tuple(names(SMALL, count))))
    return found


@dataclass(frozen=True)
class RunLimits:
    repeats: int
    sweep_repeats: int
    sweep_seconds: float  # a peer stops before a point that would take it longer
    drop_below: float  # a peer under this share of the fastest peer is not run again
    minutes: float | None  # no run begins later


def _processor() -> str:
    with contextlib.suppress(OSError):
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        if "model name" in fields:
            known = [name for name in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if name in fields["flags"].split()]
            return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']}; {' '.join(known)})"
    return platform.processor() or platform.machine()


class Comparison:
    """Runs every case against every peer, and fills in `report`.

    `report[section][case]["servers"][peer]` holds figures, a `failure`, or both if a later run failed. `models` is
    keyed by whether the model takes images. `save` is given the report after every run.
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
        self._began = time.monotonic()
        self.report: Report = {
            "cpu": _processor(),
            "cores": len(cores()),
            "limits": dataclasses.asdict(limits),
            "versions": {peer.name: peer.version for peer in peers},
            **{section: {} for section in SECTIONS},
        }
        for case in cases:
            entry = {"workload": dataclasses.asdict(case.workload), "servers": {}}
            self.report[case.section][case.name] = entry

    def prepare(self, most_for_peers: int) -> None:
        """Writes and converts files ahead of a run."""
        for case in self._cases:
            fixtures = self._models[bool(case.workload.pictures)]
            for name in case.adapters:
                fixtures.adapter(name)
            if case.ours_only or len(case.adapters) > most_for_peers:
                continue
            for peer in self._peers:
                try:
                    peer.prepare(fixtures, case.adapters)
                except BenchError as error:
                    logger.warning("%s cannot be prepared for %s: %s", peer.name, case.name, error)

    def run(self) -> None:
        """Runs all the cases. The sweeps come last, so they are what a time limit cuts."""
        for images in sorted(self._models, reverse=True):
            cases = [case for case in self._cases if bool(case.workload.pictures) == images]
            room = Room(
                sequences=max(case.workload.concurrency for case in cases),
                tokens=max(256, *(case.workload.prompt_tokens + case.workload.output_tokens + 1 for case in cases)),
                adapters=len({name for case in cases if not case.ours_only for name in case.adapters}),
            )
            with contextlib.ExitStack() as running:
                for peer in self._peers:
                    running.callback(peer.close)
                for section in SECTIONS:
                    self._rounds([case for case in cases if case.section == section], self._models[images], room)

    def _rounds(self, cases: Sequence[Case], fixtures: Fixtures, room: Room) -> None:
        if not cases:
            return
        repeats = self._limits.repeats if cases[0].section == "workloads" else self._limits.sweep_repeats
        for repeat, case, peer in itertools.product(range(repeats), cases, self._peers):
            if case.ours_only and peer.name != OURS:
                continue
            cell = self.report[case.section][case.name]["servers"].setdefault(peer.name, {"notes": []})
            if (
                "failure" in cell
                or len(self._runs[case, peer]) < repeat
                or (repeat and self._is_dropped(case, peer, cell))
            ):
                continue
            try:
                self._check_time(case, peer, cases[: cases.index(case)])
                self._measure_or_fall_back(case, peer, cell, fixtures, room)
                logger.info("%s %s, %s: %.1f tokens/s", case.section, case.name, peer.name, cell[f"{RATE}_by_run"][-1])
            except BenchError as error:
                cell["failure"] = str(error)
                logger.warning("%s %s, %s: %s", case.section, case.name, peer.name, error)
            self.report["seconds"] = time.monotonic() - self._began
            self._save(self.report)

    def _is_dropped(self, case: Case, peer: Peer, cell: Report) -> bool:
        cells = self.report[case.section][case.name]["servers"]
        rates = [
            other[RATE]
            for name, other in cells.items()
            if name != OURS and RATE in other and other["adapted"] == cell["adapted"] and "failure" not in other
        ]
        if peer.name == OURS or cell[RATE] >= self._limits.drop_below * max(rates):
            return False
        cell["notes"].append(f"not run again, being under {self._limits.drop_below:.0%} of the fastest peer")
        return True

    def _check_time(self, case: Case, peer: Peer, earlier: Sequence[Case]) -> None:
        if time.monotonic() - self._began > 60 * (self._limits.minutes or math.inf):
            raise BenchError(f"The run's {self._limits.minutes:g} minutes were over")
        if case.section == "workloads" or not earlier or self._runs[case, peer]:
            return
        last = self._runs[earlier[-1], peer]
        if not last:
            raise BenchError("It stopped at an earlier point")
        seconds = last[0][0].seconds * case.workload.requests / earlier[-1].workload.requests
        if peer.name != OURS and case.section == "adapters" and seconds > self._limits.sweep_seconds:
            raise BenchError(f"Not tried: it would take about {seconds:.0f} s, which is over --sweep-seconds")

    def _measure_or_fall_back(self, case: Case, peer: Peer, cell: Report, fixtures: Fixtures, room: Room) -> None:
        try:
            self._measure(case, case.adapters if cell.get("adapted", True) else (), peer, cell, fixtures, room)
        except BenchError as error:
            if not case.workload.pictures or peer.name == OURS or self._runs[case, peer]:
                raise
            self._measure(case, (), peer, cell, fixtures, room)
            cell["notes"].append(f"run without adapters, since with them: {error}")

    def _measure(
        self, case: Case, adapters: Sequence[str], peer: Peer, cell: Report, fixtures: Fixtures, room: Room
    ) -> None:
        server = peer.server(fixtures, adapters, room)
        workload = case.workload
        runs = self._runs[case, peer]
        with server.awake():
            if not runs:
                server.provide(adapters)
                requests = min(2, workload.concurrency) if workload.pictures else workload.concurrency
                warm_up = replace(workload, requests=requests, prompt_tokens=8, output_tokens=2)
                server.run(replace(warm_up, pictures=min(1, workload.pictures)), adapters, secrets.randbits(64))
            runs.append(server.run(workload, adapters, secrets.randbits(64)))  # new prompts, which no cache knows
        cell |= summarise([run for run, _ in runs])
        cell["peak_memory_bytes"] = max(peak or 0 for _, peak in runs) or None
        cell |= {"adapted": bool(adapters), "settings": server.settings}
