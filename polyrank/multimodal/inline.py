"""Content that a request holds as base64. It is decoded in slices, so that finding it in a cache copies nothing."""

import base64
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from polyrank.cancellation import checkpoint
from polyrank.errors import RequestError

MAX_BYTES = 32 << 20  # of an encoded image, video or clip
_SLICE = 1 << 14


def check_size(size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise RequestError(f"it is larger than the limit of {limit:,} bytes")


@dataclass(frozen=True)
class Base64:
    text: str
    start: int = 0
    limit: int = MAX_BYTES

    @classmethod
    def in_data_url(cls, url: str) -> "Base64":
        comma = url.find(",", 0, 1024)
        if comma < 0 or not url[:comma].lower().endswith(";base64"):
            raise RequestError("a data URL must have the form data:<type>;base64,<data>")
        return cls(url, comma + 1)

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for data in self._slices():
            digest.update(data)
        return digest.digest()

    def read(self) -> bytes:
        return b"".join(self._slices())

    def _slices(self) -> Iterator[bytes]:
        size = 0
        letters = ""
        for start in range(self.start, len(self.text), _SLICE):
            checkpoint()
            letters += "".join(self.text[start : start + _SLICE].split())  # the base64 command wraps its lines
            whole = len(letters) if start + _SLICE >= len(self.text) else len(letters) // 4 * 4
            try:
                data = base64.b64decode(letters[:whole], validate=True)
            except ValueError as error:
                raise RequestError(f"it is not valid base64: {error}") from error
            letters = letters[whole:]
            size += len(data)
            check_size(size, self.limit)
            yield data
