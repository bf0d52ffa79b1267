import base64
import io
from fractions import Fraction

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


def video(seed, count=10, fps=4.0, size=(84, 56)):
    """A part whose frames all differ."""
    frames = [np.asarray(picture(1000 * seed + index, size)) for index in range(count)]
    return {"type": "video", "video": (np.stack(frames), fps)}


def filmed(frames, fps, container="mp4", codec="libx264rgb", pixels="rgb24", change=lambda packet: None, **options):
    """A video file, whose packets `change` may alter. The default codec loses nothing."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        track = output.add_stream(codec, rate=Fraction(fps), options=options or {"qp": "0"})
        track.height, track.width = frames[0].shape[:2]
        track.pix_fmt = pixels
        for frame in [*(av.VideoFrame.from_ndarray(frame, format="rgb24") for frame in frames), None]:
            for packet in track.encode(frame):
                change(packet)
                output.mux(packet)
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


def memo(samples, rate, container, codec, layout="mono", **options):
    """An audio file as FFmpeg writes it, with these options for its container. Each channel has the same samples."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        track = output.add_stream(codec, rate=rate, layout=layout)
        planes = np.tile(samples, (track.layout.nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=layout)
        frame.sample_rate = rate
        frame.pts = 0
        output.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()
