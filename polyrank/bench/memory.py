"""The server's resident memory while it is under load."""

import asyncio
import contextlib
import re

import httpx
import psutil

from polyrank.bench.client import BenchError

_INTERVAL_SECONDS = 0.5


class MemoryWatch:
    """Sums a local process and its children; without one, reads the standard gauge on the server's /metrics."""

    def __init__(self, http: httpx.AsyncClient, pid: int | None) -> None:
        self.peak: int | None = None
        self._http = http
        try:
            self._process = None if pid is None else psutil.Process(pid)
        except (psutil.Error, ValueError) as error:
            raise BenchError(f"No process has the id {pid}") from error

    async def watch(self) -> None:
        while size := await self._read():
            self.peak = max(self.peak or 0, size)
            await asyncio.sleep(_INTERVAL_SECONDS)

    async def _read(self) -> int | None:
        if self._process is None:
            page = await self._http.get("/metrics")
            found = re.search(r"^process_resident_memory_bytes (\S+)", page.text, re.MULTILINE)
            return int(float(found[1])) if found else None
        total = 0
        for process in self._process, *self._process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total
