import base64
import io

import numpy as np
import soundfile
from PIL import Image


def picture(seed, size=(90, 70)):
    """Smooth random colours, unlike any rotation or mirror of itself."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def clip(seed, seconds=1.0, rate=16000):
    """A part with gliding tones, well below half of any rate in use, over faint noise."""
    rng, time = np.random.default_rng(seed), np.arange(int(seconds * rate)) / rate
    tones = sum(np.sin(6.28 * pitch * (time + np.sin(time * 5) / 50)) for pitch in rng.uniform(200, 2500, 5))
    return {"type": "audio", "audio": ((tones / 8 + rng.normal(size=len(time)) / 200).astype(np.float32), rate)}


def recorded(samples, rate, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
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
