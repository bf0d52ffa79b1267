"""Content-addressed files, each named by the SHA-256 of its bytes. A file appears whole or not at all."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from polyrank.errors import StorageError

# Pairs shared storage with its database: both hold the same random id under this name.
MARK = "polyrank.id"


@dataclass(frozen=True)
class Blob:
    """A file in a scratch folder, ready to be stored."""

    path: Path
    digest: str
    size: int


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def damaged(digest: str) -> StorageError:
    return StorageError(f"The stored file {digest} is missing or damaged. Register the adapter again")


def checked(path: Path) -> Path:
    if not path.is_file() or _digest(path) != path.name:
        raise damaged(path.name)
    return path


@contextmanager
def _descriptor(path: Path | str, lock: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if lock:
            fcntl.flock(descriptor, lock)
        yield descriptor
    finally:
        os.close(descriptor)


class Blobs:
    """The stored files, in a local folder.

    The caller must make sure that `put` never overlaps `delete` or `keep_only`, in any process.
    """

    def __init__(self, root: Path, durable: bool) -> None:
        self._folder = root / "blobs"
        self._scratch = root / "scratch"
        self._durable = durable
        for folder in self._folder, self._scratch:
            folder.mkdir(exist_ok=True)
        with _descriptor(self._scratch, fcntl.LOCK_EX):
            for folder in self._scratch.iterdir():
                with suppress(OSError), _descriptor(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder, ignore_errors=True)
        self._sync(root)

    @contextmanager
    def scratch(self) -> Iterator[str]:
        """Yields a temporary folder.

        The folder is locked while in use, so if this process dies, the next one to start can tell, and removes it.
        """
        with ExitStack() as stack:
            with _descriptor(self._scratch, fcntl.LOCK_SH):
                folder = stack.enter_context(tempfile.TemporaryDirectory(dir=self._scratch))
                stack.enter_context(_descriptor(folder, fcntl.LOCK_EX))
            yield folder

    def prepare(self, path: Path) -> Blob:
        self._sync(path)
        return Blob(path, _digest(path), path.stat().st_size)

    def stage(self, blob: Blob) -> None:
        """Does the slow part of `put` ahead of time, so that it needs no lock."""

    def put(self, blob: Blob) -> None:
        blob.path.replace(self._folder / blob.digest)
        self._sync(self._folder)

    @contextmanager
    def opened(self, digest: str) -> Iterator[Path]:
        """Yields the path of the file on this host, after checking its bytes against its digest."""
        yield checked(self._folder / digest)

    def delete(self, digest: str) -> None:
        (self._folder / digest).unlink(missing_ok=True)

    def names(self) -> Iterable[str]:
        return os.listdir(self._folder)

    def keep_only(self, digests: Collection[str]) -> None:
        for name in set(self.names()).difference(digests):
            self.delete(name)

    def _sync(self, path: Path) -> None:
        if self._durable:
            self._flush(path)

    @staticmethod
    def _flush(path: Path) -> None:
        with _descriptor(path) as descriptor:
            os.fsync(descriptor)
