"""Reads a multipart body. Its files go to nameless temporary files as they arrive."""

import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import PurePosixPath
from typing import IO

import anyio
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from polyrank.errors import RequestError
from polyrank.lora.peft.sources import SMALL_FILES
from polyrank.server.http import limited_stream
from polyrank.store.database import writing

_MOST_PARTS = 64


@asynccontextmanager
async def read_form(request: Request, most_bytes: int, most_field_bytes: int = 1 << 20) -> AsyncIterator[FormData]:
    stream = limited_stream(request, most_bytes)
    parser = MultiPartParser(
        request.headers, stream, max_files=_MOST_PARTS, max_fields=_MOST_PARTS, max_part_size=most_field_bytes
    )
    try:
        with writing():
            form = await parser.parse()
    except (MultiPartException, FormParserError, ValueError) as error:  # an odd charset raises the last
        raise RequestError(f"The upload cannot be read: {error}") from error
    try:
        yield form
    finally:
        with anyio.CancelScope(shield=True):
            await form.close()


@asynccontextmanager
async def read_upload(request: Request, most_bytes: int) -> AsyncIterator[tuple[dict[str, IO[bytes]], dict[str, str]]]:
    """Yields the files of an adapter's folder, and the other fields.

    A file takes its part's name if that has a dot in it, and otherwise the part's filename.
    """
    async with read_form(request, most_bytes) as form:
        files: dict[str, IO[bytes]] = {}
        fields: dict[str, str] = {}
        for name, part in form.multi_items():
            if isinstance(part, UploadFile) and "." not in name:
                name = PurePosixPath(part.filename or name).name
            if name in files or name in fields:
                raise RequestError(f"The upload has two parts for {name[:80]}")
            if isinstance(part, UploadFile):
                files[name] = part.file
            elif name in SMALL_FILES:
                files[name] = io.BytesIO(part.encode())
            else:
                fields[name] = part
        yield files, fields
