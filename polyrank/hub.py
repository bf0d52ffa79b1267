"""Finds the files of a model or an adapter, in a folder or on the Hugging Face hub."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from polyrank.errors import PolyrankError


def fetch(source: str, revision: str | None, patterns: Sequence[str], error: type[PolyrankError]) -> Path:
    """Returns a local folder with the source's files that match `patterns`. Nothing else is downloaded."""
    try:
        folder = Path(source).expanduser()
        if source and folder.is_dir():
            if revision is not None:
                raise error(f"{source!r} is a folder, so it has no revision {revision!r}")
            return folder
        if folder.exists() or source.startswith(("/", ".", "~")):
            raise error(f"{source!r} is not a folder")
        return Path(huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=list(patterns)))
    except PolyrankError:
        raise
    except Exception as cause:  # the hub client passes on the exceptions of whichever HTTP library it uses
        raise error(f"{source!r} is not a folder, and could not be fetched from the hub: {cause}") from cause


def fetch_public(
    repository: str,
    revision: str | None,
    patterns: Sequence[str],
    cache: Path,
    most_bytes: int,
    error: type[PolyrankError],
) -> Path:
    """Downloads a public hub repository for a caller who is not the operator.

    Unlike `fetch`, it never accepts a folder, and it uses neither the operator's token nor the operator's cache.
    """
    options: dict[str, Any] = {
        "revision": revision,
        "allow_patterns": list(patterns),
        "token": False,
        "cache_dir": cache,
    }
    valid_repository = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository)
    if not valid_repository or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", revision or "main"):
        raise error("The source must be a public hub id, as OWNER/NAME. Anything else can be uploaded")
    try:
        size = sum(file.file_size for file in huggingface_hub.snapshot_download(repository, dry_run=True, **options))
        folder = None if size > most_bytes else huggingface_hub.snapshot_download(repository, **options)
    except Exception as cause:  # its message may name the server's paths and hosts
        raise error(
            f"{repository!r} could not be fetched from the hub ({type(cause).__name__}). Is it public?"
        ) from cause
    if folder is None:
        raise error(f"{repository!r} is larger than the limit of {most_bytes:,} bytes")
    return Path(folder)


def read_json(path: Path, error: type[PolyrankError]) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as cause:
        raise error(f"{path.name} cannot be read as JSON: {cause}") from cause
    if not isinstance(fields, dict):
        raise error(f"{path.name} does not hold a JSON object")
    return fields
