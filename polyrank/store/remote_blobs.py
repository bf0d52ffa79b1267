"""Stored files that several hosts share: in a folder that all have mounted, or at a URL that fsspec opens."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from polyrank.errors import ConfigError, StorageError
from polyrank.store.blobs import MARK, QUARANTINE, Blob, Blobs, checked, damaged, flush


@contextmanager
def _as_storage_error() -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except Exception as error:  # each file system has its own exception types
        raise StorageError(f"The adapters' storage cannot be used: {type(error).__name__}") from error


class RemoteBlobs(Blobs):
    """The stored files, in shared storage at `url`. `root` is this process's own folder, for scratch files."""

    def __init__(self, root: Path, url: str) -> None:
        super().__init__(root, durable=False)
        try:
            self._filesystem, top = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"--storage-url cannot be opened; for S3, install polyrank[s3]: {error}") from error
        self._top = top.rstrip("/")
        self._mounted = "file" in self._filesystem.protocol
        if self._mounted:
            os.makedirs(self._remote_path(""), mode=0o700, exist_ok=True)

    def stage(self, blob: Blob) -> None:
        with suppress(StorageError):  # `put` tries again, and reports it
            self._send(blob)

    def put(self, blob: Blob) -> None:
        with _as_storage_error():
            if not self._filesystem.exists(self._remote_path(blob.digest)):  # it was collected after it was staged
                self._send(blob)

    @contextmanager
    def opened(self, digest: str) -> Iterator[Path]:
        with self.scratch() as scratch:
            with _as_storage_error():
                try:
                    path = Path(scratch, digest)
                    self._filesystem.get_file(self._remote_path(digest), str(path))
                except FileNotFoundError as error:
                    raise damaged(digest) from error
            yield checked(path)

    def delete(self, names: Collection[str]) -> None:
        with _as_storage_error():
            for path in map(self._remote_path, names):
                if self._filesystem.exists(path):
                    self._filesystem.rm_file(path)
            if names and self._mounted:
                flush(Path(self._remote_path("")))

    def names(self) -> Iterable[str]:
        with _as_storage_error():
            return [path.rpartition("/")[2] for path in self._filesystem.find(self._remote_path(""), maxdepth=1)]

    def quarantine(self, digest: str) -> None:
        with _as_storage_error():
            if self._mounted:
                os.makedirs(f"{self._top}/{QUARANTINE}", mode=0o700, exist_ok=True)
            self._filesystem.mv(self._remote_path(digest), f"{self._top}/{QUARANTINE}/{digest}")

    def read_mark(self) -> str | None:
        with _as_storage_error():
            path = f"{self._top}/{MARK}"
            return self._filesystem.read_text(path) if self._filesystem.exists(path) else None

    def write_mark(self, mark: str) -> None:
        with self.scratch() as scratch, _as_storage_error():
            path = Path(scratch, MARK)
            path.write_text(mark)
            self._upload(path, f"{self._top}/{MARK}")

    def _send(self, blob: Blob) -> None:
        with _as_storage_error():
            self._upload(blob.path, self._remote_path(blob.digest))

    def _remote_path(self, digest: str) -> str:
        return f"{self._top}/blobs/{digest}"

    def _upload(self, path: Path, destination: str) -> None:
        """Uploads a file atomically. An object store does that by itself; a mounted folder needs a rename."""
        if not self._mounted:
            return self._filesystem.put_file(str(path), destination)  # type: ignore[no-any-return]
        partial = Path(f"{destination}.{secrets.token_hex(8)}")
        try:
            flush(shutil.copyfile(path, partial))
            partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)
        return flush(partial.parent)
