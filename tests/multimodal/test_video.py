"""Video as a user sends it: files, settings, caches, limits and a modality's adapter."""

import base64
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from polyrank import RequestError
from polyrank.multimodal import video_decoding
from tests.support.engines import checked_engine, eventually, greedy, together
from tests.support.media import ROOMY, check, own_adapters
from tests.support.oracle import TOLERANCE
from tests.support.pictures import filmed, picture, says, video
from tests.support.serving import serving

X = picture(1)


def as_url(part):
    url = f"data:video/mp4;base64,{base64.b64encode(filmed(*part['video'])).decode()}"
    return {"type": "video_url", "video_url": {"url": url}}


@pytest.fixture(scope="module")
def qwen(families):
    return families("qwen2_5_vl")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("videos")


@pytest.fixture(scope="module")
def engine(qwen, folder):
    options = {"limit_mm_per_prompt": {"video": 2}, "allowed_local_media_path": str(folder), "max_model_len": 300}
    with checked_engine(qwen, own_adapters(qwen), **options, **ROOMY) as engine:
        yield engine


def runs(engine):
    stats = engine.stats()
    return np.array([stats.processor_runs, stats.encoder_runs, stats.projector_runs])


def test_a_file_in_any_form_gives_its_frames_answer_and_is_decoded_once(engine, qwen, folder):
    part = video(1)
    content = filmed(*part["video"])
    (folder / "one.mp4").write_bytes(content)
    forms = [as_url(part), {"type": "video_url", "video_url": {"url": (folder / "one.mp4").as_uri()}}]
    forms.append({"type": "video", "video": content})
    tokens, inputs = qwen.inputs(says(part, "?"))
    before = runs(engine)
    for result in together(engine, [greedy(says(form, "?"), "whole", 3) for form in forms]):
        assert result.prompt_token_ids == tokens
        qwen.check(result, "whole", inputs)
    assert (runs(engine) - before).tolist() == [1, 1, 1]


def test_the_caches_key_on_what_changed_them(engine, qwen):
    part = video(2)
    frames, fps = part["video"]
    for item, adapter, expected in [
        (part, None, [1, 1, 1]),
        (part, "decoder", [0, 0, 0]),
        (part, "projector", [0, 0, 1]),
        (part, "tower", [0, 1, 1]),
        ({"type": "video", "video": (frames, fps * 0.9)}, None, [1, 1, 1]),
    ]:
        before = runs(engine)
        check(engine, qwen, [([item, "?"], adapter)])
        assert (runs(engine) - before).tolist() == expected


def test_over_http_with_an_adapter_for_video(engine, qwen):
    part = video(3)

    def answers_as(stack, item, sent, **settings):
        body = {"model": "decoder", "messages": says(sent, "?"), "max_tokens": 1, "temperature": 0, "logprobs": True}
        reply = http.post("/v1/chat/completions", json=body | {"mm_processor_kwargs": settings}).json()
        settings.pop("do_sample_frames", None)
        tokens, inputs = qwen.inputs(says(item, "?"), **settings)
        assert reply["usage"]["prompt_tokens"] == len(tokens)
        expected = qwen.logprobs(stack, tokens, [0], inputs).max().item()
        return abs(reply["choices"][0]["logprobs"]["content"][0]["logprob"] - expected) < TOLERANCE

    with serving(engine) as http:
        assert answers_as("decoder", part, as_url(part), fps=3, do_sample_frames=True)
        http.put("/admin/adapters/motion", json={"source": str(qwen.adapters["tower"]), "modality": "video"})
        try:
            assert answers_as(("tower", "decoder"), part, as_url(part))
            assert not answers_as("decoder", part, as_url(part))
            check(engine, qwen, [([X, "?"], "decoder")])  # an image shares the tower, but not the modality's adapter
        finally:
            http.delete("/admin/adapters/motion")
        damaged = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
        refused = http.post("/v1/chat/completions", json={"model": "base", "messages": says("Look", damaged)})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "messages.0.content.1")


@pytest.mark.parametrize(
    ("items", "settings", "cause"),
    [
        ([video(1)] * 3, {}, "content.2 is one too many: --limit-mm-per-prompt allows 2"),
        ([video(1, count=1)], {}, "shorter than the 2 frames"),
        ([video(1, count=2, size=(700, 3))], {}, "the processor refused its 700 x 3 frames"),
        ([video(1, count=12, fps=1.0, size=(224, 224))], {}, "maximum context length"),
        ([video(1, count=4, fps=0.002)], {}, "videos last so long"),
        ([video(1)], {"fps": 1, "num_frames": 4}, "not both"),
        ([video(1)], {"num_frames": 769}, "num_frames"),
        ([video(1)], {"num_frames": 12}, "the processor refused its 10 frames"),
        ([video(1)], {"video_max_pixels": 10**6}, "above this server's 50,176"),
        ([video(1)], {"do_sample_frames": False}, "do_sample_frames"),
        ([{"type": "video_url", "video_url": {"url": "data:,", "fps": 1}}], {}, "must hold a URL"),
        ([{"type": "video", "video": [X, X]}], {}, "must hold a URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(engine, items, settings, cause):
    with pytest.raises(RequestError, match=cause):
        engine.chat(says(*items), max_tokens=1, mm_processor_kwargs=settings)


def test_decoded_frames_do_not_pile_up(engine, monkeypatch):
    """Every frame that is converted to RGB passes through `rot90`."""
    frames = []
    alive = []
    rot90 = np.rot90

    def watched(frame, turns):
        frames.append(weakref.ref(frame))
        alive.append(sum(reference() is not None for reference in frames))
        return rot90(frame, turns)

    monkeypatch.setattr(np, "rot90", watched)
    engine.chat(says(as_url(video(6, count=24))), max_tokens=1)
    assert len(frames) == 1 + 12  # one to measure it, and two for each second
    assert max(alive) <= 2


def test_too_many_sampled_pixels_are_refused_before_any_is_kept(engine, monkeypatch):
    monkeypatch.setattr("polyrank.multimodal.video.MAX_SAMPLED_PIXELS", 4 * 84 * 56)
    assert engine.chat(says(video(4)), max_tokens=1, mm_processor_kwargs={"num_frames": 4}).completion_tokens == 1
    monkeypatch.setattr("polyrank.multimodal.video.VideoModality._resized", None)
    with pytest.raises(RequestError, match=r"its 6 sampled frames of 84 x 56 .* lower one of fps"):
        engine.chat(says(video(4)), mm_processor_kwargs={"num_frames": 6})


def test_a_tenant_s_long_videos_hold_up_neither_images_nor_another_tenant_s_video(engine, monkeypatch):
    release = threading.Event()
    started = []
    open_video = video_decoding.open_video

    def open_slowly(content):
        if len(content[0]) == 2:
            started.append(1)
            release.wait()
        return open_video(content)

    def ask(item, tenant):
        return engine.batch([greedy(says(item), None, 1, tenant=tenant)])[0].completion_tokens

    monkeypatch.setattr(video_decoding, "open_video", open_slowly)
    for name in "busy", "other":
        engine.tenants.put(name, {})
    with ThreadPoolExecutor(6) as pool:
        try:
            lookups = engine.stats().processor.lookups
            slow = [pool.submit(ask, video(seed, count=2), "busy") for seed in range(4)]
            eventually(lambda: engine.stats().processor.lookups == lookups + 4 and len(started) >= 2)
            assert pool.submit(ask, picture(5), "busy").result(30) == 1
            assert pool.submit(ask, video(5), "other").result(30) == 1
            assert len(started) == 2
        finally:
            release.set()
    assert [answer.result() for answer in slow] == [1] * 4
