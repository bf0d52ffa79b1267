"""Decodes an audio file or an array of samples to one channel at the model's sample rate.

libsndfile reads WAV and Ogg Vorbis, which FFmpeg would shorten by a few milliseconds. FFmpeg (through PyAV) reads the
rest. They are imported where they are used, so a model without audio runs without them.
"""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polyrank.cancellation import checked, checkpoint
from polyrank.errors import RequestError
from polyrank.multimodal import audio_containers, memory
from polyrank.multimodal.audio_tags import without_leading_tags, without_trailing_tags

if TYPE_CHECKING:
    import av

MAX_SECONDS = 1800
MAX_SAMPLES = MAX_SECONDS * 48_000 * 2  # over all channels: bounds the time to decode a small file of silence
RATES = range(1000, 768_001)

_BLOCK_SAMPLES = 1 << 18
_SAMPLE_BYTES = 48  # with what a processor needs for its spectrogram
_MP3_SLACK_SECONDS = 0.3
_LOUDEST = 1e6  # full scale is 1

# How each container starts, under FFmpeg's name for it. FFmpeg also knows playlists, which name other files and URLs.
# None of these containers makes it open anything else.
_SIGNATURES = {
    "wav": rb"(RIFF|RIFX|RF64)....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mov": rb"....ftyp",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "aac": rb"\xff[\xf0\xf1\xf8\xf9]",
    "mp3": rb"\xff[\xe2-\xff]",
}
_OGG_VORBIS = re.compile(rb"OggS.{24}\x01vorbis", re.DOTALL)
_CODECS = re.compile(r"aac|alac|amr_[nw]b|flac|mp[23]|opus|vorbis|pcm_[suf]\d+([lb]e)?")
_NOT_AUDIO = "it is not a whole WAV, FLAC, MP3, AAC, Ogg, M4A or WebM file"

Samples = NDArray[np.float32]


class _Block(NamedTuple):
    samples: Samples  # [frames, channels]
    rate: int


def _within_limits(blocks: Iterable[_Block], wanted_rate: int) -> Iterator[_Block]:
    """Passes blocks on, and reserves memory for them as they come, since no header's length is trusted."""
    seconds = 0.0
    samples = 0
    reserved = 0
    for block in blocks:
        checkpoint()
        if block.rate not in RATES:
            raise RequestError(f"its rate is {block.rate} Hz; the limits are {RATES[0]:,} and {RATES[-1]:,}")
        seconds += len(block.samples) / block.rate
        samples += block.samples.size
        if round(seconds, 6) > MAX_SECONDS or samples > MAX_SAMPLES:
            raise RequestError(f"it is longer than the limits of {MAX_SECONDS:,} seconds and {MAX_SAMPLES:,} samples")
        needed = round(_SAMPLE_BYTES * seconds * wanted_rate)
        if needed > reserved:
            reserved = needed * 3 // 2
            memory.reserve(reserved)
        if not (np.abs(block.samples) <= _LOUDEST).all():
            raise RequestError("it has samples that are not finite, or far beyond full scale")
        yield block


def _mono(blocks: Iterable[_Block], wanted_rate: int) -> Samples:
    """Mixes blocks down to one channel and resamples them, one at a time. Only the result is ever whole in memory."""
    import soxr

    chunks = [np.zeros(0, np.float32)]
    for rate, run in itertools.groupby(_within_limits(blocks, wanted_rate), key=lambda block: block.rate):
        mixed = (block.samples.mean(1) for block in run)
        if rate == wanted_rate:
            chunks += mixed
        else:
            resampler = soxr.ResampleStream(rate, wanted_rate, 1)
            chunks += map(resampler.resample_chunk, mixed)
            chunks.append(resampler.resample_chunk(chunks[0], last=True))
    return np.concatenate(chunks)


def _libsndfile_blocks(content: bytes) -> Iterator[_Block]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            while len(samples := file.read(_BLOCK_SAMPLES // file.channels, "float32", always_2d=True)):
                yield _Block(samples, file.samplerate)
    except soundfile.LibsndfileError as error:
        raise RequestError(f"{_NOT_AUDIO}: {error.error_string}") from error


def _frames(file: Any, track: Any) -> Iterator["av.AudioFrame"]:
    import av

    for packet in checked(file.demux()):
        if packet.stream.index != track.index:
            continue
        if packet.is_corrupt:
            raise RequestError(audio_containers.TRUNCATED)
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # MP3 has no container, so a tag or stray bytes between its frames come as a packet. Players skip those.
            if file.format.name != "mp3":
                raise


def _block_of(frame: "av.AudioFrame") -> _Block:
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    samples = values.astype(np.float32)
    if values.dtype.kind != "f":
        samples /= 2 ** (frame.format.bits - 1)
    if values.dtype.kind == "u":
        samples -= 1
    return _Block(samples, frame.sample_rate)


def _joined(frames: Iterable["av.AudioFrame"]) -> Iterator[_Block]:
    """Gathers a codec's frames, which may last only milliseconds, into blocks."""
    import av

    for _, run in itertools.groupby(frames, key=lambda frame: (frame.sample_rate, frame.layout, frame.format.name)):
        queue = av.AudioFifo()
        for frame in run:
            frame.pts = None  # or the queue refuses a gap in the times
            queue.write(frame)
            if queue.samples * frame.layout.nb_channels >= _BLOCK_SAMPLES and (gathered := queue.read()):
                yield _block_of(gathered)
        if gathered := queue.read():
            yield _block_of(gathered)


def _least_seconds(container: str, track: Any) -> float:
    """Returns how long a file says it is, for the formats in which nothing else shows that one is cut off."""
    stated = float((track.duration or 0) * (track.time_base or 0))
    if container == "mp3" and track.start_time:  # the header that states the length also sets the start time
        return stated - _MP3_SLACK_SECONDS
    return stated if container == "flac" else 0


def _ffmpeg_blocks(content: bytes, container: str | None) -> Iterator[_Block]:
    """Decodes a file's first audio track. A file of no known `container` may still be an MP3 after stray bytes."""
    import av

    # Given any codec, FFmpeg would probe by decoding frames of every track at once, however many the file has.
    allowed = {"format_whitelist": container or "mp3", "codec_whitelist": "none", "protocol_whitelist": "none"}
    try:
        with av.open(io.BytesIO(content), "r", container, container_options=allowed, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise RequestError("it has no audio track")
            track = file.streams.audio[0]
            if track.codec_context is None or not _CODECS.fullmatch(track.codec_context.codec.canonical_name):
                raise RequestError("its codec is not AAC, ALAC, AMR, FLAC, MP3, Opus, Vorbis or PCM")
            track.codec_context.thread_count = 1  # more would take cores from the engine
            seconds = 0.0
            for block in _joined(_frames(file, track)):
                yield block
                seconds += len(block.samples) / block.rate
            if seconds + 1e-6 < _least_seconds(file.format.name, track):
                raise RequestError(audio_containers.TRUNCATED)
    except (av.FFmpegError, OSError) as error:
        raise RequestError(f"{_NOT_AUDIO}: {error.strerror}") from error


def _blocks(content: bytes) -> Iterator[_Block]:
    content = without_leading_tags(content)
    container = next((name for name, start in _SIGNATURES.items() if re.match(start, content, re.DOTALL)), None)
    match container:
        case "wav":
            yield from _libsndfile_blocks(audio_containers.plain_wav(content))
        case "ogg":
            for link in audio_containers.ogg_links(without_trailing_tags(content)):
                checkpoint()
                yield from _libsndfile_blocks(link) if _OGG_VORBIS.match(link) else _ffmpeg_blocks(link, container)
        case "mov":
            audio_containers.check_mp4(content)
            yield from _ffmpeg_blocks(content, container)
        case "matroska":
            audio_containers.check_webm(content)
            yield from _ffmpeg_blocks(content, container)
        case _:
            yield from _ffmpeg_blocks(without_trailing_tags(content), container)


def decode(content: bytes, rate: int) -> Samples:
    return _mono(_blocks(content), rate)


def convert(samples: NDArray[np.floating], rate: int, wanted_rate: int) -> Samples:
    """Converts samples to mono at `wanted_rate`. They are [frames] or [frames, channels], with full scale at 1."""
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or (samples.ndim == 2 and samples.shape[1] > 8):
        raise RequestError(
            f"its samples are {samples.dtype} {samples.shape}, not floats [frames] or [frames, channels]"
        )
    columns = samples.reshape(len(samples), -1) if samples.size else np.zeros((0, 1))
    starts = range(0, len(columns), _BLOCK_SAMPLES)
    blocks = (_Block(columns[at : at + _BLOCK_SAMPLES].astype(np.float32), rate) for at in starts)
    return _mono(blocks, wanted_rate)
