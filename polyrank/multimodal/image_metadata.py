"""Separates an image file's metadata from its pixels, and reads the orientation from it.

Pillow refuses a whole PNG, JPEG or AVIF file over one record that it cannot parse, where a viewer skips the record. So
it is given only the records that its decoder needs.
"""

import io
import itertools
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from polyrank.cancellation import checked

Info = dict[Any, Any]  # entries for a PIL image's `info`

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT")
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_PNG_ORIENTATION_KEYS = ("exif", "Raw profile type exif", "XML:com.adobe.xmp")
_PNG_GREY = 0
_PNG_RGB = 2
_PNG_PALETTE = 3

_JPEG_SIGNATURE = b"\xff\xd8\xff"
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # a marker that has a length, and that length
_MOST_STRAY_BYTES = 1 << 20  # between two segments. The search past them holds the GIL
_JPEG_START_OF_SCAN = 0xDA
_JPEG_METADATA = (*range(0xE0, 0xF0), 0xFE)  # the application segments, and comments
_JPEG_COLOUR_SEGMENTS = {0xE0: (b"JFIF\0", 14), 0xEE: (b"Adobe", 12)}  # their names and least sizes
_JPEG_ORIENTATION_SEGMENTS = {"exif": b"Exif\0\0", "xmp": b"http://ns.adobe.com/xap/1.0/\0"}

_AVIF_EXIF_ITEM = re.compile(rb"(infe\x02.{7})Exif", re.DOTALL)  # its entry in the list of items, up to its type
_AVIF_HEADER_BYTES = 1 << 16


def split(content: bytes) -> tuple[bytes, Info]:
    """Returns a file without its metadata, and what that said of orientation and transparency.

    Pillow reads the other formats' metadata only on demand, so those files stay as they are.
    """
    if content.startswith(_PNG_SIGNATURE):
        return _split_png(content)
    if content.startswith(_JPEG_SIGNATURE):
        return _split_jpeg(content)
    if content[4:8] == b"ftyp":  # AVIF keeps its orientation elsewhere, and an item of an unknown type is skipped
        return _AVIF_EXIF_ITEM.sub(rb"\1skip", content[:_AVIF_HEADER_BYTES], 1) + content[_AVIF_HEADER_BYTES:], {}
    return content, {}


def orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation, from 1 to 8. One that cannot be read counts as 1, which is upright."""
    with suppress(Exception):  # the parser raises many kinds
        stated = image.getexif().get(ExifTags.Base.Orientation)
        if isinstance(stated, int) and 1 <= stated <= 8:
            return stated
    return 1


def _png_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yields each chunk's type, and the chunk with its length and checksum. The last may be cut off."""
    start = len(_PNG_SIGNATURE)
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        if kind == b"IEND":
            return
        yield kind, memoryview(content)[start : start + length + 12]
        start += length + 12


def _split_png(content: bytes) -> tuple[bytes, Info]:
    pixels = io.BytesIO()
    pixels.write(_PNG_SIGNATURE)
    header = b""
    info: Info = {}
    unread_keys = set(_PNG_ORIENTATION_KEYS)
    for kind, chunk in checked(_png_chunks(content)):
        data = chunk[8:-4]
        if kind in _PNG_PIXEL_CHUNKS:
            pixels.write(chunk)
            if kind == b"IHDR":
                header = bytes(data)
        elif kind == b"tRNS" and len(header) == 13 and zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]:
            info |= _png_transparency(bytes(data), depth=header[8], colour_type=header[9])
        elif kind == b"eXIf":
            info.setdefault("exif", bytes(data))
        elif kind in _PNG_TEXT_CHUNKS:
            key = bytes(data[:80]).partition(b"\0")[0].decode("latin-1")
            if key in unread_keys:
                unread_keys.remove(key)
                info = _png_text(kind, bytes(data)) | info
    return pixels.getvalue(), info


def _png_text(kind: bytes, data: bytes) -> Info:
    stream = PngImagePlugin.PngStream(io.BytesIO(data))
    with suppress(SyntaxError, ValueError):
        stream.call(kind, 0, len(data))
    return stream.im_info


def _png_transparency(data: bytes, depth: int, colour_type: int) -> Info:
    """Reads a tRNS chunk. Its colour is scaled as Pillow scales the pixels, which Pillow itself omits."""
    if colour_type == _PNG_PALETTE and 0 < len(data) <= 256:
        return {"transparency": data}
    if colour_type == _PNG_GREY and len(data) == 2:
        grey = int.from_bytes(data)
        return {"transparency": grey * 255 // (2**depth - 1) if 0 < depth < 8 else grey}
    if colour_type == _PNG_RGB and len(data) == 6:
        return {"transparency": tuple(data[0::2] if depth == 16 else data[1::2])}
    return {}


def _split_jpeg(content: bytes) -> tuple[bytes, Info]:
    """The pictures after the first in an MPO file are announced by a segment, so they go unseen too."""
    pixels = io.BytesIO()
    pixels.write(content[:2])
    info: Info = {}
    end = 2
    for _ in checked(itertools.count()):
        segment = _JPEG_SEGMENT.search(content, end, end + _MOST_STRAY_BYTES)
        if not segment:
            break
        (marker,) = segment[1]
        if marker == _JPEG_START_OF_SCAN:
            pixels.write(memoryview(content)[segment.start() :])
            break
        end = segment.end() + max(0, int.from_bytes(segment[2]) - 2)
        data = content[segment.end() : end]
        if marker not in _JPEG_METADATA or _names_the_colour_space(marker, data):
            pixels.write(content[segment.start() : end])
        for key, name in _JPEG_ORIENTATION_SEGMENTS.items():
            if data.startswith(name):
                info.setdefault(key, data.removeprefix(name))
    return pixels.getvalue(), info


def _names_the_colour_space(marker: int, data: bytes) -> bool:
    if marker not in _JPEG_COLOUR_SEGMENTS:
        return False
    name, least_size = _JPEG_COLOUR_SEGMENTS[marker]
    return data.startswith(name) and len(data) >= least_size
