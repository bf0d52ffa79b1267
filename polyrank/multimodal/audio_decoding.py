"""Decodes an audio file or an array of samples to one channel at the model's sample rate.

The audio libraries are imported where they are used, so a model without audio runs without them.
"""

import io
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from polyrank.cancellation import checkpoint
from polyrank.errors import RequestError
from polyrank.multimodal import memory

if TYPE_CHECKING:
    import soundfile

MAX_SECONDS = 1800
MAX_SAMPLES = MAX_SECONDS * 48_000 * 2  # over all channels: bounds the time to decode a small file of silence
RATES = range(1000, 768_001)

_FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "OGG")
_BLOCK_SAMPLES = 1 << 18
_SAMPLE_BYTES = 48  # with what a processor needs for its spectrogram
_MP3_SLACK_SECONDS = 0.3
_LOUDEST = 1e6  # full scale is 1
# libsndfile decodes what there is of a truncated file, and reports the truncation only in its log.
_SHORT_WAV = re.compile(r"^data : (\d+) \(should be", re.MULTILINE)
_SHORT_OGG = re.compile("Junk after the last page|File ended unexpectedly")  # the words vary with its version
_UNKNOWN_WAV_SIZE = 0x7FFF0000  # programs that write to a pipe claim this size or more

Samples = NDArray[np.float32]


def _mono(blocks: Iterable[Samples], rate: int, wanted_rate: int) -> Samples:
    """Mixes blocks of [frames, channels] down to one channel and resamples them, one block at a time.

    Only the result is ever whole in memory.
    """
    import soxr

    if rate not in RATES:
        raise RequestError(f"its rate is {rate} Hz; the limits are {RATES[0]:,} and {RATES[-1]:,}")
    resampler = soxr.ResampleStream(rate, wanted_rate, 1) if rate != wanted_rate else None
    frames = 0
    chunks = [np.zeros(0, np.float32)]
    reserved = 0
    for block in blocks:
        checkpoint()
        frames += len(block)
        if frames > MAX_SECONDS * rate or frames * block.shape[1] > MAX_SAMPLES:
            raise RequestError(f"it is longer than the limits of {MAX_SECONDS:,} seconds and {MAX_SAMPLES:,} samples")
        needed = _SAMPLE_BYTES * frames * wanted_rate // rate
        if needed > reserved:  # no header's length is trusted
            reserved = needed * 3 // 2
            memory.reserve(reserved)
        if not (np.abs(block) <= _LOUDEST).all():
            raise RequestError("it has samples that are not finite, or far beyond full scale")
        chunks.append(resampler.resample_chunk(block.mean(1)) if resampler else block.mean(1))
    if resampler:
        chunks.append(resampler.resample_chunk(chunks[0], last=True))
    return np.concatenate(chunks)


def _blocks(file: "soundfile.SoundFile") -> Iterator[Samples]:
    while True:
        block = file.read(_BLOCK_SAMPLES // file.channels, "float32", always_2d=True)
        if not len(block):
            break
        yield block
    claimed = _SHORT_WAV.search(file.extra_info)
    if (claimed and int(claimed[1]) < _UNKNOWN_WAV_SIZE) or _SHORT_OGG.search(file.extra_info):
        raise RequestError("the file is truncated")


def _mp3_blocks(content: bytes, rate: int) -> Iterator[Samples]:
    """Decodes an MP3 file with PyAV.

    Where a file does not state its length, libsndfile would guess one and silently stop there.
    """
    import av

    with av.open(io.BytesIO(content), "r", format="mp3", metadata_errors="ignore") as file:
        stream = file.streams.audio[0]
        frames = 0
        for frame in file.decode(stream):
            if frame.sample_rate != rate:
                raise RequestError("its rate changes on the way")
            frames += frame.samples
            yield frame.to_ndarray().T.astype(np.float32, copy=False)
        # The header that states the length also sets the start time.
        stated = (stream.duration or 0) * (stream.time_base or 0) if stream.start_time else 0
        if frames / rate < stated - _MP3_SLACK_SECONDS:
            raise RequestError("the file is truncated")


def decode(content: bytes, rate: int) -> Samples:
    import av
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            if file.format == "MP3":
                return _mono(_mp3_blocks(content, file.samplerate), file.samplerate, rate)
            if file.format not in _FORMATS:
                raise RequestError(f"it is {file.format}, not WAV, FLAC, MP3 or Ogg")
            return _mono(_blocks(file), file.samplerate, rate)
    except soundfile.LibsndfileError as error:
        raise RequestError(f"it is not a whole WAV, FLAC, MP3 or Ogg file: {error.error_string}") from error
    except av.FFmpegError as error:
        raise RequestError(f"it is not a whole MP3 file: {error.strerror}") from error


def convert(samples: NDArray[np.floating], rate: int, wanted_rate: int) -> Samples:
    """Converts samples to mono at `wanted_rate`. They are [frames] or [frames, channels], with full scale at 1."""
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or (samples.ndim == 2 and samples.shape[1] > 8):
        raise RequestError(
            f"its samples are {samples.dtype} {samples.shape}, not floats [frames] or [frames, channels]"
        )
    columns = samples.reshape(len(samples), -1) if samples.size else np.zeros((0, 1))
    starts = range(0, len(columns), _BLOCK_SAMPLES)
    return _mono((columns[at : at + _BLOCK_SAMPLES].astype(np.float32) for at in starts), rate, wanted_rate)
