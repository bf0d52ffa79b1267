"""`/v1/audio/transcriptions`, through OpenAI's client."""

import base64
import json
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionTextDoneEvent, TranscriptionVerbose

from polyrank.core.results import Choice, Result
from polyrank.multimodal import speech
from polyrank.server.routes.transcriptions import Transcript
from tests.support.engines import checked_engine
from tests.support.media import ROOMY
from tests.support.pictures import clip, recorded, says
from tests.support.route_checks import check_route, openai_error
from tests.support.serving import serving

PATH = "/v1/audio/transcriptions"
PART = clip(1, 1.5)
FILE = "a.wav", recorded(*PART["audio"], subtype="FLOAT")
LETTERS = {"max_tokens": 4, "allowed_token_ids": list(b"abcdefghijklmnopqrstuvwxyz")}


@pytest.fixture(scope="module")
def phi(families):
    return families("phi4mm")


@pytest.fixture(scope="module")
def engine(phi):
    with checked_engine(phi, ["whole"], max_model_len=600, served_model_name=["base", "phi"], **ROOMY) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine) as client:
        yield client


@pytest.fixture(scope="module")
def transcribe(http):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)
    return lambda **fields: client.audio.transcriptions.create(**{"file": FILE, "extra_body": LETTERS} | fields)


@pytest.fixture
def results(engine, monkeypatch):
    seen, prepare_all = [], engine.prepare_all

    async def noting(requests):
        generations = await prepare_all(requests)
        seen.extend(generation.result for generation in generations)
        return generations

    monkeypatch.setattr(engine, "prepare_all", noting)
    return seen


def test_the_caller_s_adapter_acts_on_top_of_the_speech_adapter(transcribe, phi, results):
    reply = transcribe(model="whole", language="pt-BR", prompt="1", extra_body={"max_tokens": 4})
    instruction = "Transcribe the audio clip into text. The language is Portuguese."
    tokens, inputs = phi.inputs(says(PART, f"{instruction}\n\nContext, which is not part of the audio: 1"))
    (result,) = results
    assert result.prompt_token_ids == tokens
    answer = result.choices[0].token_ids
    assert answer == phi.logprobs(("speech", "whole"), tokens, answer, inputs).argmax(1).tolist()
    assert [adapter["name"] for adapter in reply.adapters] == ["audio", "whole"]
    assert (reply.text, reply.usage.seconds, reply.finish_reason) == (result.text.strip(), 2, "length")
    Transcription.model_validate(reply.to_dict())


def test_every_format_has_the_same_text(transcribe, http):
    text = transcribe(model="phi", response_format="text")
    verbose = TranscriptionVerbose.model_validate(transcribe(model="base", response_format="verbose_json").to_dict())
    url = f"data:audio/wav;base64,{base64.b64encode(FILE[1]).decode()}"
    assert len(text) == 4 and (verbose.text, verbose.duration) == (text, 1.5)
    assert http.post(PATH, json={"file_url": url} | LETTERS).json()["text"] == text
    stack = http.post(PATH, files={"file": FILE}, data={"adapters": '[{"name": "whole"}]', "max_tokens": 1}).json()
    assert [adapter["name"] for adapter in stack["adapters"]] == ["audio", "whole"]


def test_a_long_recording_is_streamed_clip_by_clip(transcribe, results, monkeypatch):
    monkeypatch.setattr(speech, "CLIP_SECONDS", 2)
    monkeypatch.setattr(speech, "_SEARCH_SECONDS", 1)
    *deltas, done = transcribe(model="base", file=("a.flac", recorded(*clip(2, 5)["audio"], "FLAC")), stream=True)
    TranscriptionTextDoneEvent.model_validate(done.to_dict())
    assert len(results) > 2
    assert "".join(event.delta for event in deltas) == done.text == " ".join(result.text for result in results)
    assert done.usage.input_tokens == sum(len(result.prompt_token_ids) for result in results)


def test_a_later_clip_waits_for_the_earlier_ones():
    results = [Result([0], (), [Choice(0)]) for _ in range(3)]
    writer = Transcript(SimpleNamespace(language="en"), "base", None, results, False, "id")

    def sent(clip, text, finish_reason=None):
        delta = Choice(0, text, finish_reason=finish_reason)
        results[clip].choices[0].extend(delta)
        events = writer.events(clip, delta)
        return events and json.loads(events.removeprefix(b"data: "))["delta"]

    assert [sent(2, " c"), sent(0, " a "), sent(1, "\n", "stop")] == [b"", "a", b""]
    assert [sent(0, "b\n", "stop"), sent(2, "d", "stop")] == [" b c", "d"]


@pytest.mark.parametrize("seconds", [30, 30.01, 95])
def test_clips_are_cut_in_pauses_and_lose_nothing(seconds):
    rate = 1000
    samples = np.random.default_rng(0).normal(size=int(seconds * rate)).astype(np.float32)
    for pause in 27, 55, 84:
        samples[pause * rate : pause * rate + 300] = 0
    clips = speech.split(samples, rate)
    assert np.array_equal(np.concatenate(clips), samples)
    assert len(clips) == {30: 1, 30.01: 2, 95: 4}[seconds]
    assert all(rate <= len(part) <= 30 * rate for part in clips)
    assert not any(part[-20:].any() for part in clips[:-1])


def test_keys_isolation_billing_and_bad_fields(engine, phi):
    bad = [
        {"response_format": "srt"},
        {"timestamp_granularities[]": "word"},
        {"language": "xx"},
        {"temperature": "NaN"},
        {"temperature": ["0", "1"]},
        {"n": 2},
        {"adapters[][name]": "whole"},
        {"file_url": "data:audio/wav;base64,AAAA"},
        {"prompt": "x" * 100_000},
        {"prompt": "x" * 1000},
    ]

    def tokens(reply):
        return reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]

    check_route(engine, phi.adapters["decoder"], PATH, {"max_tokens": 2}, bad, tokens, files={"file": FILE})


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"file": ("a.wav", b"")}, "The audio file was refused: it is not a whole"),
        ({"file": ("a.wav", recorded(np.zeros(9), 16000))}, "The audio file was refused: it is shorter"),
        ({"file": (None, "text")}, "Send one recording"),
        ([("file", FILE), ("file", FILE)], "Send one recording"),
        ({"file": FILE, "prompt": FILE}, "prompt is a file"),
    ],
)
def test_a_bad_file_gets_a_400(http, files, words):
    reply = http.post(PATH, files=files)
    assert reply.status_code == 400 and words in openai_error(reply)


@pytest.mark.parametrize("charset", ["idna", "unicode_escape", "undefined"])
def test_a_form_in_an_odd_charset_gets_a_400(http, charset):
    content = b'--b\r\nContent-Disposition: form-data; name="\\ud800"\r\n\r\nxn--\r\n--b--\r\n'
    headers = {"content-type": f"multipart/form-data; boundary=b; charset={charset}"}
    assert http.post(PATH, content=content, headers=headers).status_code == 400


def test_a_control_token_in_the_prompt_can_stay_text(transcribe, engine, phi, results):
    tokenizer = phi.processor.tokenizer
    try:
        for setting in "tokens", "text":
            engine.tenants.put("default", {"control_tokens": setting})
            transcribe(model="base", prompt="<|end|>")
    finally:
        engine.tenants.put("default", {"control_tokens": None})
    off, on = (result.prompt_token_ids for result in results)
    end = tokenizer.convert_tokens_to_ids("<|end|>")
    assert (off.count(end), on.count(end)) == (2, 1)
    assert tokenizer.decode(on) == tokenizer.decode(off)
