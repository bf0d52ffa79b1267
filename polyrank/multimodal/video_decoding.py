"""Reads chosen frames of a video file or array, one at a time, upright and in RGB.

PyAV is imported where it is used, so a model without video runs without it.
"""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polyrank.cancellation import checked, checkpoint
from polyrank.errors import RequestError

MAX_FRAME_PIXELS = 4096 * 2304
MAX_FRAMES = 120_000
MAX_SECONDS = 3600
MAX_DECODED_PIXELS = 20_000_000_000  # over all frames: bounds the time to decode a small file of blank ones

_MAX_PACKETS = 4 * MAX_FRAMES  # of all tracks
_SLACK_SECONDS = 0.5
# FFmpeg also knows playlists, which name other files and URLs. None of these formats makes it open anything else.
_FORMATS = "mov,matroska,avi"
_DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg")

Frame = NDArray[np.uint8]  # [height, width, RGB]


@dataclass(frozen=True)
class Video:
    """A video that has been measured, but whose frames are not decoded yet."""

    frame_count: int
    fps: float
    height: int
    width: int
    read: Callable[[Sequence[int]], Iterator[Frame]]  # yields the frames with these indices, which must not fall


class FewerFramesError(RequestError):
    """A file shows fewer frames than it stores, as some only serve to predict others."""

    def __init__(self, shown: int) -> None:
        super().__init__(f"only {shown} of its frames can be decoded")
        self.shown = shown


def _check_limits(frames: int, height: int, width: int, seconds: float) -> None:
    if height * width > MAX_FRAME_PIXELS:
        raise RequestError(f"its frames are {width} x {height}; the limit is {MAX_FRAME_PIXELS:,} pixels")
    if frames > MAX_FRAMES or seconds > MAX_SECONDS:
        raise RequestError(f"it is longer than the limits of {MAX_SECONDS:,} seconds and {MAX_FRAMES:,} frames")
    _check_decoded_pixels(frames * height * width)


def _check_decoded_pixels(pixels: int) -> None:
    if pixels > MAX_DECODED_PIXELS:
        raise RequestError(f"its frames together have more than the limit of {MAX_DECODED_PIXELS:,} pixels")


@contextmanager
def _opened(content: bytes) -> Iterator[tuple[Any, Any]]:
    """Opens a file and its first video track, and turns FFmpeg's errors into refusals."""
    import av

    # Given any codec, FFmpeg would probe by decoding frames of every track at once, however many the file has.
    allowed = {"format_whitelist": _FORMATS, "codec_whitelist": "none"}
    try:
        with av.open(io.BytesIO(content), "r", container_options=allowed, metadata_errors="ignore") as file:
            cover = av.stream.Disposition.attached_pic
            track = next((track for track in file.streams.video if not track.disposition & cover), None)
            if track is None:
                raise RequestError("it has no video track")
            decoder = track.codec_context
            if decoder is None or decoder.name not in _DECODERS:
                raise RequestError("its codec is not H.264, H.265, VP8, VP9, AV1, MPEG-4 or Motion JPEG")
            decoder.options = {
                "max_pixels": str(MAX_FRAME_PIXELS * 5 // 4),  # a decoder counts the padding of its rows too
                # Or H.264's decoder guesses how far frames are reordered, and drops one for each wrong guess.
                "strict": "strict" if decoder.name == "h264" else "normal",
            }
            decoder.thread_count = 1  # each thread would hold frames of its own, and take a core from the engine
            yield file, track
    except (av.FFmpegError, OSError) as error:
        raise RequestError(f"it is not a whole MP4, MOV, WebM, Matroska or AVI file: {error.strerror}") from error


def _frame_rate(stated: float, frames: int, span: float) -> float:
    """Returns the header's rate if it fits the `span` in seconds from first to last frame, and else the average rate.

    A recorder with a variable rate may state its highest.
    """
    if stated and (not span or abs((frames - 1) / stated - span) <= _slack(stated)):
        return stated
    if not span:
        raise RequestError("it has no frame rate")
    return (frames - 1) / span


def _slack(fps: float) -> float:
    """By how many seconds two measures of a video's length may differ."""
    return max(_SLACK_SECONDS, 2 / fps)


def _measure(content: bytes) -> tuple[int, float]:
    """Returns a file's number of frames and their rate, from its packets and without decoding them.

    The header is not enough: WebM's has no count, and any header may be wrong.
    """
    import av

    with _opened(content) as (file, track):
        size = track.codec_context.height, track.codec_context.width  # 0 if only the frames themselves tell
        _check_limits(0, *size, seconds=0)
        times = []  # of the frames, in their track's time base
        ends: Counter[int] = Counter()  # of each track, in its own time base
        for number, packet in enumerate(checked(file.demux())):
            if packet.is_corrupt:
                raise RequestError("the file is truncated or damaged")
            if number > _MAX_PACKETS:
                raise RequestError(f"its tracks have more than the limit of {_MAX_PACKETS:,} packets")
            index = packet.stream.index
            time = (packet.dts or 0) if packet.pts is None else packet.pts
            ends[index] = max(ends[index], time + (packet.duration or 0))
            if index == track.index and packet.size and not packet.is_discard:
                times.append(time)
                _check_limits(len(times), *size, seconds=0)
        frames = len(times)
        if not frames:
            raise RequestError("it has no frames")
        span = float((max(times) - min(times)) * track.time_base)
        fps = _frame_rate(float(track.average_rate or 0), frames, span)
        _check_limits(frames, *size, seconds=frames / fps)
        last = max(end * file.streams[index].time_base for index, end in ends.items())
        if last < (file.duration or 0) / av.time_base - _slack(fps):
            raise RequestError("the file is truncated")
        return frames, fps


def _decoded(content: bytes, indices: Sequence[int]) -> Iterator[Frame]:
    """Decodes a file up to the last of `indices`, and converts only those frames. All get the size of the first."""
    wanted = Counter(indices)
    shown = 0
    pixels = 0
    with _opened(content) as (file, track):
        for frame in file.decode(track):
            checkpoint()
            if not shown:
                size = {"height": frame.height, "width": frame.width}
                quarter_turns = round(frame.rotation / 90)
            _check_limits(shown, frame.height, frame.width, seconds=0)
            pixels += frame.height * frame.width
            _check_decoded_pixels(pixels)
            if shown in wanted:
                upright = np.rot90(frame.to_ndarray(format="rgb24", **size), quarter_turns)
                yield from [upright] * wanted.pop(shown)
            if not wanted:
                return
            shown += 1
    raise FewerFramesError(shown)


def _from_array(frames: NDArray[Any], fps: float) -> Video:
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise RequestError(f"its frames are {frames.dtype} {frames.shape}, not uint8 [frames, height, width, 3]")
    if not 0 < fps < np.inf:
        raise RequestError(f"its rate is {fps} frames a second")
    count, height, width, _ = frames.shape
    _check_limits(count, height, width, count / fps)
    return Video(count, float(fps), height, width, read=lambda indices: (frames[index] for index in indices))


def open_video(content: bytes | tuple[NDArray[Any], float]) -> Video:
    """Measures a file, or an array of frames with their rate, and refuses one that is past the limits."""
    if not isinstance(content, bytes):
        return _from_array(*content)
    count, fps = _measure(content)
    (first,) = _decoded(content, [0])
    height, width, _ = first.shape
    _check_limits(count, height, width, count / fps)
    return Video(count, fps, height, width, read=partial(_decoded, content))
