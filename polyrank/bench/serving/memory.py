"""The server's resident memory while it is under load."""

import asyncio
import contextlib
import re
from collections.abc import Iterator

import psutil
from aiohttp import ClientError, ClientSession

from polyrank.bench.serving.client import BenchError

_INTERVAL_SECONDS = 0.5


def resident_bytes(process: psutil.Process) -> int:
    """Returns the resident memory of a process and all its descendants."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in process, *process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += member.memory_info().rss
    return total


class MemoryWatch:
    """Tracks a server's peak resident memory.

    Given a `pid`, it sums that process and its children. Otherwise it reads the standard gauge on the server's
    /metrics.
    """

    def __init__(self, http: ClientSession, pid: int | None) -> None:
        self.peak: int | None = None
        self._http = http
        try:
            self._process = None if pid is None else psutil.Process(pid)
        except (psutil.Error, ValueError) as error:
            raise BenchError(f"No process has the id {pid}") from error

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        task = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            task.cancel()

    async def _watch(self) -> None:
        with contextlib.suppress(ClientError):  # the load itself reports a server that has gone
            while size := await self._read():
                self.peak = max(self.peak or 0, size)
                await asyncio.sleep(_INTERVAL_SECONDS)

    async def _read(self) -> int | None:
        if self._process:
            return resident_bytes(self._process)
        async with self._http.get("metrics") as page:
            found = re.search(r"^process_resident_memory_bytes (\S+)", await page.text(), re.MULTILINE)
        return int(float(found[1])) if found else None
