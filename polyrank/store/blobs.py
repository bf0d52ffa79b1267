"""Content-addressed files, each named by the SHA-256 of its bytes. A file appears whole or not at all."""

import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from polyrank.errors import StorageError

# Pairs shared storage with its database: both hold the same random id under this name.
MARK = "polyrank.id"
QUARANTINE = "quarantine"  # the folder, beside `blobs`, for files that the database does not know


@dataclass(frozen=True)
class Blob:
    """A file in a scratch folder, ready to be stored."""

    path: Path
    digest: str
    size: int


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_digest(name: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", name))


class DamagedError(StorageError):
    """A stored file is missing, or its bytes are not those of its digest."""


def damaged(digest: str) -> DamagedError:
    return DamagedError(f"The stored file {digest} is missing or damaged. Register the adapter again")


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


def flush(path: Path) -> None:
    """Writes a file, or a folder's list of names, through to the disk."""
    with _descriptor(path) as descriptor:
        os.fsync(descriptor)


class Blobs:
    """The stored files, in a local folder.

    The caller must make sure that `put` never overlaps `delete`, in any process.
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

    def delete(self, names: Collection[str]) -> None:
        """Deletes files durably, so that none comes back after the database has forgotten it."""
        for name in names:
            (self._folder / name).unlink(missing_ok=True)
        if names:
            self._sync(self._folder)

    def names(self) -> Iterable[str]:
        return os.listdir(self._folder)

    def quarantine(self, digest: str) -> None:
        """Moves a file out of the store, to where nothing reads or deletes it."""
        folder = self._folder.with_name(QUARANTINE)
        folder.mkdir(exist_ok=True)
        (self._folder / digest).replace(folder / digest)

    def read_mark(self) -> str | None:
        """Returns the id that pairs shared storage with its database. A state folder has none: it holds both."""
        return None

    def write_mark(self, mark: str) -> None:
        raise NotImplementedError("Only shared storage has a mark")

    def _sync(self, path: Path) -> None:
        if self._durable:
            flush(path)
