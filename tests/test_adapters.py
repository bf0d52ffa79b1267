"""PEFT folders are served exactly, or refused by name."""

import dataclasses
import json
import shutil

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrank import AdapterError, NotFoundError
from polyrank.lora.settings import INERT, Served
from tests.support.engines import checked_engine, greedy, random_prompt, together
from tests.support.oracle import Oracle

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"

SERVED = {
    "rslora": {"r": 16, "lora_alpha": 16, "use_rslora": True},  # sglang#40835
    "patterns": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 50}},  # vllm-omni#6565
    "first-pattern-wins": {"use_rslora": True, "rank_pattern": {r"0\.self_attn\.q_proj": 3, "q_proj": 12}},
    "k-alone": {"target_modules": ["k_proj"]},  # this and the next four: sglang#25913
    "one-layer": {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
    "regex": {"target_modules": r".*\.0\.mlp\.(gate|down)_proj"},
    "rank-1": {"r": 1},
    "rank-5": {"r": 5, "lora_alpha": 7.5},
    "rank-512": {"r": 512},
    "excluding": {"exclude_modules": ["o_proj"], "lora_dropout": 0.5, "init_lora_weights": "gaussian"},
}
REFUSED = {
    "use_dora": {"use_dora": True},  # vllm#6983
    "pissa.*path_initial_model_for_weight_conversion": {"init_lora_weights": "pissa"},  # peft#2270
    "lm_head": {"target_modules": ["lm_head", "q_proj"]},  # this and the next: vllm#32599
    "embed_tokens": {"target_modules": ["embed_tokens", "q_proj"]},
    "modules_to_save": {"modules_to_save": ["lm_head", "norm"]},  # vllm#9280
    "lora_bias": {"lora_bias": True},
    "bias": {"bias": "all"},
    "trainable_token_indices": {"trainable_token_indices": [0]},
    "alora_invocation_tokens": {"alora_invocation_tokens": [7, 8], "task_type": "CAUSAL_LM"},
    "layer_replication": {"layer_replication": [[0, 2], [1, 2]]},
}


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm) as engine:
        yield engine


@pytest.fixture
def folder(lm, tmp_path):
    return shutil.copytree(lm.adapters["A"], tmp_path / "adapter")


def edit(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS)


def test_all_ranks_and_targets_in_one_batch(start, lm, tmp_path):
    oracle = Oracle(lm.source, tmp_path)
    for name, settings in SERVED.items():
        oracle.make_adapter(name, **settings)
    engine, names = start(oracle), [*SERVED, None]
    for result, name in zip(together(engine, [greedy(random_prompt(30), name) for name in names]), names, strict=True):
        oracle.check(result, name)
    assert engine.widest_mix == len(names)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("cause", REFUSED)
def test_other_kinds_are_refused_by_name(engine, lm, tmp_path, cause):
    with pytest.raises(AdapterError, match=cause):
        engine.add_adapter("A", Oracle(lm.source, tmp_path).make_adapter("x", **REFUSED[cause]))
    lm.check(engine.batch([greedy([5, 6, 7], "A")])[0], "A")


def test_every_field_of_peft_is_served_inert_or_refused(engine, folder):
    original = (folder / CONFIG).read_text()
    for field in dataclasses.fields(peft.LoraConfig):
        if field.name not in Served.model_fields.keys() | INERT:
            assert not getattr(peft.LoraConfig(), field.name), f"{field.name} is set by default, so all is refused"
            edit(folder, **{field.name: [1]})
            with pytest.raises(AdapterError, match=field.name):
                engine.add_adapter("x", folder)
            (folder / CONFIG).write_text(original)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"from_the_future": 3}, "from_the_future"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"r": 16}, "rank of 16"),
        ({"r": 0}, "r: Input should be greater"),
        ({"r": 513}, "above the limit of 512"),  # vllm#3310
        ({"lora_alpha": "lots"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"rank_pattern": {"(": 4}}, "bad pattern"),
        ({"target_modules": ["q_proj"]}, "do not select"),
    ],
)
def test_bad_settings_are_named(engine, folder, changes, cause):
    edit(folder, **changes)
    with pytest.raises(AdapterError, match=cause):
        engine.add_adapter("x", folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.update({f"{Q.replace('.0.', '.99.')}.lora_A.weight": torch.ones(8, 64)}), "99"),  # vllm#34186
        (lambda t: t.update({f"{Q}.lora_magnitude_vector": torch.ones(64)}), "lora_magnitude_vector"),
        (lambda t: t.pop(f"{Q}.lora_B.weight"), r"q_proj\.lora_B\.weight is missing"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(8, 65)}), "another base model"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(8, 64, dtype=torch.int8)}), "int8"),
        (lambda t: t[f"{Q}.lora_A.weight"].fill_(torch.inf), "not finite"),
        (lambda t: t.clear(), "no tensors"),
    ],
)
def test_bad_tensors_are_named(engine, folder, change, cause):
    edit_weights(folder, change)
    with pytest.raises(AdapterError, match=cause):
        engine.add_adapter("x", folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-100]), "truncated"),
        (lambda f: (f / WEIGHTS).rename(f / "adapter_model.bin"), "pickle"),
        (lambda f: (f / CONFIG).unlink(), "no adapter_config.json"),
        (lambda f: (f / CONFIG).write_text('{"r": 8,}'), "line 1 column"),
        (lambda f: (f / CONFIG).write_text("[]"), "JSON object"),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_damaged_folders_are_named(engine, folder, damage, cause):
    damage(folder)
    with pytest.raises(AdapterError, match=cause):
        engine.add_adapter("x", folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_is_the_same_adapter(engine, folder, encoding):
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding=encoding, newline="\r\n")
    assert engine.add_adapter("x", folder).digest == engine.adapter("A").digest


def test_the_digest_follows_the_maths(engine, folder):
    def digest():
        return engine.add_adapter("x", folder).digest

    edit(folder, lora_dropout=0.3, base_model_name_or_path="elsewhere", unset_future_field=None)
    edit_weights(folder, lambda tensors: tensors.update({name: each.double() for name, each in tensors.items()}))
    digests = [digest()]
    assert digests == [engine.adapter("A").digest]
    edit(folder, lora_alpha=17)
    digests.append(digest())
    edit_weights(folder, lambda tensors: tensors[f"{Q}.lora_B.weight"][0, 0].add_(1e-3))
    assert len({*digests, digest()}) == 3


def test_the_same_weights_under_two_names_share_a_slot_and_a_cache(start, lm):
    engine = start(lm, ["A"])
    engine.add_adapter("twin", lm.adapters["A"])
    engine.batch([greedy(random_prompt(20), "A")])
    assert engine.batch([greedy(random_prompt(20), "twin")])[0].cached_tokens == 19
    assert engine.stats().adapter_loads == 1


def test_a_hub_id_is_fetched_at_its_revision(engine, lm, monkeypatch):
    def download(name, revision, allow_patterns):
        if (name, revision) != ("someone/adapter", "v2"):
            raise huggingface_hub.errors.LocalEntryNotFoundError("no such repository")
        assert {CONFIG, WEIGHTS} <= set(allow_patterns)
        return lm.adapters["B"]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert engine.add_adapter("x", "someone/adapter", revision="v2").digest == engine.adapter("B").digest
    with pytest.raises(AdapterError, match="no such repository"):
        engine.add_adapter("x", "someone/other")


def test_an_unused_chat_template_is_pointed_out(engine, folder):
    (folder / "chat_template.jinja").write_text("other")
    assert "chat_template.jinja" in engine.add_adapter("x", folder).notices[0]


def test_limits_of_the_engine_are_named(start, lm, folder):
    with pytest.raises(AdapterError, match="--lora-memory-bytes"):
        start(lm, ["C"], lora_memory_bytes=40000)
    edit_weights(folder, lambda tensors: tensors[f"{Q}.lora_A.weight"].fill_(1e6))
    with pytest.raises(AdapterError, match=r"not finite in torch\.float16"):
        start(lm, [], dtype="float16").add_adapter("x", folder)


@pytest.mark.parametrize("name", ["", "base", "base:x", "a@1", "a,b", " a", "a\nb", "a" * 257])
def test_ambiguous_names_are_refused(engine, lm, name):
    with pytest.raises(AdapterError, match="name"):
        engine.add_adapter(name, lm.adapters["A"])


def test_selectors(engine):
    for selector in "B", "base:B", "B@1":
        assert [each.name for each in engine.generate("x", selector, max_tokens=1).adapters] == ["B"]
    assert engine.generate("x", "base", max_tokens=1).adapters == ()
    for selector in "b", "B@2", "other:B", "base:", "":
        with pytest.raises(NotFoundError):
            engine.generate("x", selector)
