"""A program that the benchmark starts, and that runs only while it is being measured."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from polyrank.bench.serving.client import BenchError


class Process:
    """A child process with a process group of its own, so that signals reach its children too.

    With `piped`, only its standard error goes to `log`.
    """

    def __init__(
        self, command: Sequence[object], log: Path, environment: Mapping[str, str] = {}, piped: bool = False
    ) -> None:
        words = [*map(str, command)]
        self._log = log
        self._suspended: set[int] = set()  # the process groups of its descendants
        self.words = [*(f"{name}={value}" for name, value in environment.items()), *words]
        inherited = {
            name: value for name, value in os.environ.items() if not re.fullmatch(r"\w+_(API|ADMIN|GATEWAY)_KEY", name)
        }
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w") as output:
            print("$", shlex.join(self.words), file=output, flush=True)
            self.child = subprocess.Popen(
                words,
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else output,
                stderr=output,
                env=inherited | dict(environment),
                process_group=0,
            )

    def _signal(self, number: int, groups: Iterable[int] = ()) -> None:
        for group in {self.child.pid, *groups}:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)

    def _groups_of_descendants(self) -> set[int]:
        """Some servers put their workers in process groups of their own."""
        groups = set()
        with contextlib.suppress(psutil.NoSuchProcess):
            for descendant in psutil.Process(self.child.pid).children(recursive=True):
                with contextlib.suppress(ProcessLookupError):
                    groups.add(os.getpgid(descendant.pid))
        return groups

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Lets the process run during the block, and suspends it afterwards. Some servers spin while they wait."""
        self._signal(signal.SIGCONT, self._suspended)
        try:
            yield
        finally:
            self._suspended = self._groups_of_descendants()
            self._signal(signal.SIGSTOP, self._suspended)

    def failure(self) -> BenchError:
        """Waits for the process to end, and returns an error that gives the cause.

        The first error in its log is taken as the cause, since later ones tend to say only that a worker failed.
        """
        status = self.child.wait()
        _, *lines = self._log.read_text(errors="replace").strip().splitlines()  # after the command
        errors = (found[0] for line in lines if (found := re.search(r"\b\w*(Error|Exception|error): .*", line)))
        cause = next(errors, lines[-1] if lines else "no output")
        return BenchError(f"It ended with status {status}: {cause[:300]} (see {self._log})")

    def finish(self) -> None:
        try:
            if self.child.wait():
                raise self.failure()
        finally:
            self.close()

    def close(self) -> None:
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT, self._suspended)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(10)
        self._signal(signal.SIGKILL, self._suspended)
        with contextlib.suppress(BrokenPipeError), self.child:  # closes the pipes
            pass
