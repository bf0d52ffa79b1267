"""Decodes a file or a PIL image to the pixels that an image viewer would show."""

import hashlib
import io
from concurrent.futures import CancelledError

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from polyrank.cancellation import checkpoint
from polyrank.errors import RequestError
from polyrank.multimodal import memory

MAX_PIXELS = 64_000_000
MAX_SIDE = 32_768  # a resize's filter tables grow with the side, however thin the image
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # none of them starts another program
_STRIP_PIXELS = 1 << 14
_COMPOSITED_PIXELS = 1 << 20
_BYTES_PER_PIXEL = 16  # the most that decoding and a processor hold at once

# Pillow clears a new image's blocks while it holds the GIL. Blocks this large are mapped afresh, and need no clearing.
Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]  # what PILLOW_BLOCK_SIZE calls


def _check_size(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise RequestError(
            f"it is {image.width} x {image.height}; the limits are {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side"
        )


def _on_white(image: Image.Image) -> Image.Image:
    """It goes strip by strip, or it would need three more copies of the image."""
    result = Image.new("RGB", image.size, None)
    rows = max(1, _COMPOSITED_PIXELS // image.width)
    for top in range(0, image.height, rows):
        checkpoint()
        strip = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        result.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB"), (0, top))
    return result


def as_seen(content: bytes | Image.Image) -> Image.Image:
    """Returns the image in RGB, turned upright by its EXIF orientation, with any transparency on white."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS) if isinstance(content, bytes) else content
        _check_size(image)
        memory.reserve(_BYTES_PER_PIXEL * image.width * image.height)
        if isinstance(content, bytes):
            ImageOps.exif_transpose(image, in_place=True)
        else:
            image = ImageOps.exif_transpose(image)
        checkpoint()
        if image.mode.startswith("I;16"):  # Pillow's own conversion clips 16-bit grey at 255
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            return _on_white(image)
        return image if image.mode == "RGB" else image.convert("RGB")
    except (RequestError, CancelledError):
        raise
    except UnidentifiedImageError as error:
        raise RequestError(f"it is not an image in a known format ({', '.join(_FORMATS)})") from error
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise RequestError(f"the image cannot be decoded: {error}") from error


def fingerprint(image: Image.Image) -> bytes:
    """Hashes a PIL image. The pixels are read a strip at a time, so that no copy of the image is made."""
    _check_size(image)
    digest = hashlib.sha256()
    rows = max(1, _STRIP_PIXELS // image.width)
    try:
        for top in range(0, image.height, rows):
            digest.update(image.crop((0, top, image.width, min(top + rows, image.height))).tobytes())
    except (OSError, ValueError) as error:
        raise RequestError(f"the image cannot be decoded: {error}") from error
    colours = image.mode, image.getpalette("RGBA"), image.info.get("transparency")
    shape = image.size, image.getexif().get(ExifTags.Base.Orientation)
    return digest.digest() + hashlib.sha256(repr((colours, shape)).encode()).digest()
