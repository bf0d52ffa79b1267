"""Disk space that a state folder sets aside, so that a key can still be revoked when the disk is full."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_PIECE_BYTES = 128 << 10  # several times what one such change writes
_BYTES = 8 * _PIECE_BYTES
_FREE_BYTES_TO_FILL = 16 * _BYTES


class Reserve:
    """A file whose only use is the space that it takes. With no `path`, there is none.

    Both methods do what they can. If they fail, the write that lacks the space reports it.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def fill(self) -> None:
        """Brings the file to its full size, unless the disk is nearly full."""
        if self._path:
            with suppress(OSError), self._path.open("ab") as file:
                if shutil.disk_usage(self._path).free >= _FREE_BYTES_TO_FILL:
                    file.write(os.urandom(max(0, _BYTES - file.tell())))  # zeros might be compressed

    def release(self) -> None:
        """Frees enough space for one small change."""
        if self._path:
            with suppress(OSError):
                os.truncate(self._path, max(0, self._path.stat().st_size - _PIECE_BYTES))
