"""Files of a model or an adapter, from a folder or from the Hugging Face hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub

from polyrank.errors import PolyrankError


def fetch(source: str, revision: str | None, patterns: Sequence[str], error: type[PolyrankError]) -> Path:
    """A local folder with those of the source's files that match `patterns`. Nothing else is downloaded."""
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
    except Exception as cause:  # the hub client passes on those of whichever HTTP library it uses
        raise error(f"{source!r} is not a folder, and could not be fetched from the hub: {cause}") from cause


def read_json(path: Path, error: type[PolyrankError]) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as cause:
        raise error(f"{path.name} cannot be read as JSON: {cause}") from cause
    if not isinstance(fields, dict):
        raise error(f"{path.name} does not hold a JSON object")
    return fields
