"""Images: what is common to every family's processor."""

import hashlib
import io
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from polyrank.errors import RequestError
from polyrank.multimodal.modality import Modality, Processed

MAX_PIXELS = 64_000_000
MAX_SIDE = 32_768  # a resize's filter tables grow with the side, however thin the picture
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # none of them starts another program


def as_seen(content: bytes | Image.Image) -> Image.Image:
    """The picture as a viewer shows it: upright, on white, in RGB."""
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS) if isinstance(content, bytes) else content
        if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise RequestError(
                f"it is {image.width} x {image.height}; the limits are {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side"
            )
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Pillow's own conversion clips 16-bit grey at 255
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except RequestError:
        raise
    except UnidentifiedImageError as error:
        raise RequestError(f"it is not an image in a known format ({', '.join(_FORMATS)})") from error
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise RequestError(f"the image cannot be decoded: {error}") from error


class ImageModality(Modality):
    name = "image"
    part_types = ("image_url", "image")

    def source(self, part: Mapping[str, Any]) -> str | bytes | Image.Image:
        source = part.get(part["type"])
        if isinstance(source, Mapping):
            if source.get("detail") not in (None, "auto", "high") or source.keys() - {"url", "detail"}:
                raise RequestError("only `url` and a `detail` of auto or high are supported; see mm_processor_kwargs")
            source = source.get("url")
        if not isinstance(source, (str, bytes, Image.Image)):
            raise RequestError(f"`{part['type']}` must hold a URL")
        return source

    def fingerprint(self, content: bytes | Image.Image) -> bytes:
        if isinstance(content, bytes):
            return hashlib.sha256(content).digest()
        try:
            pixels = hashlib.sha256(content.tobytes()).digest()
        except (OSError, ValueError) as error:
            raise RequestError(f"the image cannot be decoded: {error}") from error
        colours = content.mode, content.getpalette("RGBA"), content.info.get("transparency")
        shape = content.size, content.getexif().get(ExifTags.Base.Orientation)
        return pixels + hashlib.sha256(repr((colours, shape)).encode()).digest()

    def process(self, content: bytes | Image.Image, settings: Mapping[str, Any]) -> Processed:
        image = as_seen(content)
        try:
            return self.process_image(image, settings)
        except ValueError as error:
            raise RequestError(f"the processor refused this {image.width} x {image.height} image: {error}") from error

    @abstractmethod
    def process_image(self, image: Image.Image, settings: Mapping[str, Any]) -> Processed:
        """The family's processor, on one RGB picture."""
