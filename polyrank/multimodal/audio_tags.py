"""Removes the tags that programs put before or after an audio file of any format: ID3, APE and Lyrics3."""

import itertools
import re

from polyrank.cancellation import checked

_ID3V2 = re.compile(rb"ID3[\2-\4]\0(.)([\0-\x7f]{4})", re.DOTALL)  # its flags and its size
_ID3V2_HAS_FOOTER = 0x10
_APE_HAS_HEADER = 1 << 31
_PADDING = re.compile(rb"\0*")
_LONGEST_TRAILING_ID3V2 = 4 << 20  # only a search finds its start
_MOST_CANDIDATES = 1024


def _id3v2_end(header: re.Match[bytes]) -> int:
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(header[2])))
    return header.end() + size + (10 if header[1][0] & _ID3V2_HAS_FOOTER else 0)


def without_leading_tags(content: bytes) -> bytes:
    start = 0
    for _ in checked(itertools.count()):
        header = _ID3V2.match(content, start)
        if not header:
            break
        padding = _PADDING.match(content, min(_id3v2_end(header), len(content)))
        assert padding
        # The length of an MP4's first box starts with zeros too.
        box = content.find(b"ftyp", padding.start(), padding.end() + 8)
        start = padding.end() if box < padding.start() + 4 else box - 4
    return content[start:]


def without_trailing_tags(content: bytes) -> bytes:
    headers = _ID3V2.finditer(content, max(0, len(content) - _LONGEST_TRAILING_ID3V2))
    id3v2_starts = {_id3v2_end(header): header.start() for header in itertools.islice(headers, _MOST_CANDIDATES)}
    end = len(content)
    for _ in checked(itertools.count()):
        size = end - id3v2_starts[end] if end in id3v2_starts else _size_of_tag(content[max(0, end - 256) : end])
        if not 0 < size <= end:
            break
        end -= size
    return content[:end]


def _size_of_tag(tail: bytes) -> int:
    """Returns the size of the tag that ends with these bytes, or 0 if they are no tag's end."""
    if tail[-32:].startswith(b"APETAGEX"):
        flags = int.from_bytes(tail[-12:-8], "little")
        return int.from_bytes(tail[-20:-16], "little") + (32 if flags & _APE_HAS_HEADER else 0)
    if tail.endswith(b"LYRICS200") and tail[-15:-9].isdigit():
        return int(tail[-15:-9]) + 15
    if tail[-128:].startswith(b"TAG"):  # ID3v1
        return 128
    return 0
