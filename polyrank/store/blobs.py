"""Files named by the SHA-256 of their bytes. One appears whole or not at all."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from polyrank.errors import StorageError


@dataclass(frozen=True)
class Blob:
    """A file in a scratch folder, ready to be stored."""

    path: Path
    digest: str
    size: int


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Blobs:
    def __init__(self, root: Path, durable: bool) -> None:
        self._folder, self._scratch, self._durable = root / "blobs", root / "scratch", durable
        shutil.rmtree(self._scratch, ignore_errors=True)
        for folder in self._folder, self._scratch:
            folder.mkdir(exist_ok=True)
        self._sync(root)

    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """If the process dies, the next one removes it."""
        return tempfile.TemporaryDirectory(dir=self._scratch)

    def prepare(self, path: Path) -> Blob:
        self._sync(path)
        return Blob(path, _digest(path), path.stat().st_size)

    def put(self, blob: Blob) -> None:
        blob.path.replace(self._folder / blob.digest)
        self._sync(self._folder)

    def verified(self, digest: str) -> Path:
        path = self._folder / digest
        if not path.is_file() or _digest(path) != digest:
            raise StorageError(f"The stored file {digest} is missing or damaged. Register the adapter again")
        return path

    def delete(self, digest: str) -> None:
        (self._folder / digest).unlink(missing_ok=True)

    def keep_only(self, digests: Collection[str]) -> None:
        for name in set(os.listdir(self._folder)).difference(digests):
            self.delete(name)

    def _sync(self, path: Path) -> None:
        if self._durable:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
