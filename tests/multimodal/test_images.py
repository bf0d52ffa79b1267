"""Images, on a tiny Idefics3."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import ExifTags, Image

from polyrank import RequestError
from polyrank.multimodal.image_decoding import as_seen
from polyrank.multimodal.inline import Base64
from tests.support.engines import checked_engine, eventually, greedy, is_idle, together
from tests.support.internals import (
    runner_of,
)
from tests.support.pictures import data_url, encoded, picture, says

X, Y = picture(1), picture(2, (40, 100))


@pytest.fixture(scope="module")
def engine(vlm):
    with checked_engine(vlm) as engine:
        yield engine


def check(engine, oracle, items, adapters, seen=None, **settings):
    """`seen` is what the oracle is shown in place of `items`."""
    tokens, pixels = oracle.inputs(says(*(seen or items)), **settings)
    results = together(engine, [greedy(says(*items), name, mm_processor_kwargs=settings) for name in adapters])
    for result, name in zip(results, adapters, strict=True):
        assert result.prompt_token_ids == tokens
        oracle.check(result, name, pixels)
    return results


@pytest.mark.parametrize("settings", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 192}}])
def test_text_and_images_in_turn_under_mixed_adapters(engine, vlm, settings):
    """vllm#15125, and vllm#23796: adapters on the tower and on the projector."""
    for _ in range(2):
        results = check(engine, vlm, ["One ", X, " and\n", Y, "?"], [*vlm.adapters, None], **settings)
    assert all(result.cached_tokens == len(result.prompt_token_ids) - 1 for result in results)


def test_low_detail_scales_an_image_down_to_512(engine, vlm):
    """vllm#9663"""
    large = picture(3, (1024, 300))
    for detail, seen in ("low", large.resize((512, 150), Image.Resampling.BICUBIC)), ("original", large):
        part = {"type": "image_url", "image_url": {"url": data_url(encoded(large)), "detail": detail}}
        runs = engine.stats().processor_runs
        check(engine, vlm, [part], ["A"], seen=[seen])
        assert engine.stats().processor_runs == runs + 1


@pytest.mark.parametrize("chunk", [1, 7, 63, 64, 65])
@pytest.mark.parametrize("depth", [1, 2])
def test_chunks_may_cut_through_an_image(start, vlm, chunk, depth):
    """vllm#10290"""
    check(start(vlm, max_num_batched_tokens=chunk, depth=depth), vlm, ["x" * 45, X, Y, "?"], ["A", "tower"])


def test_a_hit_may_end_inside_an_image(start, vlm):
    """vllm#10290. A second prompt evicts the end of the first from a small pool."""
    engine = start(vlm, kv_cache_memory_bytes=5 * 8192, encoder_cache_tokens=1)
    (cold,) = check(engine, vlm, ["x" * 8, X, "?"], ["A"])
    engine.chat(says("y" * 30, Y), max_tokens=1, mm_processor_kwargs={"do_image_splitting": False})
    (partial,) = check(engine, vlm, ["x" * 8, X, "?"], ["A"])
    image_token = vlm.model.config.image_token_id
    assert cold.prompt_token_ids[partial.cached_tokens - 1 : partial.cached_tokens + 1] == [image_token] * 2


def test_other_images_with_the_same_text(engine, vlm):
    """sglang-omni#258"""
    for colour in "red", "blue":
        check(engine, vlm, [Image.new("RGB", (64, 64), colour), "Colour?"], ["A"])


def test_each_image_is_processed_and_encoded_once(start, vlm):
    """sglang#11785, across adapters that leave the tower alone."""
    engine = start(vlm)
    for items in [X], [X, Y], [Y, X]:
        check(engine, vlm, items, ["A", "B", None])
    assert (engine.stats().processor_runs, engine.stats().encoder_runs) == (2, 2)
    check(engine, vlm, [X], ["tower"])
    assert (engine.stats().processor_runs, engine.stats().encoder_runs) == (2, 3)


def test_images_that_arrive_together_are_decoded_once(start, vlm, monkeypatch):
    engine, release, arrived, decoded = start(vlm), threading.Event(), [], []
    digest = Base64.digest
    monkeypatch.setattr(Base64, "digest", lambda self: (digest(self), arrived.append(1))[0])
    monkeypatch.setattr(
        "polyrank.multimodal.image_decoding.as_seen", lambda data: (decoded.append(1), release.wait(), as_seen(data))[2]
    )
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(engine.chat, says(encoded(X)), max_tokens=1) for _ in range(4)]
        eventually(lambda: len(arrived) == 4)
        assert engine.generate("text goes on meanwhile", max_tokens=2, ignore_eos=True).completion_tokens == 2
        release.set()
    assert [answer.result().completion_tokens for answer in answers] == [1] * 4
    assert len(decoded) == 1


def test_a_replaced_projector_adapter_meets_no_stale_cache(start, vlm):
    """vllm#44939"""
    engine = start(vlm, [])
    for name in "projector", "projector2":
        engine.add_adapter("x", vlm.adapters[name])
        vlm.check(engine.batch([greedy(says(X, "?"), "x")])[0], name, vlm.inputs(says(X, "?"))[1])


@pytest.mark.parametrize("depth", [1, 2])
def test_an_encoder_cache_for_one_image(start, vlm, depth):
    """vllm#31857"""
    engine = start(vlm, encoder_cache_tokens=20, mm_processor_cache_gb=0, depth=depth)
    conversations = [says(picture(seed), "and", picture(10 + seed)) for seed in range(4)]
    results = together(engine, [greedy(messages, "A") for messages in conversations])
    for result, messages in zip(results, conversations, strict=True):
        vlm.check(result, "A", vlm.inputs(messages)[1])
    eventually(lambda: is_idle(engine))
    assert sum(map(len, runner_of(engine).encoder_runner.embeddings.values())) <= 20


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(engine, vlm, orientation):
    """sglang#33464"""
    upright = np.asarray(X)
    turned = upright.swapaxes(0, 1) if orientation > 4 else upright
    stored = np.flip(turned, {1: (), 2: 1, 3: (0, 1), 4: 0, 5: (), 6: 0, 7: (0, 1), 8: 1}[orientation])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    check(engine, vlm, [encoded(Image.fromarray(stored), exif=exif)], ["A"], seen=[X])


def test_transparency_is_flattened_on_white(engine, vlm):
    """vllm#18569"""
    hidden, flat = X.convert("RGBA"), X.copy()
    hidden.paste((255, 0, 0, 0), (0, 0, 45, 70))
    flat.paste("white", (0, 0, 45, 70))
    check(engine, vlm, [encoded(hidden), hidden], ["A"], seen=[flat, flat])
    keyed = encoded(Image.new("P", (9, 9), 0), transparency=0)
    assert as_seen(keyed).getcolors() == [(81, (255, 255, 255))]


def test_colour_modes(engine, vlm):
    """sglang#28828"""
    files = [encoded(X.convert(mode), "JPEG") for mode in ("L", "CMYK", "RGB")]
    check(engine, vlm, files, ["A"], seen=[Image.open(io.BytesIO(file)).convert("RGB") for file in files])
    grey = X.convert("L")
    assert as_seen(encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))) == grey.convert("RGB")


def test_the_same_bytes_in_another_shape_mode_or_palette_are_another_image(engine, vlm):
    raw = X.convert("L").tobytes()
    pictures = [Image.frombytes(mode, size, raw) for mode in "LPP" for size in (X.size, X.size[::-1])]
    for seed, each in enumerate(pictures[2:]):
        each.putpalette(np.random.default_rng(seed // 2).bytes(768))
    for each in pictures:
        check(engine, vlm, [each], [None], seen=[each.convert("RGB")])


@pytest.mark.parametrize("size", [(1, 1), (300, 1), (1, 300)])
def test_extreme_shapes(engine, vlm, size):
    """vllm#8954"""
    image = picture(3, size)
    check(engine, vlm, [encoded(image)], ["A"], seen=[image])


def test_the_placeholder_in_text_stays_text(engine, vlm):
    """vllm#57740"""
    text, image_token = "what is <image>?", vlm.model.config.image_token_id
    tokens, pixels = vlm.inputs(says(X, "what is [image]?"))
    beside = engine.batch([greedy(says(X, text), "A")])[0]
    assert beside.prompt_token_ids == [{ord("["): ord("<"), ord("]"): ord(">")}.get(each, each) for each in tokens]
    vlm.check(beside, "A", pixels)
    alone = engine.chat([{"role": "user", "content": text}], max_tokens=1)
    assert alone.prompt_token_ids[5:21] == engine.generate(text, max_tokens=1).prompt_token_ids == list(text.encode())
    vlm.check(engine.batch([greedy([1, image_token, 2], "A")])[0], "A")


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (encoded(X)[:600], r"messages\.0\.content\.1.*truncated"),  # vllm#8954
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "known format"),
        (b"", "known format"),
        (encoded(Image.new("1", (9000, 8000))), "64,000,000 pixels"),
        (encoded(Image.new("1", (40000, 1))), "32,768 a side"),
        (encoded(Image.new("1", (20000, 10000))), "pixels"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,@@"}}, "base64"),
        ({"type": "image_url", "image_url": {"url": "data:,x", "detail": "some"}}, "detail"),
        ({"type": "image_url", "image_url": 3}, "must hold a URL"),
        ({"type": "input_audio", "input_audio": {}}, "input_audio"),
        ({"type": "text", "text": "x", "colour": "red"}, "colour"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_parts_are_named(engine, item, cause):
    with pytest.raises(RequestError, match=cause):
        engine.chat(says("Look:", item))


def test_limits_and_settings(start, vlm, lm):
    engine = start(vlm, limit_mm_per_prompt={"image": 2}, max_model_len=60)
    for items, options, cause in [
        ([X, X, X], {}, "--limit-mm-per-prompt allows 2"),
        ([X, X], {}, "maximum context length"),
        ([X], {"mm_processor_kwargs": {"size": {"longest_edge": 10**6}}}, "above 384"),
        ([X], {"mm_processor_kwargs": {"do_resize": False}}, "do_resize"),
    ]:
        with pytest.raises(RequestError, match=cause):
            engine.chat(says(*items), **options)
    with pytest.raises(RequestError, match="this model takes: text"):
        start(lm).chat(says(X))
