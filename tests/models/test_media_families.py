"""Each multimodal family equals transformers + PEFT, on tiny random checkpoints in the hub's layouts."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from polyrank import AdapterError, RequestError
from polyrank.core.kv_cache.groups import FULL_ATTENTION_ONLY
from tests.support import tiny_media
from tests.support.engines import greedy, together
from tests.support.internals import (
    modalities_of,
    runner_of,
)
from tests.support.media import FAMILIES, ROOMY, check, own_adapters
from tests.support.oracle import MediaOracle
from tests.support.pictures import encoded, picture, says
from tests.support.without_towers import check_text_alone

X, Y = picture(1, (168, 112)), picture(2, (60, 200))
ONE, SEVERAL = [X, "What is this?"], ["One\n", X, Y, "\nand ", X, "?"]


@pytest.fixture(params=FAMILIES)
def oracle(request, families):
    return families(request.param)


@pytest.mark.parametrize("items", [ONE, SEVERAL], ids=["one", "several"])
def test_a_mixed_batch_equals_peft_cold_and_cached(start, oracle, items):
    adapters = [*own_adapters(oracle), None]
    engine = start(oracle, adapters[:-1], **ROOMY)
    cases = [*((items, name) for name in adapters), (["Only text"], "decoder")]
    check(engine, oracle, cases)
    assert engine.widest_mix >= 3
    assert all(each.cached_tokens == len(each.prompt_token_ids) - 1 for each in check(engine, oracle, cases))


@pytest.mark.parametrize(("chunk", "depth"), [(3, 1), (7, 2), (65, 1)])
def test_chunks_of_any_size(start, oracle, chunk, depth):
    if "audio_config" in oracle.model.config:
        chunk += 30  # its pictures have over 500 tokens each
    engine = start(oracle, ["whole"], max_num_batched_tokens=chunk, depth=depth, **ROOMY)
    check(engine, oracle, [(SEVERAL, "whole"), (ONE, None), (["Only text"], "whole")])


def test_a_new_question_or_picture_reuses_what_came_before_it(start, oracle):
    engine = start(oracle, ["decoder"], **ROOMY)
    cases = [([X, "What is this?"], "decoder"), ([X, "Where?"], "decoder"), ([X, Y, "What is this?"], "decoder")]
    first, *later = (check(engine, oracle, [case])[0] for case in cases)
    embeddings = max(map(first.prompt_token_ids.count, first.prompt_token_ids))
    assert all(embeddings < result.cached_tokens < len(first.prompt_token_ids) for result in later)
    assert engine.stats().encoder_runs == 2


def test_the_encoder_caches_key_on_what_changed_them(start, oracle):
    engine = start(oracle, own_adapters(oracle), **ROOMY)
    towers = projectors = 0
    for name, tower, projector in (None, 1, 1), ("decoder", 0, 0), ("projector", 0, 1), ("tower", 1, 1):
        if name is None or name in oracle.adapters:
            check(engine, oracle, [(ONE, name)])
            towers, projectors = towers + tower, projectors + projector
        stats = engine.stats()
        assert (stats.processor_runs, stats.encoder_runs, stats.projector_runs) == (1, towers, projectors)


def test_caches_too_small_for_any_item(start, oracle):
    engine = start(oracle, ["whole"], encoder_cache_tokens=1, tower_cache_gb=0, mm_processor_cache_gb=0, **ROOMY)
    check(engine, oracle, [(SEVERAL, "whole"), (SEVERAL, None), (ONE, None)])
    encoder_runner = runner_of(engine).encoder_runner
    assert (len(encoder_runner.features), len(encoder_runner.embeddings)) == (1, 1)


def test_the_placeholder_in_text_stays_text(start, oracle):
    """vllm#57740"""
    engine = start(oracle, [], **ROOMY)
    placeholder = modalities_of(engine)["image"].placeholder
    for items in [], [X]:
        spelt, plain = (engine.chat(says(*items, text), max_tokens=1) for text in (f"{placeholder}?", "?"))
        assert len(spelt.prompt_token_ids) == len(plain.prompt_token_ids) + len(placeholder)
        assert f"{placeholder}?" in engine.codec.decode(spelt.prompt_token_ids)


def test_extreme_shapes_are_answered_or_refused(start, oracle):
    """vllm#8954"""
    engine = start(oracle, [], **ROOMY)
    check(engine, oracle, [([picture(3, (1, 1)), "?"], None)])
    for size in (300, 1), (1, 30000):
        try:
            assert engine.chat(says(encoded(picture(3, size))), max_tokens=1).completion_tokens == 1
        except RequestError as error:
            assert f"messages.0.content.0 was refused: the processor refused this {size[0]} x" in str(error)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 1000, "longest_edge": 9000}}),
        ("qwen3_vl", {"size": {"shortest_edge": 40000, "longest_edge": 50000}}),
        ("phi4mm", {"dynamic_hd": 2}),
    ],
)
def test_processor_settings_by_request_and_by_flag(start, families, name, settings):
    oracle, case = families(name), ([picture(4, (1000, 400)), "\n?", Y], None)
    engine = start(oracle, [], **ROOMY)
    (plain,), (asked,) = check(engine, oracle, [case]), check(engine, oracle, [case], **settings)
    (flagged,) = start(oracle, [], mm_processor_kwargs=settings, **ROOMY).batch([greedy(says(*case[0]))])
    assert plain.prompt_token_ids != asked.prompt_token_ids == flagged.prompt_token_ids
    with pytest.raises(RequestError, match=f"do_resize is not supported; this model takes .*{min(settings)}"):
        engine.chat(says(X), mm_processor_kwargs={"do_resize": False})


def test_the_operator_s_max_pixels_is_a_request_s_limit(start, families):
    engine = start(families("qwen2_vl"), [], mm_processor_kwargs={"max_pixels": 28 * 28 * 6})

    def embeddings(**settings):
        return engine.chat(says(X), max_tokens=1, mm_processor_kwargs=settings).prompt_token_ids.count(260)

    assert (embeddings(), embeddings(max_pixels=28 * 28 * 3)) == (6, 2)
    with pytest.raises(RequestError, match="above this server's 4,704"):
        embeddings(max_pixels=5000)
    with pytest.raises(RequestError, match="min_pixels is above max_pixels"):
        embeddings(min_pixels=5000)


def test_llava_with_several_feature_layers_and_its_class_token(start, tmp_path):
    settings = {"vision_feature_layer": [0, -1, 2], "vision_feature_select_strategy": "full"}
    oracle = MediaOracle(tiny_media.llava(tmp_path / "model", **settings), tmp_path)
    check(start(oracle), oracle, [(SEVERAL, None)])


def test_no_chunk_or_hit_ends_inside_a_gemma_image(start, families, monkeypatch):
    """The second prompt evicts the end of the first one's image, which lies across two pages.

    Window groups would lose the start of the image first, so all layers keep their whole KV here.
    """
    monkeypatch.setattr("polyrank.core.worker.memory_plan.cache_groups", lambda *_: FULL_ATTENTION_ONLY)
    oracle = families("gemma3")
    engine = start(oracle, [], kv_cache_memory_bytes=4 * 3 * 8192, max_num_batched_tokens=5)
    runner, ends = runner_of(engine), []
    launch = runner.launch
    runner.launch = lambda step: (ends.extend(chunk.end for chunk in step.chunks), launch(step))[1]
    (cold,) = check(engine, oracle, [([X, "?"], None)])
    first = cold.prompt_token_ids.index(oracle.model.config.image_token_id)
    assert first < 16 < first + 16
    assert first + 16 in ends
    assert not any(first < end < first + 16 for end in ends)
    engine.generate([5] * 40, max_tokens=1)
    assert check(engine, oracle, [([X, "?"], None)])[0].cached_tokens == first


@pytest.mark.parametrize("name", ["llava", "qwen2_vl", "qwen3_vl"])
def test_lora_on_the_patch_convolution(start, families, name):
    oracle = families(name)
    oracle.make_adapter("patches", r=3, target_modules=["patch_embedding", "patch_embed.proj"])
    check(start(oracle, ["patches"]), oracle, [(ONE, "patches"), (ONE, None)])


BEFORE_4_52 = [
    (r"model\.language_model", "language_model.model"),
    (r"model\.vision_tower", "vision_tower.vision_model"),
    (r"model\.multi_modal", "multi_modal"),
]
QWEN_BEFORE_4_52 = [(r"model\.language_model", "model"), (r"model\.visual", "visual")]
FROM_4_52 = [(r"model\.vision_tower", "model.vision_tower.vision_model")]


@pytest.mark.parametrize(
    ("name", "renames"),
    [
        ("llava", BEFORE_4_52),
        ("llava", FROM_4_52),
        ("gemma3", BEFORE_4_52),
        ("gemma3", FROM_4_52),
        ("qwen2_vl", QWEN_BEFORE_4_52),
        ("qwen2_5_vl", QWEN_BEFORE_4_52),
    ],
)
def test_adapter_keys_of_older_transformers(start, families, tmp_path, name, renames):
    """transformers#38927. The patterns in the config speak of the old paths too."""

    def old(path):
        for new, former in renames:
            path = re.sub(rf"^(base_model\.model\.)?{new}", rf"\g<1>{former}", path)
        return path

    oracle = families(name)
    targets = json.loads((oracle.adapters["whole"] / "adapter_config.json").read_text())["target_modules"]
    special = sorted(path for path, _ in oracle.model.named_modules() if re.search(r"\.0\..*\.(v_proj|qkv)$", path))
    new = oracle.make_adapter("patterned", target_modules=targets, alpha_pattern=dict.fromkeys(special, 40))
    folder = shutil.copytree(new, tmp_path / "old")
    tensors, fields = (
        load_file(new / "adapter_model.safetensors"),
        json.loads((new / "adapter_config.json").read_text()),
    )
    paths = sorted({old(key).removeprefix("base_model.model.").rsplit(".", 2)[0] for key in tensors})
    fields |= {"target_modules": paths, "alpha_pattern": {f"^{old(path)}": 40 for path in special}}
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    save_file({old(key): each for key, each in tensors.items()}, folder / "adapter_model.safetensors")
    engine = start(oracle, ["patterned"])
    assert engine.add_adapter("old", folder).digest == engine.adapter("patterned").digest
    oracle.check(together(engine, [greedy(says(*ONE), "old")])[0], "patterned", oracle.inputs(says(*ONE))[1])

    both = {**tensors, **{old(key): each.clone() for key, each in tensors.items()}}
    save_file(both, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(fields | {"target_modules": ".*"}))
    with pytest.raises(AdapterError, match="under two names"):
        engine.add_adapter("both", folder)


def test_a_checkpoint_without_towers_and_adapters_from_a_text_class(start, oracle, tmp_path):
    check_text_alone(start, oracle, tmp_path)
