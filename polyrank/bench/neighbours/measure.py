"""Starts a server with two tenants, and runs each case of the noisy one beside the quiet one's requests."""

import logging
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from rich.table import Table

from polyrank.bench.neighbours import fixtures
from polyrank.bench.neighbours.cases import CASES, MIB, Action, Case, Noisy
from polyrank.bench.neighbours.client import HOST, Client, encoded
from polyrank.bench.neighbours.quiet import COMPLETIONS, PROBES, QuietTenant
from polyrank.bench.serving.client import BenchError, Report
from polyrank.bench.serving.process import Process
from polyrank.server.app import EXIT_SECONDS
from polyrank.server.connections import raise_file_limit

logger = logging.getLogger(__name__)

# The targets. A gap may be the larger of the first two.
GAP_FACTOR = 5
GAP_SECONDS = 0.25
SLOWDOWN = 3
JUDGED = "schema", "image", "usage"
LEAST_SAMPLES = 15  # of each small request, in a case that can be repeated

_FIRST = "first_grammar"  # it must come before the control, whose probes have grammars too
_SERVER_FILES = 1024
_DRAIN_SECONDS = 1
_START_SECONDS = 600
_END_SECONDS = 60  # for the noisy tenant's requests to end, once its client has left
_POLL_SECONDS = 0.05


def measure(only: Sequence[str] | None, seconds: float, flags: Sequence[str]) -> Report:
    """Runs the control, and each case for at least `seconds`. The server is given `flags`."""
    if unknown := sorted(set(only or ()) - CASES.keys()):
        raise BenchError(f"There is no case {unknown[0]!r}. These exist: {', '.join(CASES)}")
    cases = {name: case for name, case in CASES.items() if not only or name in only}
    raise_file_limit()
    figures = {}
    with tempfile.TemporaryDirectory(prefix="polyrank-") as scratch, _server(Path(scratch), flags) as started:
        process, admin, noisy, quiet = started
        tenant = QuietTenant(quiet, admin, psutil.Process(process.child.pid))
        if _FIRST in cases:
            figures[_FIRST] = tenant.during(cases.pop(_FIRST).build(noisy), probes=False)
        tenant.during(partial(time.sleep, 0.5))  # to warm up
        control = tenant.during(partial(time.sleep, 2 * seconds))
        for name, case in cases.items():
            start = time.monotonic()
            figures[name] = tenant.during(partial(_run, case, case.build(noisy), seconds, admin, tenant))
            figures[name]["seconds"] = time.monotonic() - start
            logger.info(
                "%s took %.1f s, with a gap of %.3f s", name, figures[name]["seconds"], figures[name]["gap_seconds"]
            )
        exit_seconds = _time_the_exit(process, noisy.client)
    for name, measured in figures.items():
        measured["missed"] = missed_targets(measured, control, CASES[name].budget)
    return {
        "flags": list(flags),
        "control": control,
        "cases": figures,
        "exit_seconds": exit_seconds,
        "stated_exit_seconds": _DRAIN_SECONDS + EXIT_SECONDS,
    }


def missed_targets(figures: Report, control: Report, budget: int) -> list[str]:
    missed = []
    if figures["gap_seconds"] > max(GAP_SECONDS, GAP_FACTOR * control["gap_seconds"]):
        missed.append("gap")
    for probe, seconds in figures["median_seconds"].items():
        if probe in JUDGED and seconds > SLOWDOWN * control["median_seconds"][probe]:
            missed.append(probe)
    if figures["growth_bytes"] > budget:
        missed.append("memory")
    return missed


def failures(report: Report) -> list[str]:
    """Returns the cases that missed a target."""
    failed = [name for name, figures in report["cases"].items() if figures["missed"]]
    return failed + ["SIGTERM"] * (report["exit_seconds"] > report["stated_exit_seconds"])


def _run(case: Case, action: Action, seconds: float, admin: Client, quiet: QuietTenant) -> None:
    """Acts, and waits until the server has ended what the action left behind."""
    deadline = time.monotonic() + seconds
    action()
    while case.repeats and (time.monotonic() < deadline or quiet.needs_samples(LEAST_SAMPLES)):
        action()
    time.sleep(max(0, deadline - time.monotonic()))
    deadline = time.monotonic() + _END_SECONDS
    while any(request["tenant"] == "noisy" for request in admin.get("/admin/requests")["data"]):
        if time.monotonic() > deadline:
            raise BenchError(f"An abandoned request went on for more than {_END_SECONDS} s")
        time.sleep(_POLL_SECONDS)


def _time_the_exit(process: Process, client: Client) -> float:
    """Sends SIGTERM while the server has an unread stream, and prompts to echo for a long time to come."""
    unread = encoded(prompt="Hi", n=16, logprobs=20, max_tokens=10_000, ignore_eos=True, stream=True)
    echoes = encoded(prompt=[[0x80] * 8000] * 200, echo=True, max_tokens=1)
    with client.sent(COMPLETIONS, unread), client.sent(COMPLETIONS, echoes):
        time.sleep(1)
        start = time.monotonic()
        process.child.terminate()
        if process.child.wait():
            raise process.failure()
        return time.monotonic() - start


@contextmanager
def _server(folder: Path, flags: Sequence[str]) -> Iterator[tuple[Process, Client, Noisy, Client]]:
    """Yields the process, and the clients of the operator, the noisy tenant and the quiet one."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    admin, noisy, quiet = (Client(port, secrets.token_hex(16)) for _ in range(3))
    model = fixtures.write_model(folder / "model")
    fixtures.write_adapters(model, folder)
    fixtures.write_config(folder / "config.yaml", model, {"noisy": noisy.key, "quiet": quiet.key}, admin.key)
    command: list[Any] = [sys.executable, "-m", "polyrank", "serve", "--config", folder / "config.yaml", "--port", port]
    command += ["--state-dir", folder / "state", "--drain-seconds", _DRAIN_SECONDS, *flags]
    command += ["--lora-modules", *(f"{name}={folder / name}" for name in fixtures.OWN_TOKENIZERS)]
    log = Path(tempfile.mkdtemp(prefix="polyrank-neighbours-")) / "log"  # kept after a failure
    with closing(Process(command, log)) as process:
        _wait_until_healthy(process, admin)
        psutil.Process(process.child.pid).rlimit(psutil.RLIMIT_NOFILE, (_SERVER_FILES, _SERVER_FILES))
        yield process, admin, Noisy(noisy, folder / "state"), quiet
    log.unlink()
    log.parent.rmdir()


def _wait_until_healthy(process: Process, admin: Client) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        if process.child.poll() is not None:
            raise process.failure()
        with suppress(ConnectionRefusedError):
            admin.ask("/health")
            return
        time.sleep(_POLL_SECONDS)
    raise BenchError(f"The server did not start within {_START_SECONDS} seconds")


def table(report: Report) -> Table:
    control = report["control"]
    caption = (
        "The quiet tenant's longest gap, and its requests' median times as multiples of the control's. "
        f"SIGTERM took {report['exit_seconds']:.1f} s of the stated {report['stated_exit_seconds']} s."
    )
    result = Table("", "Gap", *(probe.title() for probe in PROBES), "Memory", "Missed", caption=caption)
    alone = (f"{1000 * control['median_seconds'][probe]:.1f} ms" for probe in PROBES)
    result.add_row("control", f"{control['gap_seconds']:.3f} s", *alone)
    for name, figures in report["cases"].items():
        medians = figures["median_seconds"]
        ratios = (f"{medians[probe] / control['median_seconds'][probe]:.1f}" if medians else "" for probe in PROBES)
        memory = f"+{figures['growth_bytes'] // MIB:,} of {CASES[name].budget // MIB:,} MiB"
        result.add_row(name, f"{figures['gap_seconds']:.3f} s", *ratios, memory, ", ".join(figures["missed"]))
    return result
