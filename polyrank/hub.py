"""Finds the files of a model or an adapter, in a folder or on the Hugging Face hub."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from polyrank.errors import PolyrankError

_ANSWER_SECONDS = 10
_REFUSALS = {
    401: "it is private or does not exist, or the token (HF_TOKEN) is missing or no longer valid",
    403: "the token (HF_TOKEN) has no access to it",
    404: "it or that revision does not exist, or the token (HF_TOKEN) has no access to it",
}


def _is_local(source: str) -> bool:
    return source.startswith(("/", ".", "~")) or Path(source).exists()


def check_access(source: str, revision: str | None, error: type[PolyrankError]) -> str | None:
    """Raises if the hub refuses a repository, where `fetch` would silently return an older copy from the cache.

    If the hub gives no answer, such a copy is all that there is. It then returns a warning to go with that.
    """
    try:
        if not _is_local(source):
            huggingface_hub.HfApi().model_info(source, revision=revision, timeout=_ANSWER_SECONDS)
    except Exception as cause:  # the hub client passes on the exceptions of whichever HTTP library it uses
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in _REFUSALS:
            raise error(
                f"{source!r} is not a folder, and the hub answered {status}: {_REFUSALS[status]}. A copy in the cache "
                "may be stale, and is used only with HF_HUB_OFFLINE=1"
            ) from cause
        return f"The hub gave no answer ({status or type(cause).__name__}), so this may be an older copy from the cache"
    return None


def fetch(source: str, revision: str | None, patterns: Sequence[str], error: type[PolyrankError]) -> Path:
    """Returns a local folder with the source's files that match `patterns`. Nothing else is downloaded."""
    try:
        folder = Path(source).expanduser()
        if source and folder.is_dir():
            if revision is not None:
                raise error(f"{source!r} is a folder, so it has no revision {revision!r}")
            return folder
        if _is_local(source):
            raise error(f"{source!r} is not a folder")
        return Path(huggingface_hub.snapshot_download(source, revision=revision, allow_patterns=list(patterns)))
    except PolyrankError:
        raise
    except Exception as cause:  # the hub client passes on the exceptions of whichever HTTP library it uses
        raise error(f"{source!r} is not a folder, and could not be fetched from the hub: {cause}") from cause


def commit_of(source: str, folder: Path) -> str | None:
    """The commit of the hub that `fetch` has taken this folder from, if any."""
    return folder.name if not _is_local(source) and folder.parent.name == "snapshots" else None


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
