"""PEFT folders are served exactly, or refused by name."""

import dataclasses
import json
import random
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file

from polyrank import AdapterError, NotFoundError
from polyrank.lora.peft import patterns
from polyrank.lora.peft.settings import INERT, REFUSED, Settings
from tests.support.engines import checked_engine, greedy, random_prompt, together
from tests.support.internals import (
    registry_of,
)
from tests.support.oracle import Oracle

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
ENDS = "attn.q_proj", "attn.proj", "mlp.up_proj"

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


def test_every_field_of_peft_is_served_inert_or_refused_on_purpose(engine, folder):
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= {*Settings.model_fields, *INERT, *REFUSED}
    original = (folder / CONFIG).read_text()
    for name, remedy in REFUSED.items():
        edit(folder, **{name: [1]})
        with pytest.raises(AdapterError, match=f"{name}: {remedy}"):
            engine.add_adapter("x", folder)
        (folder / CONFIG).write_text(original)


@pytest.mark.parametrize("seed", range(5))
def test_modules_are_chosen_as_peft_chooses_them(seed):
    rng = random.Random(seed)
    modules = [f"{top}.{n}.{end}" for top in ("model.layers", "visual.blocks") for n in (0, 1, 10) for end in ENDS]
    choices = {
        "target_modules": [["q_proj", "proj"], ["attn.q_proj", modules[7]], r".*\.1\..*proj", "q_proj"],
        "exclude_modules": [None, None, ["1.attn.q_proj"], r"visual.*"],
        "rank_pattern": [{}, {"proj": 2, "q_proj": 3}, {r"^model.*\.10?\..*": 4, "attn.q_proj": 5}],
        "alpha_pattern": [{}, {"up_proj|proj": 9}],
    }
    for _ in range(40):
        fields = {name: rng.choice(values) for name, values in choices.items()}
        if isinstance(fields["target_modules"], list) and (layers := rng.choice([None, 1, [0, 10]])):
            fields |= {"layers_to_transform": layers, "layers_pattern": rng.choice([None, "blocks", ["x", "layers"]])}
        config, ranks, alphas = peft.LoraConfig(**fields), fields["rank_pattern"], fields["alpha_pattern"]
        assert patterns.look_up(Settings(peft_type="LORA", **fields).model_dump(), modules) == [
            (
                bool(check_target_module_exists(config, each)),
                ranks.get(get_pattern_key(ranks, each), 8),
                alphas.get(get_pattern_key(alphas, each), 8),
            )
            for each in modules
        ]


def test_a_pattern_that_would_never_end_is_refused(engine, folder, monkeypatch):
    monkeypatch.setattr("polyrank.lora.peft.settings._PATTERN_SECONDS", 0.3)
    edit(folder, rank_pattern={"((.*)*)*!": 8})
    with pytest.raises(AdapterError, match=r"more than the limit of 0\.3 s"):
        engine.add_adapter("x", folder)
    edit(folder, rank_pattern={"(q|k)_proj": 8})
    assert engine.add_adapter("x", folder).digest == engine.adapter("A").digest


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"from_the_future": 3}, "from_the_future"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'.*merge_and_unload"),
        ({"task_type": "SEQ_CLS"}, "classifier.*weights for score"),
        ({"task_type": "TOKEN_CLS"}, "labels each token"),
        ({"init_lora_weights": "pissa_niter_4"}, "path_initial_model_for_weight_conversion"),  # peft#2270
        ({"init_lora_weights": "lora_ga"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "loftq"}, "merge_and_unload"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"lora_bias": True}, r"lora_B\.bias is missing"),
        ({"modules_to_save": ["lm_head"]}, "lists lm_head, but the adapter has no weights"),
        ({"trainable_token_indices": [3]}, "no trainable_tokens_delta"),
        ({"use_bdlora": {"target_modules_bd_a": ["q_proj"], "nblocks": 3}}, "do not divide"),
        ({"alora_invocation_tokens": [7]}, "unless task_type is CAUSAL_LM"),
        ({"alora_invocation_tokens": [999], "task_type": "CAUSAL_LM"}, "token 999"),
        ({"r": 16}, r"need \(16, 64\)"),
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
        (lambda t: t.update({f"{Q}.base_layer.weight": torch.ones(64, 64)}), "replaces .*q_proj.*merge_and_unload"),
        (lambda t: t.update({f"{Q}.base_layer.bias": torch.ones(64)}), r"q_proj\.base_layer\.bias, for which"),
        (lambda t: t.update({"base_model.model.score.weight": torch.ones(2, 63)}), "score.weight has shape"),
        (lambda t: t.update({"base_model.model.lm_head.weight": torch.ones(322, 64)}), "embedding lacks rows"),
        (lambda t: t.update({"base_model.model.lm_head.weight": torch.ones(320, 65)}), "another base model"),
        (lambda t: t.update({"base_model.model.lm_head.weight": torch.ones(0, 64)}), "disagree on the vocabulary"),
        (lambda t: t.update({"base_model.model.lm_head.lora_B.weight": torch.ones(())}), "lm_head"),
        (lambda t: t.update({"base_model.model.model.norm.lora_A.weight": torch.ones(8, 64)}), "norm"),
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
        (lambda f: (f / WEIGHTS).rename(f / "adapter_model.bin"), "pickle.*polyrank adapters convert"),
        (lambda f: (f / "non_lora_trainables.bin").touch(), "non_lora_trainables.bin holds trained weights"),
        (lambda f: shutil.copytree(f, f / "checkpoint-9") and (f / CONFIG).unlink(), "subfolder: checkpoint-9"),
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
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: None)
    assert engine.add_adapter("x", "someone/adapter", revision="v2").digest == engine.adapter("B").digest
    with pytest.raises(AdapterError, match="no such repository"):
        engine.add_adapter("x", "someone/other")


CLUTTER = ["README.md", "training_args.bin", "trainer_state.json", "optimizer.pt", "checkpoint-50/adapter_config.json"]
UNSLOTH = {
    "auto_mapping": {"base_model_class": "LlamaForCausalLM", "unsloth_fixed": True},
    "base_model_name_or_path": "unsloth/model-bnb-4bit",
    "lora_dropout": 0,
}


@pytest.mark.parametrize(
    ("changes", "files", "notice"),
    [
        ({"task_type": "CAUSAL_LM"}, [], None),
        (UNSLOTH, [], "trained on 'unsloth/model-bnb-4bit'"),
        ({"fan_in_fan_out": None, "modules_to_save": None}, ["config.json"], None),
        ({"modules_to_save": []}, ["value_head.safetensors", "all_results.json"], "value_head.safetensors is not used"),
        (
            {"lorap_emb_lr": 1e-6, "target_modules": r"^(model.*\.\w+_proj)$"},
            ["additional_config.json", "args.json"],
            None,
        ),
    ],
    ids=["TRL", "Unsloth", "Axolotl", "LLaMA-Factory", "ms-swift"],
)
def test_folders_as_trainers_leave_them(engine, lm, folder, changes, files, notice):
    """Each saves the base's tokenizer too, with the padding that it trained with."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(lm.source, pad_token="<|im_end|>")
    tokenizer(["a", "bc"], padding=True, truncation=True, max_length=9)
    tokenizer.save_pretrained(folder)
    (folder / "checkpoint-50").mkdir()
    for name in *CLUTTER, *files:
        (folder / name).write_text("{}")
    edit(folder, **changes)
    registration = engine.add_adapter("x", folder)
    assert registration.digest == engine.adapter("A").digest
    assert [notice in each for each in registration.notices] == [True] * bool(notice)
    assert registry_of(engine).resolve([("x", 1.0)], "default", modal=False).text is None


def test_keys_that_still_have_the_adapter_s_name(engine, folder):
    edit_weights(
        folder, lambda t: [t.update({key.replace(".weight", ".default.weight"): t.pop(key)}) for key in list(t)]
    )
    assert engine.add_adapter("x", folder).digest == engine.adapter("A").digest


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
