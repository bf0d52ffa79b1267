"""Sends a batch's rows through the server's own routes, so that each gets the answer that it would get over HTTP."""

import asyncio
import logging
import secrets
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import httpx
from pydantic_core import to_json
from tqdm import tqdm

from polyrank.core.engine import Engine
from polyrank.errors import UnavailableError
from polyrank.server.app import create_app
from polyrank.server.auth import Keys
from polyrank.server.batch.files import BatchFiles, Json, Row
from polyrank.server.fields import IGNORED_HEADER
from polyrank.server.wire import INFERENCE_PATHS

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2
_MOST_WARNINGS = 10  # of each kind; the output has all the errors


class BatchRunner:
    def __init__(self, engine: Engine, files: BatchFiles, max_inflight: int, strict_fields: bool = False) -> None:
        self._engine = engine
        self._files = files
        self._max_inflight = max_inflight
        self._key = secrets.token_hex(16)  # once stored tenants have keys, every request needs one
        self._app = create_app(engine, Keys(api=self._key), most_queued=max_inflight + 1, strict_fields=strict_fields)
        self._failures = 0
        self._ignored: set[str] = set()

    async def run(self) -> None:
        """Answers the rows that have no good answer yet. If the engine fails, it raises, and a later run goes on."""
        rows = self._files.unanswered()
        total = len(self._files.rows)
        progress = tqdm(total=total, initial=total - len(rows), unit="request", mininterval=_PROGRESS_SECONDS)
        transport = httpx.ASGITransport(self._app)
        client = httpx.AsyncClient(transport=transport, base_url="http://localhost", headers={"x-api-key": self._key})
        queue = iter(rows)
        with closing(progress):
            async with self._app.router.lifespan_context(self._app), client:
                count = min(self._max_inflight, len(rows))
                workers = [asyncio.create_task(self._work(client, queue, progress)) for _ in range(count)]
                try:
                    await asyncio.gather(*workers)
                finally:
                    for worker in workers:
                        worker.cancel()
                    await asyncio.gather(*workers, return_exceptions=True)

    async def _work(self, client: httpx.AsyncClient, queue: Iterator[Row], progress: "tqdm[Any]") -> None:
        for row in queue:
            response, error = await self._answer(client, row)
            if error and not self._engine.healthy:
                raise UnavailableError(f"{error['message']}. Run the command again to resume")
            self._files.write(row, response, error)
            if error:
                self._failures += 1
                progress.set_postfix(failed=self._failures, refresh=False)
                if self._failures <= _MOST_WARNINGS:
                    logger.warning("Line %d failed: %s", row.line_number, error["message"])
            progress.update()

    async def _answer(self, client: httpx.AsyncClient, row: Row) -> tuple[Json | None, Json | None]:
        """Returns the `response` and the `error` of a row's answer."""
        if row.problem:
            return None, _error(row, "invalid_line", row.problem)
        request = self._files.request(row)
        if request.url not in INFERENCE_PATHS:
            return None, _error(row, "invalid_url", f"url must be one of {', '.join(INFERENCE_PATHS)}")
        whole = request.body | {"stream": None}
        try:
            reply = await client.post(request.url, content=to_json(whole))
        except Exception as error:
            logger.exception("Line %d met a fault in the server", row.line_number)
            return None, _error(row, "internal_server_error", repr(error))
        self._warn_of_ignored_fields(row, reply.headers.get(IGNORED_HEADER))
        body = reply.json() if reply.headers["content-type"] == "application/json" else reply.text
        response = {"status_code": reply.status_code, "request_id": reply.headers["x-request-id"], "body": body}
        if reply.is_success:
            return response, None
        described = reply.json()["error"]
        return response, _error(row, described.get("code") or described["type"], described["message"])

    def _warn_of_ignored_fields(self, row: Row, fields: str | None) -> None:
        if fields and fields not in self._ignored and len(self._ignored) < _MOST_WARNINGS:
            self._ignored.add(fields)
            logger.warning("Unknown fields are ignored, first in line %d: %s", row.line_number, fields)


def _error(row: Row, code: str, message: str) -> Json:
    return {"code": code, "message": message, "line": row.line_number}
