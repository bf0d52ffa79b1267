"""Audio files, as users have them."""

import base64
import io
import re

import numpy as np
import pytest
import soundfile

from polyrank import RequestError
from polyrank.multimodal import audio_decoding
from tests.support.engines import checked_engine, greedy
from tests.support.media import ROOMY
from tests.support.pictures import clip, memo, recorded, says
from tests.support.serving import serving

SAMPLES = clip(1, 1.5)["audio"][0]
WAV = recorded(SAMPLES, 16000, subtype="FLOAT")


def tone(rate, seconds=3.0):
    time = np.arange(int(seconds * rate)) / rate
    return (np.sin(2 * np.pi * (300 * time + 100 * time**2)) * np.sin(np.pi * time / seconds) / 2).astype(np.float32)


def input_audio(content, **fields):
    return {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(content).decode(), "format": "wav"} | fields,
    }


@pytest.fixture(scope="module")
def engine(families):
    with checked_engine(families("phi4mm"), [], limit_mm_per_prompt={"audio": 2}, max_model_len=99, **ROOMY) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine) as client:
        yield client


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "error"),
    [
        ("WAV", "PCM_16", 16000, 1e-4),
        ("WAV", "PCM_24", 96000, 1e-4),
        ("WAV", "FLOAT", 11025, 1e-4),
        ("WAV", "PCM_U8", 22050, 1e-2),
        ("WAV", "ULAW", 8000, 2e-2),
        ("FLAC", "PCM_16", 44100, 1e-4),
        ("MP3", None, 44100, 3e-2),
        ("OGG", "VORBIS", 32000, 3e-2),
        ("OGG", "OPUS", 48000, 3e-2),
    ],
)
def test_any_format_rate_and_channels_give_the_same_audio(kind, subtype, rate, error, channels):
    """`error` is what the format itself loses."""
    samples = tone(rate) if channels == 1 else np.stack([1.5 * tone(rate), 0.5 * tone(rate)], axis=1)
    heard = audio_decoding.decode(recorded(samples, rate, kind, subtype), 16000)
    assert len(heard) == 48000
    assert np.sqrt(np.mean((heard - tone(16000)) ** 2)) < error
    assert np.abs(audio_decoding.convert(samples, rate, 16000) - tone(16000)).max() < 1e-4


def test_a_wav_that_was_written_to_a_pipe():
    at = WAV.index(b"data") + 4
    piped = WAV[:4] + b"\xff" * 4 + WAV[8:at] + b"\xff" * 4 + WAV[at + 4 :]
    assert np.array_equal(audio_decoding.decode(piped, 16000), SAMPLES)


@pytest.mark.parametrize("mode", ["CONSTANT", "VARIABLE"])
@pytest.mark.parametrize("quiet_first", [True, False])
def test_an_mp3_without_a_length_header(mode, quiet_first):
    """As a streaming encoder writes it. A guess from the first frame is far too long or too short."""
    parts = [np.zeros(44100), np.random.default_rng(0).uniform(-0.5, 0.5, 3 * 44100)]
    file = io.BytesIO()
    samples = np.concatenate(parts if quiet_first else [parts[1][:44100], np.zeros(3 * 44100)])
    soundfile.write(file, samples, 44100, format="MP3", bitrate_mode=mode, compression_level=0.5)
    content = file.getvalue()
    headless = content[content.index(content[:2], content.index(b"LAME") + 36) :]
    assert b"Xing" not in headless[:99]
    assert len(audio_decoding.decode(headless, 16000)) == pytest.approx(4 * 16000, rel=0.03)


def test_an_mp3_with_tags_and_one_that_was_joined_from_two():
    content = recorded(tone(44100), 44100, "MP3")
    title = b"TIT2\0\0\0\6\0\0\0caf\xe9!"
    tagged = b"ID3\3\0\0\0\1\0\0" + title.ljust(1 << 14, b"\0") + content + b"TAG" + b"caf\xe9".ljust(125, b"\0")
    assert np.array_equal(audio_decoding.decode(tagged, 16000), audio_decoding.decode(content, 16000))
    assert len(audio_decoding.decode(content * 2, 16000)) == pytest.approx(2 * 48000, rel=0.03)


def test_every_kind_of_part_gives_the_oracle_s_answer(engine, families):
    phi, url = families("phi4mm"), f"data:audio/wav;base64,{base64.b64encode(WAV).decode()}"
    tokens, inputs = phi.inputs(says(clip(1, 1.5), "?"))
    stereo = recorded(np.stack([2 * SAMPLES, 0 * SAMPLES], axis=1), 16000, subtype="FLOAT")
    parts = [input_audio(WAV), {"type": "audio_url", "audio_url": {"url": url}}, {"type": "audio", "audio": WAV}]
    before = engine.stats().processor_runs
    for result in engine.batch([greedy(says(part, "?")) for part in [*parts, input_audio(stereo)]]):
        assert result.prompt_token_ids == tokens
        phi.check(result, "speech", inputs)
    assert engine.stats().processor_runs == before + 2  # the same file, however it comes


@pytest.mark.parametrize(("hint", "container", "codec"), [("m4a", "ipod", "aac"), ("webm", "webm", "libopus")])
def test_a_voice_memo_in_chat_and_for_transcription(http, hint, container, codec):
    """vllm#16335"""
    content = memo(SAMPLES, 16000, container, codec)
    as_wav = recorded(audio_decoding.decode(content, 16000), 16000, subtype="FLOAT")
    options = {"max_tokens": 2, "temperature": 0, "logprobs": True}
    own, expected = (
        http.post("/v1/chat/completions", json={"messages": says(part), **options}).json()["choices"][0]["logprobs"]
        for part in (input_audio(content, format=hint), input_audio(as_wav))
    )
    for token, other in zip(own["content"], expected["content"], strict=True):
        assert token["logprob"] == pytest.approx(other["logprob"], abs=1e-4)
    reply = http.post("/v1/audio/transcriptions", files={"file": (f"memo.{hint}", content)}, data={"max_tokens": 1})
    assert reply.json()["usage"]["seconds"] == 2


def test_the_same_samples_at_another_rate_are_another_clip(engine):
    parts = [{"type": "audio", "audio": (SAMPLES, rate)} for rate in (16000, 8000)]
    assert [engine.chat(says(part), max_tokens=1).prompt_token_ids.count(259) for part in parts] == [19, 38]


def half(kind):
    content = recorded(clip(2, 4)["audio"][0], 16000, kind)
    return input_audio(content[: len(content) // 2])


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        *(([half(kind)], "truncated|not a whole") for kind in ("WAV", "FLAC", "MP3", "OGG")),
        ([input_audio(b"")], "not a whole WAV"),
        ([input_audio(recorded(SAMPLES, 16000, "AIFF"))], "not a whole WAV, FLAC"),
        ([input_audio(recorded(SAMPLES[:0], 16000))], "shorter than 25 ms"),
        ([input_audio(recorded(SAMPLES[:399], 16000))], "shorter than 25 ms"),
        ([input_audio(recorded(SAMPLES, 10))], "its rate is 10 Hz"),
        ([input_audio(recorded(np.zeros(1801_000, np.int16), 1000, "FLAC"))], "1,800 seconds"),
        ([input_audio(recorded(np.zeros(9 * 16000), 16000))], "there is room for"),
        ([input_audio(recorded(SAMPLES + np.nan, 16000, subtype="FLOAT"))], "not finite"),
        ([input_audio(WAV, format="pcm16")], "`format` must be one of"),
        ([input_audio(WAV, data="@@")], "base64"),
        ([input_audio(WAV, rate=8000)], "must hold `data`"),
        ([{"type": "audio_url", "audio_url": {"url": 3}}], "must hold a URL"),
        ([input_audio(WAV)] * 3, "one too many: --limit-mm-per-prompt allows 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_clip_gets_a_400_that_names_it(http, parts, cause):
    reply = http.post("/v1/chat/completions", json={"messages": says("Hear:", *parts), "max_tokens": 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, f"messages.0.content.{len(parts)}")
    assert re.search(rf"The audio at messages\.0\.content\.{len(parts)} .*({cause})", reply.json()["error"]["message"])


@pytest.mark.parametrize("samples", [np.zeros(800, np.int16), np.zeros((2, 800)), np.zeros((1, 800, 1))])
def test_an_array_must_be_floats_with_time_first(engine, samples):
    with pytest.raises(RequestError, match=r"not floats \[frames\]"):
        engine.chat(says({"type": "audio", "audio": (samples, 16000)}))
