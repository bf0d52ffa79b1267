import base64
import io

import numpy as np
from PIL import Image


def picture(seed, size=(90, 70)):
    """Smooth random colours, unlike any rotation or mirror of itself."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def says(*items):
    """A user's message of texts, PIL images, encoded images (sent as data URLs) and ready-made parts."""

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        if isinstance(item, bytes):
            return {"type": "image_url", "image_url": {"url": data_url(item)}}
        return item if isinstance(item, dict) else {"type": "image", "image": item}

    return [{"role": "user", "content": [part(item) for item in items]}]
