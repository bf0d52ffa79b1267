"""Walks the framing of audio files, to tell one that is cut off from one whose header is only odd.

The decoders cannot: they silently decode what there is of the first, and may stop early in the second.
"""

import itertools
import re
import struct
from collections.abc import Iterator
from typing import Literal

from polyrank.cancellation import checked
from polyrank.errors import RequestError
from polyrank.multimodal.audio_tags import without_trailing_tags

ByteOrder = Literal["little", "big"]

TRUNCATED = "the file is truncated"

_UNKNOWN_WAV_SIZE = 10**9  # programs that write to a pipe claim this size or more, or else 0
_CHUNK_NAME = re.compile(rb"[\w ]{4}")
_TRAILING_CHUNK = re.compile(rb"LIST|id3 |ID3 ")
_LONGEST_TRAILING_CHUNK = 1 << 16
_MOST_STRAY_BYTES = 256  # after the samples; any more that the file's length includes are samples too

_OGG_PAGE = b"OggS\0"
_OGG_HEADER_BYTES = 27
_OGG_FIRST_PAGE = 2

_MP4_ESSENTIAL_BOXES = (b"moov", b"moof", b"mdat")

_EBML_PARENTS = (b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75")  # Segment and Cluster
_EBML_BLOCKS = (b"\xa3", b"\xa0")  # SimpleBlock and BlockGroup


def plain_wav(content: bytes) -> bytes:
    """Returns a WAV file that has only this one's format and samples, under their true sizes."""
    order: ByteOrder = "big" if content.startswith(b"RIFX") else "little"
    starts = _wav_chunks(content, order)
    if b"fmt " not in starts or b"data" not in starts:
        raise RequestError("it is not a whole WAV file: it has no format or no samples")
    format_start = starts[b"fmt "]
    wave_format = content[format_start : format_start + _number(content, format_start - 4, order)]
    start = starts[b"data"]
    if b"ds64" in starts:  # RF64 has the sizes there
        stated_file, stated_data = (_number(content, starts[b"ds64"] + offset, order, 8) for offset in (0, 8))
    else:
        stated_file, stated_data = (_number(content, offset, order) for offset in (4, start - 4))
    samples = memoryview(content)[start : _end_of_samples(content, start, stated_data, stated_file + 8, order)]
    chunks = [b"WAVE"]
    for name, data in (b"fmt ", wave_format), (b"data", samples):
        chunks += [name, len(data).to_bytes(4, order), data, bytes(len(data) % 2)]  # type: ignore[list-item]
    return b"".join([b"RIFX" if order == "big" else b"RIFF", sum(map(len, chunks)).to_bytes(4, order), *chunks])


def _number(content: bytes, start: int, order: ByteOrder, size: int = 4) -> int:
    return int.from_bytes(content[start : start + size], order)


def _is_chunk(content: bytes, start: int, order: ByteOrder) -> bool:
    return bool(_CHUNK_NAME.match(content, start)) and start + 8 + _number(content, start + 4, order) <= len(content)


def _wav_chunks(content: bytes, order: ByteOrder) -> dict[bytes, int]:
    """Returns where the contents of the essential chunks start. Past a chunk of a wrong size, they are searched for."""
    starts: dict[bytes, int] = {}
    position = 12
    for _ in checked(itertools.count()):
        name = content[position : position + 4]
        if name in (b"ds64", b"fmt ", b"data"):
            starts.setdefault(name, position + 8)
        if {b"fmt ", b"data"} <= starts.keys() or not _is_chunk(content, position, order):
            break
        size = _number(content, position + 4, order)
        position += 8 + size + size % 2
    for name in b"fmt ", b"data":
        found = content.find(name, 12) if name not in starts else -1
        if found >= 0:
            starts[name] = found + 8
    return starts


def _end_of_samples(content: bytes, start: int, stated_size: int, stated_length: int, order: ByteOrder) -> int:
    """`stated_size` is what the header gives for the samples, and `stated_length` for the whole file."""
    stated_end = start + stated_size
    untagged = without_trailing_tags(content)
    length_is_right = stated_length in (len(content), len(untagged))
    if 0 < stated_size < _UNKNOWN_WAV_SIZE:
        if stated_end > len(content):
            counts_the_header_too = stated_size in (len(content), len(content) - 8)
            if not length_is_right and not counts_the_header_too:
                raise RequestError(TRUNCATED)
        elif (
            not length_is_right
            or len(untagged) - stated_end < _MOST_STRAY_BYTES
            or _TRAILING_CHUNK.search(content, stated_end, stated_end + 5)
            or any(_is_chunk(content, stated_end + padding, order) for padding in (0, 1))
        ):
            return stated_end
    for chunk in _TRAILING_CHUNK.finditer(content, max(start, len(untagged) - _LONGEST_TRAILING_CHUNK)):
        if _is_chunk(content, chunk.start(), order):
            return chunk.start()
    return len(untagged)


def ogg_links(content: bytes) -> Iterator[bytes]:
    """Yields each of the files that were chained to make an Ogg file, without any bytes between or after them.

    The last page need not be marked as such, since many recorders do not mark it.
    """
    start = 0
    end = 0
    was_first = True
    for _ in checked(itertools.count()):
        page = content.find(_OGG_PAGE, end)
        if page < 0:
            break
        table = page + _OGG_HEADER_BYTES
        segments = _number(content, table - 1, "little", 1)
        page_end = table + segments + sum(content[table : table + segments])
        if page_end > len(content):
            raise RequestError(TRUNCATED)
        is_first = bool(content[page + len(_OGG_PAGE)] & _OGG_FIRST_PAGE)
        if is_first and not was_first:
            yield content[start:end]
            start = page
        was_first = is_first
        end = page_end
    if end < len(content) and _OGG_PAGE.startswith(content[end:]):
        raise RequestError(TRUNCATED)
    yield content[start:end]


def check_mp4(content: bytes) -> None:
    position = 0
    for _ in checked(itertools.count()):
        if position + 8 > len(content):
            return
        size, name = struct.unpack_from(">I4s", content, position)
        if size == 1:
            size = _number(content, position + 8, "big", 8)
        if size < 8:  # 0 means the rest of the file
            return
        position += size
        if position > len(content) and name in _MP4_ESSENTIAL_BOXES:
            raise RequestError(TRUNCATED)


def check_webm(content: bytes) -> None:
    """A browser's recording states no duration, and no size but each block's."""
    position = 0
    for _ in checked(itertools.count()):
        if position >= len(content):
            return
        size_start = position + _ebml_width(content, position)
        name = content[position:size_start]
        width = _ebml_width(content, size_start)
        unknown = (1 << 7 * width) - 1
        size = _number(content, size_start, "big", width) & unknown
        position = size_start + width
        if size != unknown and position + size > len(content) and name in (*_EBML_PARENTS, *_EBML_BLOCKS):
            raise RequestError(TRUNCATED)
        if name == _EBML_PARENTS[0] and size != unknown:
            return
        if name not in _EBML_PARENTS:
            position += size


def _ebml_width(content: bytes, start: int) -> int:
    """Returns how many bytes a name or a size takes, which the leading zeros of its first byte tell."""
    return 9 - _number(content, start, "big", 1).bit_length()
