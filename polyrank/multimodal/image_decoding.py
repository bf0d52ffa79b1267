"""Decodes a file or a PIL image to the pixels that an image viewer would show."""

import hashlib
import io
from concurrent.futures import CancelledError

import numpy as np
from PIL import Image, UnidentifiedImageError

from polyrank.cancellation import checkpoint
from polyrank.errors import RequestError
from polyrank.multimodal import image_metadata, memory

MAX_PIXELS = 64_000_000
MAX_SIDE = 32_768  # a resize's filter tables grow with the side, however thin the image
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # none of them starts another program
_STRIP_PIXELS = 1 << 14
_COMPOSITED_PIXELS = 1 << 20
_BYTES_PER_PIXEL = 16  # the most that decoding and a processor hold at once
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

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


def _white_level(image: Image.Image) -> float:
    """Returns the value of white in a grey image of more than 8 bits. Only a 16-bit mode says what it is."""
    if image.mode.startswith("I;16"):
        return 65535
    _, brightest = image.getextrema()
    assert not isinstance(brightest, tuple)
    if image.mode == "F":
        return 1 if brightest < 2 else 255
    return next(level for level in (255, 65535, 2**31 - 1) if brightest <= level)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scales a grey image of more than 8 bits, which Pillow's own conversion would clip at 255."""
    white = _white_level(image)
    result = Image.new("L", image.size, None)
    rows = max(1, _COMPOSITED_PIXELS // image.width)
    for top in range(0, image.height, rows):
        checkpoint()
        values = np.asarray(image.crop((0, top, image.width, min(top + rows, image.height))))
        grey = np.nan_to_num(values / white * 255).clip(0, 255).round().astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        result.paste(Image.fromarray(grey), (0, top))
    return result


def _open(content: bytes) -> Image.Image:
    pixels, info = image_metadata.split(content)
    image = Image.open(io.BytesIO(pixels), formats=_FORMATS)
    image.info.update(info)
    return image


def as_seen(content: bytes | Image.Image) -> Image.Image:
    """Returns the image in RGB, turned upright by its EXIF orientation, with any transparency on white."""
    try:
        image = _open(content) if isinstance(content, bytes) else content
        _check_size(image)
        memory.reserve(_BYTES_PER_PIXEL * image.width * image.height)
        image.load()
        checkpoint()
        turn = _UPRIGHT.get(image_metadata.orientation(image))
        if image.mode.startswith(("I", "F")):
            image = _in_8_bits(image)
        if image.has_transparency_data:
            image = _on_white(image)
        elif image.mode != "RGB":
            image = image.convert("RGB")
        return image if turn is None else image.transpose(turn)
    except (RequestError, CancelledError):
        raise
    except UnidentifiedImageError as error:
        raise RequestError(f"it is not a whole image in a known format ({', '.join(_FORMATS)})") from error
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
    shape = image.size, image_metadata.orientation(image)
    return digest.digest() + hashlib.sha256(repr((colours, shape)).encode()).digest()
