"""Audio files whose samples are whole are heard as a player plays them, and files that are cut off are refused."""

import functools
import struct
from concurrent.futures import CancelledError

import numpy as np
import pytest

from polyrank import RequestError
from polyrank.cancellation import Cancellation
from polyrank.multimodal import audio_decoding, memory
from tests.support.pictures import clip, filmed, memo, recorded

RATE = 16000
SAMPLES = clip(1, 2)["audio"][0]
WAV = recorded(SAMPLES, RATE)
DATA = WAV.index(b"data")
SIZE = 2 * len(SAMPLES)

FRAGMENTED = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000"}
MEMOS = {
    "M4A": ("ipod", "aac", {}),
    "lossless M4A": ("ipod", "alac", {}),
    "fragmented MP4": ("mp4", "aac", FRAGMENTED),
    "WebM": ("webm", "libopus", {}),
    "live WebM": ("webm", "libopus", {"live": "1"}),
    "PCM in Matroska": ("matroska", "pcm_u8", {}),
    "FLAC": ("flac", "flac", {}),
    "Opus": ("ogg", "libopus", {}),
    "MP3": ("mp3", "libmp3lame", {}),
    "AAC": ("adts", "aac", {}),
}

ID3V1 = b"TAG" + b"caf\xe9".ljust(125, b" ")
ID3V2 = b"ID3\3\0\0\0\0\2\0" + b"TIT2\0\0\0\6\0\0\0\xff\xfb\x90d!".ljust(256, b"\0")
APE = b"\3\0\0\0\0\0\0\0Title\0abc" + b"APETAGEX" + struct.pack("<IIII8x", 2000, 49, 1, 0)
LIST = b"LIST\x10\0\0\0INFOINAM\4\0\0\0abc\0"


@functools.cache
def file_of(name):
    if name in ("WAV", "OGG"):
        return recorded(SAMPLES, RATE, name)
    container, codec, options = MEMOS[name]
    return memo(SAMPLES, RATE, container, codec, **options)


def heard(content):
    return audio_decoding.decode(content, RATE)


@pytest.mark.parametrize("name", MEMOS)
def test_voice_memos(name):
    """vllm#16335. Some containers do not say how much silence the encoder put first."""
    samples = heard(file_of(name))
    assert 0 <= len(samples) - len(SAMPLES) < 0.15 * RATE
    delay = np.correlate(samples[:6000], SAMPLES[:4000]).argmax()
    assert np.sqrt(np.mean((samples[delay : delay + len(SAMPLES)] - SAMPLES) ** 2)) < 0.03


def test_eight_channels_are_mixed():
    assert np.abs(heard(memo(SAMPLES[:4096], RATE, "ipod", "alac", "7.1(wide)")) - SAMPLES[:4096]).max() < 1e-4


@pytest.mark.parametrize("name", ["WAV", "OGG", *MEMOS])
def test_tags_before_and_after(name):
    content = file_of(name)
    for tagged in ID3V2 * 2 + content, ID3V2 + bytes(9) + content, content + ID3V2, content + APE + ID3V1:
        assert np.array_equal(heard(tagged), heard(content))


@pytest.mark.parametrize("name", ["WAV", "OGG", *(name for name in MEMOS if name != "AAC")])
def test_a_file_that_is_cut_off_is_refused(name):
    """Bare AAC is not among them, since it states no length."""
    content = file_of(name)
    for kept in 30, len(content) // 3, len(content) * 4 // 5:
        for tag in b"", ID3V1:
            with pytest.raises(RequestError, match=r"truncated|not a whole|no audio"):
                heard(content[:kept] + tag)


def sized(file_size, data_size, after=b""):
    header = b"RIFF" + struct.pack("<I", file_size) + WAV[8 : DATA + 4] + struct.pack("<I", data_size)
    return header + WAV[-SIZE:] + after


ODD_WAVS = {
    "sizes of 0": sized(0, 0),
    "the header of an empty file": sized(36, 0),
    "unknown sizes, and a tag": sized(2**32 - 1, 2**32 - 1, ID3V1),
    "unknown sizes, and a chunk": sized(0x7FFFF024, 0x7FFFF000, LIST),
    "a gigabyte": sized(10**9 + 36, 10**9),
    "the file's size for both": sized(len(WAV), len(WAV)),
    "too many samples": sized(len(WAV) - 8, 2 * SIZE),
    "too few samples": sized(len(WAV) - 8, SIZE // 2),
    "too large a file": sized(2 * SIZE, SIZE),
    "too small a file": sized(100, SIZE),
    "a cut chunk after the samples": sized(len(WAV) + 16, SIZE, LIST[:-5]),
    "bytes after the file": WAV + b"\x7f" * 999,
    "a chunk without its padding": WAV[:DATA] + b"note\3\0\0\0abc" + WAV[DATA:],
    "a chunk of the wrong size": WAV[:DATA] + b"LIST\xff\xff\xff\0INFO" + WAV[DATA:],
    "peaks of the wrong size": WAV[:DATA] + b"PEAK\2\0\0\0ab" + WAV[DATA:],
    "a chunk that mentions data": WAV[:DATA] + b"note\x08\0\0\0metadata" + WAV[DATA:],
    "RF64": recorded(SAMPLES, RATE, "RF64"),
}


@pytest.mark.parametrize("name", ODD_WAVS)
def test_a_wav_with_an_odd_header(name):
    assert np.abs(heard(ODD_WAVS[name]) - SAMPLES).max() < 1e-4


def test_a_flac_of_unknown_length():
    """As an encoder writes it to a pipe."""
    content = bytearray(file_of("FLAC"))
    content[22:26] = bytes(4)
    assert np.array_equal(heard(bytes(content)), heard(file_of("FLAC")))


def test_chained_ogg_files_are_all_heard_even_at_different_rates():
    parts = [file_of("OGG"), file_of("Opus")]
    assert np.allclose(heard(ID3V1.join(parts)), np.concatenate([heard(part) for part in parts]), atol=1e-6)


def test_a_file_without_sound_or_in_another_codec_or_container(tmp_path):
    (tmp_path / "other.mp3").write_bytes(file_of("MP3"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{tmp_path}/other.mp3\n#EXT-X-ENDLIST\n"
    for content, cause in (
        (filmed(np.zeros((2, 16, 16, 3), np.uint8), 1), "no audio track"),
        (memo(SAMPLES[:4800], 48000, "matroska", "ac3"), "its codec is not"),
        (playlist.encode(), "not a whole"),
        (f"ffconcat version 1.0\nfile {tmp_path}/other.mp3\n".encode(), "not a whole"),
    ):
        with pytest.raises(RequestError, match=cause):
            heard(content)


def test_a_memo_is_within_the_limits_on_length_memory_and_cancellation(monkeypatch):
    content = file_of("live WebM")
    reserved = []
    monkeypatch.setattr(memory, "reserve", reserved.append)
    assert 48 * len(heard(content)) <= max(reserved)

    cancellation = Cancellation()
    cancellation.requested = True
    with cancellation.watching(), pytest.raises(CancelledError):
        heard(content)

    monkeypatch.setattr(audio_decoding, "MAX_SECONDS", 1)
    with pytest.raises(RequestError, match="longer than the limits"):
        heard(content)


@pytest.mark.parametrize("name", ["OGG", "Opus"])
def test_an_ogg_file_whose_last_page_is_not_marked(name):
    """As a recorder leaves it that is stopped between two pages."""
    content = file_of(name)
    start = heard(content[: content.rindex(b"OggS")])
    assert len(start) > RATE // 2
    assert np.allclose(start[:-999], heard(content)[: len(start) - 999], atol=1e-6)
