"""Image files whose pixels are whole are shown as a viewer shows them, whatever their metadata."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from polyrank import RequestError
from polyrank.multimodal.image_decoding import as_seen, fingerprint
from tests.support.pictures import encoded, picture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

X = picture(1, (40, 30))
PNG = encoded(X)
JPEG = encoded(X, "JPEG")
WHITE = (255, 255, 255)
UNREADABLE_EXIF = [b"Exif\0\0not a TIFF header", b"Exif\0\0II*\0", b"Exif\0\0MM\0*\xff\xff\xff\xff"]


def plainly(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def chunk(kind, data, checksum=None):
    checksum = zlib.crc32(kind + data) if checksum is None else checksum
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum)


def segment(marker, data):
    return bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data


def exif_turned(orientation=6):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_an_unreadable_exif_block(kind):
    """vllm#56527"""
    for exif in *UNREADABLE_EXIF, exif_turned(0), exif_turned(9):
        content = encoded(X, kind, exif=exif, dpi=(72, 72))
        assert np.array_equal(as_seen(content), plainly(encoded(X, kind)))
        assert np.array_equal(as_seen(Image.open(io.BytesIO(content))), as_seen(content))
        assert fingerprint(Image.open(io.BytesIO(content))) == fingerprint(as_seen(content))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_the_orientation_counts_beside_a_tag_of_the_wrong_type(kind):
    entries = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    content = encoded(X, kind, exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4))
    assert np.array_equal(as_seen(content), np.rot90(plainly(encoded(X, kind)), -1))


ODD_CHUNKS = {
    "a large profile": chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(2 << 20))),
    "a profile's compression": chunk(b"iCCP", b"p\0\7data"),
    "a long text": chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2 << 20))),
    "a long XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(bytes(2 << 20))),
    "a wrong checksum": chunk(b"tEXt", b"Title\0x", checksum=1),
    "a text named as a setting": chunk(b"tEXt", b"transparency\0none") + chunk(b"tEXt", b"interlace\0no"),
    "EXIF that is not hexadecimal": chunk(b"tEXt", b"Raw profile type exif\0\nexif\n4\nnone"),
    "a short resolution": chunk(b"pHYs", b"\1"),
    "a short transparency": chunk(b"tRNS", b"\1"),
}


@pytest.mark.parametrize("name", ODD_CHUNKS)
def test_an_odd_png_chunk_before_or_after_the_pixels(name):
    for place in 33, -12:
        assert as_seen(PNG[:place] + ODD_CHUNKS[name] + PNG[place:]).tobytes() == X.tobytes()


@pytest.mark.parametrize(
    "record",
    [
        chunk(b"eXIf", exif_turned()[6:]),
        chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(b"\nexif\n32\n" + exif_turned().hex().encode())),
        chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>'),
    ],
    ids=["eXIf", "ImageMagick's text", "XMP"],
)
def test_each_place_of_a_png_s_orientation(record):
    content = PNG[:33] + ODD_CHUNKS["a long text"] + PNG[33:-12] + record + PNG[-12:]
    assert np.array_equal(as_seen(content), np.rot90(X, -1))


@pytest.mark.parametrize(
    "odd",
    [
        segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xE0, b"JFIF\0"),
        segment(0xEE, b"Adobe"),
        segment(0xED, b"Photoshop 3.0\x008BIM\4\4"),
        segment(0xE2, b"MPF\0II*\0\x08\0\0\0\0\0"),
        segment(0xFE, JPEG) + b"stray\xff\xff",
    ],
    ids=["profile", "JFIF", "Adobe", "Photoshop", "MPO", "stray bytes"],
)
def test_an_odd_jpeg_segment(odd):
    assert np.array_equal(as_seen(JPEG[:2] + odd + JPEG[2:]), plainly(JPEG))
    turned = JPEG[:2] + odd + segment(0xE1, exif_turned()) + JPEG[2:]
    assert np.array_equal(as_seen(turned), np.rot90(plainly(JPEG), -1))


def test_a_jpeg_keeps_its_colour_space_and_an_mpo_gives_its_first_picture():
    for content in (
        encoded(X, "JPEG", keep_rgb=True),
        encoded(X.convert("CMYK"), "JPEG", progressive=True),
        encoded(X, "MPO", save_all=True, append_images=[picture(2)]),
    ):
        assert np.array_equal(as_seen(content), plainly(content))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_bytes_after_the_end_do_not_matter_but_missing_pixels_do(kind):
    content = encoded(X, kind)
    assert np.array_equal(as_seen(content + b"\xff\xd8trailing" * 9), plainly(content))
    for kept in 20, len(content) // 2, len(content) - 60:
        with pytest.raises(RequestError, match=r"not a whole image|cannot be decoded"):
            as_seen(content[:kept])


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent", "other"),
    [
        (4, 0, "53", "0005", (51, 51, 51)),
        (8, 0, "0533", "0005", (51, 51, 51)),
        (16, 0, "12343333", "1234", (51, 51, 51)),
        (8, 2, "010203 040506", "000100020003", (4, 5, 6)),
        (16, 2, "01ff02ff03ff 040005000600", "01ff02ff03ff", (4, 5, 6)),
        (8, 3, "0001", "00", (4, 5, 6)),
    ],
)
def test_a_transparent_colour_at_each_depth(depth, colour_type, row, transparent, other):
    chunks = [
        chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0)),
        chunk(b"PLTE", bytes(range(1, 7))) if colour_type == 3 else b"",
        chunk(b"tRNS", bytes.fromhex(transparent)),
        chunk(b"IDAT", zlib.compress(b"\0" + bytes.fromhex(row))),
    ]
    seen = as_seen(PNG[:8] + b"".join(chunks) + PNG[-12:])
    assert [seen.getpixel((0, 0)), seen.getpixel((1, 0))] == [WHITE, other]


@pytest.mark.parametrize(("dtype", "white"), [(">u2", 65535), ("i4", 255), ("i4", 65535), ("f4", 1), ("f4", 255)])
def test_grey_of_more_than_8_bits(dtype, white):
    grey = X.convert("L")
    deep = Image.fromarray((np.asarray(grey, float) * white / 255).astype(dtype))
    assert as_seen(encoded(deep, "TIFF")).tobytes() == grey.convert("RGB").tobytes()


def test_a_tiff_is_turned_once_and_a_caller_s_image_is_left_alone():
    assert np.array_equal(as_seen(encoded(X, "TIFF", exif=exif_turned())), np.rot90(X, -1))
    own = Image.open(io.BytesIO(encoded(X, exif=exif_turned())))
    assert as_seen(own).size == as_seen(own).size == own.size[::-1]


def test_an_avif_keeps_its_orientation_without_its_exif():
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "Camera"})
    content = encoded(X, "AVIF", exif=exif.tobytes())
    assert b"MM\0*" in content
    assert np.array_equal(as_seen(content.replace(b"MM\0*", b"????")), np.rot90(plainly(content), -1))
