"""Adapters as trainers, editors and the hub hand them over."""

import json
import shutil

import pytest
from huggingface_hub import constants

from polyrank import AdapterError
from tests.support.engines import checked_engine, greedy
from tests.support.hub import mock_hub
from tests.support.serving import serving

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
HALF = "\ud83d"  # of an emoji's surrogate pair, as a cut in JavaScript leaves it


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm, ["A", "B"]) as engine:
        yield engine


@pytest.fixture
def folder(lm, tmp_path):
    return shutil.copytree(lm.adapters["A"], tmp_path / "adapter")


def edit(path, fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
        {"nvfp4_merge_aware": {"scale_mode": "fresh", "start_step": None}},
        {"merge_weights": True, "enable_lora": None},
    ],
)
def test_a_trainer_s_bookkeeping_changes_nothing(engine, lm, folder, fields):
    edit(folder / CONFIG, fields)
    for name in "additional_config.json", "value_head.bin", "pytorch_model.bin":
        (folder / name).write_text("{}")
    registration = engine.add_adapter("x", folder)
    assert registration.digest == engine.adapter("A").digest
    assert "value_head.bin is not used: only generation is served" in registration.notices
    lm.check(engine.batch([greedy([5, 6], "x", 2)])[0], "A")


@pytest.mark.parametrize(
    ("config", "weights", "cause"),
    [
        ({"fine_tune_type": "lora", "lora_parameters": {"rank": 8}}, "adapters.safetensors", "an MLX adapter"),
        ({"peft_type": "LORA", "lora_parameters": {"rank": 8}}, WEIGHTS, "an MLX adapter"),
        ({"rank": 8, "alpha": 0.1}, "adapters.safetensors", "an MLX adapter"),
        ({"peft_type": "LORA", "swift_type": "LORA"}, WEIGHTS, "ms-swift's own format"),
        ({"model_type": "llama", "hidden_size": 64}, WEIGHTS, "a model's config, not an adapter's"),
        ({"peft_type": "LORA", "enable_lora": [True, False, True]}, WEIGHTS, "MergedLinear"),
        ({"peft_type": "LORA"}, f"{WEIGHTS}.index.json", "in shards"),
    ],
)
def test_other_formats_are_named(engine, folder, config, weights, cause):
    (folder / CONFIG).write_text(json.dumps(config))
    (folder / WEIGHTS).rename(folder / weights)
    with pytest.raises(AdapterError, match=cause):
        engine.add_adapter("x", folder)


def test_a_cached_copy_does_not_hide_the_hub_s_refusal(engine, lm, tmp_path, monkeypatch):
    with mock_hub(lm.adapters["A"], tmp_path) as hub:
        first = engine.add_adapter("hub", "org/name")
        assert first.digest == engine.adapter("A").digest
        hub.folder = lm.adapters["B"]
        for hub.status in 401, 403, 404:
            with pytest.raises(AdapterError, match=rf"the hub answered {hub.status}: .*HF_TOKEN"):
                engine.add_adapter("hub", "org/name")
        assert engine.adapter("hub").version == 1
        hub.status = 503
        assert "may be an older copy" in engine.add_adapter("hub", "org/name").notices[-1]
        hub.status = 200
        newer = engine.add_adapter("hub", "org/name")
        assert (newer.digest, newer.notices) == (engine.adapter("B").digest, first.notices)
        hub.status = 401
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert engine.add_adapter("hub", "org/name").digest == newer.digest


def test_half_a_surrogate_pair_in_any_file_is_refused_or_served(engine, lm, tmp_path):
    texts = "base_model_name_or_path", "peft_type", "init_lora_weights", "target_modules", "peft_version", "revision"
    cases = [
        (CONFIG, {HALF: 1}),
        (CONFIG, {HALF: None}),
        *((CONFIG, {name: HALF}) for name in texts),
        *((CONFIG, {name: {HALF: 1}}) for name in ("rank_pattern", "use_bdlora", "auto_mapping")),
        (CONFIG, {"modules_to_save": [HALF]}),
        ("generation_config.json", {HALF: 1, "top_k": HALF}),
        *(("tokenizer_config.json", {name: HALF}) for name in ("eos_token", "bos_token")),
        ("tokenizer_config.json", {"bos_token": HALF, "chat_template": "{{ bos_token + messages[0].content }}"}),
        ("added_tokens.json", {HALF: 300}),
    ]
    chat = {"model": "half", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with serving(engine) as http:
        for index, (file, fields) in enumerate(cases):
            folder = shutil.copytree(lm.adapters["A"], tmp_path / str(index))
            edit(folder / file, fields)
            replies = [http.put("/admin/adapters/half", json={"source": str(folder)})]
            if replies[0].is_success:
                replies += [http.get("/admin/adapters/half"), http.post("/v1/chat/completions", json=chat)]
            assert {reply.status_code for reply in replies} <= {200, 201, 400}, ascii(fields)
            if not index:
                assert r"it sets \ud83d" in replies[0].json()["error"]["message"]
