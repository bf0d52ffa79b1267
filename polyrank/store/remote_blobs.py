"""Stored files that several hosts share: in a folder that all have mounted, or at a URL that fsspec opens."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from polyrank.errors import ConfigError, StorageError
from polyrank.store.blobs import MARK, Blob, Blobs, checked, damaged


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except Exception as error:  # each file system has its own
        raise StorageError(f"The adapters' storage cannot be used: {type(error).__name__}") from error


class RemoteBlobs(Blobs):
    """`root` is this process's own, for scratch."""

    def __init__(self, root: Path, url: str) -> None:
        super().__init__(root, durable=False)
        try:
            self._system, top = fsspec.url_to_fs(url, use_listings_cache=False, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise ConfigError(f"--storage-url cannot be opened; for S3, install polyrank[s3]: {error}") from error
        self._top, self._mounted = top.rstrip("/"), "file" in self._system.protocol
        if self._mounted:
            os.makedirs(self._place(""), mode=0o700, exist_ok=True)

    def stage(self, blob: Blob) -> None:
        with suppress(StorageError):  # `put` tries again, and reports it
            self._send(blob)

    def put(self, blob: Blob) -> None:
        with _reaching():
            if not self._system.exists(self._place(blob.digest)):  # it was collected after it was staged
                self._send(blob)

    @contextmanager
    def opened(self, digest: str) -> Iterator[Path]:
        with self.scratch() as scratch:
            with _reaching():
                try:
                    self._system.get_file(self._place(digest), str(path := Path(scratch, digest)))
                except FileNotFoundError as error:
                    raise damaged(digest) from error
            yield checked(path)

    def delete(self, digest: str) -> None:
        with _reaching():
            if self._system.exists(self._place(digest)):
                self._system.rm_file(self._place(digest))

    def names(self) -> Iterable[str]:
        with _reaching():
            return [path.rpartition("/")[2] for path in self._system.find(self._place(""), maxdepth=1)]

    def read_mark(self) -> str | None:
        with _reaching():
            return self._system.read_text(place) if self._system.exists(place := f"{self._top}/{MARK}") else None

    def write_mark(self, mark: str) -> None:
        with self.scratch() as scratch, _reaching():
            (path := Path(scratch, MARK)).write_text(mark)
            self._upload(path, f"{self._top}/{MARK}")

    def _send(self, blob: Blob) -> None:
        with _reaching():
            self._upload(blob.path, self._place(blob.digest))

    def _place(self, digest: str) -> str:
        return f"{self._top}/blobs/{digest}"

    def _upload(self, path: Path, place: str) -> None:
        """An object appears whole by itself. In a folder, renaming sees to that."""
        if not self._mounted:
            return self._system.put_file(str(path), place)  # type: ignore[no-any-return]
        partial = Path(f"{place}.{secrets.token_hex(8)}")
        try:
            self._flush(shutil.copyfile(path, partial))
            partial.replace(place)
        finally:
            partial.unlink(missing_ok=True)
        return self._flush(partial.parent)
