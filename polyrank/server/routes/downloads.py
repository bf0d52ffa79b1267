"""Packs an adapter into a zip file for its owner to download."""

import tempfile
import zipfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.responses import FileResponse

from polyrank.core.engine import Engine
from polyrank.store.database import writing


def _pack(engine: Engine, selector: str, owner: str | None, scratch: Path) -> FileResponse:
    archive = scratch / "adapter.zip"
    with writing():
        registration = engine.download_adapter(selector, scratch / "files", owner)
        with zipfile.ZipFile(archive, "w") as packed:  # not compressed, as weights hardly shrink
            for file in sorted((scratch / "files").iterdir()):
                packed.write(file, file.name)
                file.unlink()
    name = f"{registration.selector.replace('/', '-')}.zip"
    headers = {"x-polyrank-version": str(registration.version), "cache-control": "no-store"}
    return FileResponse(archive, headers=headers, media_type="application/zip", filename=name)


@asynccontextmanager
async def zipped(engine: Engine, selector: str, owner: str | None) -> AsyncIterator[FileResponse]:
    """Yields the response, whose file is in the temporary folder until the block ends."""
    with writing():
        scratch = tempfile.TemporaryDirectory(prefix="polyrank-download-")
    try:
        yield await run_in_threadpool(_pack, engine, selector, owner, Path(scratch.name))
    finally:
        with anyio.CancelScope(shield=True):
            await run_in_threadpool(scratch.cleanup)
