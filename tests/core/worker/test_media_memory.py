"""What media cost in memory: the processor cache, and the room that start-up sets aside."""

import tracemalloc
from itertools import chain

import numpy as np
import pytest
import torch
from PIL import Image

from polyrank import ConfigError, Engine, Precomputer
from polyrank.core.worker import media_profile, memory_plan
from polyrank.multimodal.image import ImageModality
from tests.support.engines import greedy, together
from tests.support.internals import (
    modalities_of,
    runner_of,
)
from tests.support.media import FAMILIES, ROOMY
from tests.support.oracle import Oracle
from tests.support.pictures import clip, encoded, picture, says, video

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1000, 1000, 3), dtype=np.uint8))


@pytest.mark.parametrize("form", ["data URL", "bytes", "PIL", "pixels"])
def test_a_hit_decodes_nothing_and_allocates_nothing_of_the_picture_s_size(start, vlm, monkeypatch, form):
    engine, file = start(vlm), encoded(NOISE)
    settings = {"size": {"longest_edge": 384}}
    item = {"data URL": file, "bytes": {"type": "image", "image": file}, "PIL": NOISE}.get(form)
    messages = says(item or Precomputer(vlm.source).pixels(NOISE, **settings))
    engine.chat(messages, max_tokens=1, mm_processor_kwargs=settings)
    for name in "process", "dummy":
        monkeypatch.setattr(ImageModality, name, lambda *_: pytest.fail("A hit must not need this"))
    tracemalloc.start()
    try:
        result = engine.chat(messages, max_tokens=1, mm_processor_kwargs=settings)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.cached_tokens == len(result.prompt_token_ids) - 1
    assert peak < 300_000  # a tenth of the picture


def test_the_processor_cache_is_per_item_and_bounded_in_bytes(start, vlm):
    tiles = 5 * 3 * 64 * 64 * 4
    engine, runs = start(vlm, mm_processor_cache_gb=2.5 * tiles / 2**30), []
    for seeds in [1, 2], [2, 1], [3], [1], [2]:
        engine.chat(says(*map(picture, seeds)), max_tokens=1)
        runs.append(engine.stats().processor_runs)
    assert runs == [2, 2, 3, 3, 4]


def test_one_picture_under_eight_decoder_adapters_runs_the_tower_once(start, vlm, tmp_path):
    oracle = Oracle(vlm.source, tmp_path)
    for rank in range(1, 9):
        oracle.make_adapter(f"rank-{rank}", r=rank, target_modules=r".*text_model.*_proj")
    engine, messages = start(oracle), says(picture(1), "?")
    results = together(engine, [greedy(messages, name) for name in oracle.adapters])
    for result, name in zip(results, oracle.adapters, strict=True):
        oracle.check(result, name, oracle.inputs(messages)[1])
    stats = engine.stats()
    assert (engine.widest_mix, stats.processor_runs, stats.encoder_runs, stats.projector_runs) == (8, 1, 1, 1)


def widest_grid(patch):
    arrays = {"pixel_values": torch.zeros(4 * 178, 6 * patch**2).half(), "image_grid_thw": torch.tensor([1, 4, 178])}
    return [(picture(1, (2000, 2000)), {}), ({"type": "image_pixels", "image_pixels": arrays}, {})]


LARGEST = {
    "llava": [(picture(1), {})],
    "qwen2_vl": [*widest_grid(14), (video(1, count=14, fps=2.0, size=(224, 224)), {})],
    "qwen2_5_vl": widest_grid(14),
    "qwen3_vl": widest_grid(16),
    "idefics3": [(picture(1, (400, 400)), {"size": {"longest_edge": 384}})],
    "gemma3": [
        (
            picture(1, (1700, 100)),
            {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 9, "pan_and_scan_max_num_crops": 16},
        )
    ],
    "gemma4_moe": [(picture(1), {}), (video(1, count=12), {"num_frames": 12})],
    "mistral3": [(picture(1, (140, 140)), {})],
    "phi4mm": [(picture(1, (1700, 1300)), {}), (clip(1, 100), {})],
}


@pytest.mark.parametrize("name", [*FAMILIES, "gemma4_moe", "mistral3"])
def test_the_profile_covers_the_largest_media(start, families, name):
    """With caches of no size, what is set aside is that for one item: its working memory and its two outputs."""
    oracle, options = families(name), {"encoder_cache_tokens": 1, "tower_cache_gb": 0}
    engine = start(oracle, ["whole"], **options, **ROOMY)
    runner, peaks = runner_of(engine), []
    length = min(engine.max_model_len, 4096)
    reserved = media_profile.media_bytes(engine.config, runner.model, modalities_of(engine).values(), length, 1, 64)
    execute = runner.encoder_runner.execute

    def measured(order):
        kept = [*runner.encoder_runner.embeddings.values(), *chain(*runner.encoder_runner.features.values())]
        peaks.append(
            sum(each.nbytes for each in kept) + media_profile.peak_bytes(runner.device, lambda: execute(order))
        )

    runner.encoder_runner.execute = measured
    for item, settings in LARGEST[name]:
        engine.chat(says(item), "whole", max_tokens=1, mm_processor_kwargs=settings)
    assert max(peaks) <= reserved < 2 * max(peaks)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it sets the host's free memory")
def test_the_kv_pool_gives_way_to_media(vlm, monkeypatch):
    monkeypatch.setattr(memory_plan.host_limits, "free_bytes", lambda: 64 << 20)

    def kv_bytes(**options):
        with Engine(vlm.source, tower_cache_gb=2**-6, **options) as engine:
            return engine.stats().kv_pages * 8192

    assert kv_bytes(limit_mm_per_prompt={"image": 0}) == 32 << 20
    assert 16 << 20 < kv_bytes() < 22 << 20  # half of what is left by the caches' 20 MiB and a tower's work
    with pytest.raises(ConfigError, match="Media take"):
        kv_bytes(encoder_cache_tokens=1 << 20)
