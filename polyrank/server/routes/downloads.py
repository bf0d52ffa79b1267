"""Packs an adapter into a zip file for its owner to download."""

import tempfile
import zipfile
from functools import partial
from pathlib import Path

import anyio
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.types import Receive, Scope, Send

from polyrank.cancellation import checkpoint
from polyrank.core.engine import Engine
from polyrank.server.http import engine_of
from polyrank.server.routes.transfers import run_transfer
from polyrank.server.work import in_thread
from polyrank.store.database import writing


def _pack(engine: Engine, selector: str, owner: str | None, scratch: Path) -> FileResponse:
    archive = scratch / "adapter.zip"
    with writing():
        registration = engine.download_adapter(selector, scratch / "files", owner)
        with zipfile.ZipFile(archive, "w") as packed:  # not compressed, as weights hardly shrink
            for file in sorted((scratch / "files").iterdir()):
                checkpoint()
                packed.write(file, file.name)
                file.unlink()
    name = f"{registration.selector.replace('/', '-')}.zip"
    headers = {"x-polyrank-version": str(registration.version), "cache-control": "no-store"}
    return FileResponse(archive, headers=headers, media_type="application/zip", filename=name)


class Download(Response):
    """Writes the adapter's files to the temporary folder only as it is sent, so one block covers their whole life."""

    def __init__(self, request: Request, selector: str, owner: str | None) -> None:
        super().__init__()
        self._request = request
        self._selector = selector
        self._owner = owner

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await run_transfer(self._request, partial(self._pack_and_send, scope, receive, send))

    async def _pack_and_send(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._request
        with writing():
            scratch = tempfile.TemporaryDirectory(prefix="polyrank-download-")
        try:
            file = await in_thread(request, _pack, engine_of(request), self._selector, self._owner, Path(scratch.name))
            with anyio.CancelScope(shield=True):  # once the status is sent, an abort could not say why
                await file(scope, receive, send)
        finally:
            with anyio.CancelScope(shield=True):
                await in_thread(request, scratch.cleanup)
