"""Packs an adapter into a zip file for its owner to download."""

import tempfile
import zipfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from starlette.requests import Request
from starlette.responses import FileResponse

from polyrank.cancellation import checkpoint
from polyrank.core.engine import Engine
from polyrank.server.http import engine_of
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


@asynccontextmanager
async def zipped(request: Request, selector: str, owner: str | None) -> AsyncIterator[FileResponse]:
    """Yields the response, whose file is in the temporary folder until the block ends."""
    with writing():
        scratch = tempfile.TemporaryDirectory(prefix="polyrank-download-")
    try:
        yield await in_thread(request, _pack, engine_of(request), selector, owner, Path(scratch.name))
    finally:
        with anyio.CancelScope(shield=True):
            await in_thread(request, scratch.cleanup)
