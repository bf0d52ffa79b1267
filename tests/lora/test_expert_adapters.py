"""Adapters on experts equal PEFT in every layout that trainers export, and one that fits two layouts is refused."""

import functools
import json
import re
from types import SimpleNamespace

import pytest
import torch

from polyrank import AdapterError
from polyrank.cli import main
from polyrank.lora.peft import patterns
from polyrank.lora.peft.settings import Settings
from tests.support import exports, tiny_families
from tests.support.engines import checked_engine, greedy, random_prompt, together
from tests.support.exports import ALL_LINEAR, NUMBERED, UNSLOTH, by_expert, export, flat, pair, read, renamed, write
from tests.support.oracle import Oracle
from tests.support.serving import serving

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
PROMPT = random_prompt(24)
# As in the published models, GraniteMoE's gate_up_proj is square, and gpt-oss's down_proj.
SQUARE = {"granitemoe": {"intermediate_size": 32}, "gpt_oss": {"intermediate_size": 64}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A family's engine and oracle, with the adapter "both", and "shared", whose outer factors are shared."""
    engines = []

    @functools.cache
    def model(name):
        folder = tmp_path_factory.mktemp(name)
        oracle = Oracle(tiny_families.build(folder / "model", name, **SQUARE.get(name, {})), folder)
        both = oracle.make_adapter("both", r=4, target_modules=["q_proj"], target_parameters=BOTH)
        oracle.adapters["shared"] = export(both, folder / "shared", exports.outer_shared)
        engines.append(checked_engine(oracle))
        return SimpleNamespace(oracle=oracle, engine=engines[-1], both=both, shared=oracle.adapters["shared"])

    yield model
    for engine in engines:
        engine.close()


def check(model, folder, same_as, **options):
    """The adapter in `folder` answers as PEFT does under the adapter `same_as`."""
    registration = model.engine.add_adapter("x", folder, **options)
    model.oracle.check(model.engine.batch([greedy(PROMPT, "x", max_tokens=3)])[0], same_as)
    return registration


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gpt_oss"])
def test_target_parameters_of_every_kind_in_one_batch(models, family):
    model = models(family)
    routers, _ = tiny_families.expert_parameters(model.oracle.model)
    patterned = {"rank_pattern": {"down_proj": 3, routers[0]: 2}, "alpha_pattern": {r"0\..*gate_up_proj": 1}}
    kinds = {
        "first alone": {"target_parameters": BOTH[:1], "r": 5},
        "second alone": {"target_parameters": BOTH[1:], "use_rslora": True, "lora_alpha": 6},
        "router": {"target_parameters": routers},
        "patterns": {"target_parameters": [*BOTH, *routers, "o_proj.weight"], **patterned},
        "all-linear": {"target_modules": "all-linear"},
    }
    for name, settings in kinds.items():
        model.engine.add_adapter(name, model.oracle.make_adapter(name, **{"target_modules": []} | settings))
    names = [*kinds, "both", "shared", None]
    for name, result in zip(names, together(model.engine, [greedy(PROMPT, name, 3) for name in names]), strict=True):
        model.oracle.check(result, name)
    assert model.engine.widest_mix == len(names)


MARKED_BY_PARAMETER = {
    "lora_A_layout": "grouped_by_expert",
    "lora_B_layout": "rank_major",
    "parameters": {"down_proj": {"lora_B_layout": "grouped_by_expert", "num_experts": 6}},
}


def down_grouped(module, which, a, b):
    return flat(grouped=which == "down")(module, which, a, b)


LAYOUTS = {
    "PEFT 0.18": ("qwen3_moe", flat(transposed=True), {"peft_version": "0.18.1"}),
    "PEFT 0.18, one square": ("granitemoe", flat(transposed=True), {"peft_version": "0.18.1"}),
    "PEFT 0.17's gpt-oss": ("gpt_oss", flat(), {"peft_version": None}),
    "shapes outweigh the version": ("gpt_oss", flat(transposed=True), {}),
    "nested the other way": ("granitemoe", flat(inner="down"), {}),
    "Unsloth, marked": ("qwen3_moe", flat(), UNSLOTH | {"lora_B_layout": "rank_major"}),
    "Unsloth, grouped": ("gpt_oss", flat(grouped=True), UNSLOTH | {"lora_B_layout": "grouped_by_expert"}),
    "Unsloth, by parameter": ("qwen3_moe", down_grouped, {"unsloth_fused_expert_lora": MARKED_BY_PARAMETER}),
    "Unsloth, in auto_mapping": (
        "qwen3_moe",
        down_grouped,
        {"auto_mapping": {"unsloth_fixed": True, "unsloth_fused_expert_lora": MARKED_BY_PARAMETER}},
    ),
    "Unsloth's lists": ("gpt_oss", exports.in_lists, ALL_LINEAR),
    "by expert": ("qwen3_moe", by_expert(), ALL_LINEAR),
    "by expert, interleaved in the model": ("gpt_oss", by_expert(interleaved=True), ALL_LINEAR),
    "stacked": ("gpt_oss", exports.stacked, {}),
    "stacked under PEFT's keys": ("granitemoe", exports.stacked_under_wrappers, {}),
    "decided in the file": ("qwen3_moe", flat(grouped=True), {"expert_layout": "grouped_by_expert"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_detected(models, tmp_path, layout):
    family, form, settings = LAYOUTS[layout]
    model = models(family)
    check(model, export(model.both, tmp_path / "x", form, **settings), "both")


def test_shared_outer_factors_are_stored_once_however_they_come(models, tmp_path):
    model = models("qwen3_moe")
    forms = {"tinker": exports.tinker(), "megatron": exports.shared_outer, "repeated": by_expert()}
    found = [
        check(model, export(model.shared, tmp_path / n, form, **ALL_LINEAR), "shared") for n, form in forms.items()
    ]
    assert len({registration.digest for registration in found}) == 1
    assert model.engine.adapter("shared").size < 0.6 * model.engine.adapter("both").size


def test_old_mixtral_keys_mean_what_peft_converts_them_to(models, tmp_path):
    """Here gate and up have As of their own, and PEFT reads the very file that the engine does."""
    model = models("mixtral")
    selected = ALL_LINEAR | {"target_modules": ["q_proj", "w1", "w2", "w3"]}
    tensors, config = read(export(model.both, tmp_path / "new", by_expert(NUMBERED), **selected))
    tensors = {key: tensor.flip(1) if "w3.lora_A" in key else tensor for key, tensor in tensors.items()}
    old = write(tmp_path / "old", {key.replace(".mlp.", ".block_sparse_moe."): v for key, v in tensors.items()}, config)
    model.oracle.adapters["old"] = old
    check(model, old, "old")


def test_experts_may_be_left_out_and_differ_in_rank_and_scale(models, tmp_path):
    model = models("qwen3_moe")

    def uneven(module, which, a, b):
        tensors = by_expert()(module, which, a, b)
        for key in [key for key in tensors if ".experts.2." in key]:
            tensors[key] = tensors[key][:1] if "lora_A" in key else tensors[key][:, :1]
        return {key: tensor for key, tensor in tensors.items() if ".experts.0." not in key}

    def the_same_for_peft(module, which, a, b):
        b[0] = 0 * b[0]
        b[2] = b[2] * torch.tensor([4.0, 0, 0, 0])  # at rank 1 the scale is four times as large
        b[3] = b[3] / 2
        return flat()(module, which, a, b)

    model.oracle.adapters["uneven"] = export(model.both, tmp_path / "peft", the_same_for_peft)
    patterned = {"rank_pattern": {r"experts\.2\..*": 1}, "alpha_pattern": {r"experts\.3\..*": 4}}
    check(model, export(model.both, tmp_path / "x", uneven, **ALL_LINEAR, **patterned), "uneven")


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_tinker_s_gpt_oss(models, tmp_path):
    model = models("gpt_oss")
    whole = model.oracle.make_adapter("head", r=4, target_modules=["v_proj", "lm_head"], target_parameters=BOTH)
    model.oracle.adapters["tinker"] = export(whole, tmp_path / "peft", exports.outer_shared)
    raw = export(tmp_path / "peft", tmp_path / "raw", exports.tinker(interleaved=True), **ALL_LINEAR)
    check(model, renamed(raw, tmp_path / "x", ("self_attn", "attn"), ("lm_head", "model.unembed_tokens")), "tinker")


def split_qkv(source, folder, **settings):
    """Each part has other As, in a way that leaves its product as it was."""
    tensors, config = read(source)
    for key in [key for key in tensors if "in_proj_qkv.lora_A" in key]:
        a, b = tensors.pop(key), tensors.pop(key.replace("lora_A", "lora_B"))
        for turn, (letter, own) in enumerate(zip("qkv", b.split([24, 24, 80]), strict=True)):
            tensors |= pair(key.replace("qkv.lora_A.weight", letter), a.roll(turn, 0), own.roll(turn, 1))
    return write(folder, tensors, config | ALL_LINEAR | settings)


def test_tinker_s_qwen3_5_under_either_prefix(models, tmp_path):
    model = models("qwen3_5_moe")
    whole = model.oracle.make_adapter("qkv", r=4, target_modules=["in_proj_qkv"], target_parameters=BOTH)
    raw = split_qkv(export(whole, tmp_path / "experts", by_expert()), tmp_path / "raw")
    assert check(model, raw, "qkv").rank == 12
    check(model, renamed(raw, tmp_path / "x", (r"model\.layers", "model.language_model.layers")), "qkv")
    tensors, config = read(raw)
    without_k = write(tmp_path / "no k", {key: v for key, v in tensors.items() if "in_proj_k" not in key}, config)
    with pytest.raises(AdapterError, match="or all of in_proj_q, in_proj_k and in_proj_v"):
        model.engine.add_adapter("x", without_k)


@pytest.mark.parametrize(
    ("family", "other"), [("qwen3_moe", "model.language_model.layers"), ("qwen2_vl", "model.layers")]
)
def test_a_decoder_s_adapter_may_have_either_prefix(models, families, start, tmp_path, family, other):
    oracle, name = (families(family), "decoder") if family == "qwen2_vl" else (models(family).oracle, "both")
    engine = start(oracle, [name])
    folder = renamed(oracle.adapters[name], tmp_path / "x", (r"model\.(language_model\.)?layers", other), **ALL_LINEAR)
    assert engine.add_adapter("x", folder).digest == engine.adapter(name).digest


@pytest.mark.parametrize(
    ("form", "settings", "choices"),
    [
        (flat(grouped=True), UNSLOTH, ["grouped_by_expert", "rank_major"]),
        (flat(), UNSLOTH, ["rank_major", "grouped_by_expert"]),
        (
            flat(grouped=True, transposed=True, inner="down"),  # Megatron-Bridge's
            {"peft_version": None},
            ["grouped_by_expert_transposed", "rank_major_transposed"],
        ),
    ],
)
def test_where_two_layouts_fit_the_registration_decides(models, tmp_path, form, settings, choices):
    model = models("qwen3_moe")
    folder = export(model.both, tmp_path / "x", form, **settings)
    with pytest.raises(AdapterError, match=f"Set expert_layout to {' or '.join(sorted(choices)[::-1])},") as refusal:
        model.engine.add_adapter("x", folder)
    assert refusal.value.param == "expert_layout"
    right, wrong = choices
    assert check(model, folder, "both", expert_layout=right).digest == model.engine.adapter("both").digest
    assert model.engine.add_adapter("x", folder, expert_layout=wrong).digest != model.engine.adapter("both").digest


@pytest.mark.parametrize(("family", "which"), [("granitemoe", "gate_up"), ("gpt_oss", "down")])
def test_a_lone_square_parameter_needs_peft_s_version(models, tmp_path, family, which):
    model = models(family)

    def alone(name, transposed, version):
        def form(module, own, a, b):
            return flat(transposed=transposed, inner=None)(module, own, a, b) if own == which else {}

        return export(model.both, tmp_path / name, form, target_parameters=[f"{which}_proj"], peft_version=version)

    model.oracle.adapters[which] = alone("now", False, "0.19.1")
    check(model, tmp_path / "now", which)
    check(model, alone("then", family != "gpt_oss", "0.18.2.dev0@abc"), which)  # gpt-oss is [experts, in, out]
    with pytest.raises(AdapterError, match=r"square and it has no peft_version.* Set expert_layout to rank_major or"):
        model.engine.add_adapter("x", alone("unknown", True, None))
    check(model, tmp_path / "unknown", which, expert_layout="rank_major_transposed")


def test_the_field_works_by_every_route_and_outlasts_a_restart(models, start, tmp_path, capsys):
    model = models("qwen3_moe")
    folder = export(model.both, tmp_path / "x", flat(grouped=True), **UNSLOTH)
    field, flag = {"expert_layout": "grouped_by_expert"}, ["--expert-layout", "grouped_by_expert"]
    digest = model.engine.adapter("both").digest
    engine = start(model.oracle, [], state_dir=tmp_path / "state")
    with serving(engine) as client:
        refusal = client.put("/admin/adapters/put", json={"source": str(folder)})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "expert_layout")
        assert client.put("/admin/adapters/put", json={"source": str(folder), "expert_layout": "x"}).status_code == 400
        assert client.put("/admin/adapters/put", json={"source": str(folder), **field}).is_success
        body = {"lora_name": "vllm", "lora_path": str(folder), "is_3d_lora_weight": True, **field}
        assert client.post("/v1/load_lora_adapter", json=body).is_success
        main(["adapters", "add", "upload", str(folder), *flag, "--url", str(client.base_url)])
        engine.tenants.put("acme", {})
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        key = {"authorization": f"Bearer {engine.tenants.create_key('acme')[1]}"}
        assert client.put("/v1/adapters/own", files=files, data=field, headers=key).json()["digest"] == digest
    engine.close()
    engine = start(model.oracle, [], state_dir=tmp_path / "state")
    found = {(each.name, each.digest, each.expert_layout) for each in engine.adapters()}
    assert found == {(name, digest, "grouped_by_expert") for name in ("put", "vllm", "upload")}
    model.oracle.check(engine.batch([greedy(PROMPT, "upload", max_tokens=3)])[0], "both")
    capsys.readouterr()
    main(["adapters", "check", str(folder), *flag])
    assert json.loads(capsys.readouterr().out)["digest"] == digest


def changed(form, change):
    return lambda *arguments: change(form(*arguments))


def without(pattern):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if not re.search(pattern, key)}


def joined(*forms):
    return lambda *arguments: {key: tensor for form in forms for key, tensor in form(*arguments).items()}


def with_first(count, form):
    return lambda module, which, a, b: form(module, which, (a * 2)[:count], (b * 2)[:count])


REFUSALS = {
    "do not fit 6 experts": (with_first(5, flat()), {}),
    "is for 5 experts, but the model has 6": (with_first(5, exports.stacked), {}),
    r"experts\.6\.\w+, but the model has 6 experts": (with_first(7, by_expert()), ALL_LINEAR),
    r"experts\.lora_B\.weight is missing": (changed(flat(), without(r"experts\.lora_B")), {}),
    r"experts\.3\.up_proj\.lora_A\.weight is missing": (
        changed(by_expert(), without(r"3\.up_proj.lora_A")),
        ALL_LINEAR,
    ),
    "has no lora_B for expert 3": (changed(exports.shared_outer, without(r"3\.up_proj")), ALL_LINEAR),
    r"for all experts, and .*experts\.0\.down_proj\.lora_A as well": (
        joined(exports.stacked, changed(by_expert(), without("gate_proj|up_proj"))),
        ALL_LINEAR,
    ),
    "on both (gate|up)_proj and gate_up_proj": (joined(changed(by_expert(), without("down")), flat()), ALL_LINEAR),
    "under two names": (joined(by_expert(), by_expert(NUMBERED)), ALL_LINEAR),
    "are transposed, and others are not": (lambda m, which, a, b: flat(transposed=which == "down")(m, which, a, b), {}),
    "experts take only a LoRA": (joined(flat(), lambda module, *_: {f"{module}.down_proj": torch.ones(6, 64, 24)}), {}),
    r"down_proj, which its target_modules and target_parameters do not": (flat(), {"target_parameters": BOTH[:1]}),
    r"need \(any, 2, 24\)": (flat(), {"rank_pattern": {"down_proj": 2}}),
    "has rank 1000, above the limit": (flat(), {"rank_pattern": {"down_proj": 1000}}),
    "sets use_dora, but experts take only a plain LoRA": (by_expert(), ALL_LINEAR | {"use_dora": True}),
    "allow only rank_major or grouped_by_expert$": (flat(), {"expert_layout": "rank_major_transposed"}),
    "allow only rank_major$": (flat(), {"expert_layout": "grouped_by_expert", "lora_B_layout": "rank_major"}),
    "lora_B_layout is 'mixed'": (flat(), {"lora_B_layout": "mixed"}),
    "lora_A_layout other than": (flat(), {"unsloth_fused_expert_lora": {"lora_A_layout": "rank_major"}}),
    "is malformed": (flat(), {"unsloth_fused_expert_lora": {"parameters": [1]}}),
}


def test_every_tensor_is_accounted_for(models, tmp_path):
    model = models("qwen3_moe")
    for index, (cause, (form, settings)) in enumerate(REFUSALS.items()):
        with pytest.raises(AdapterError, match=cause):
            model.engine.add_adapter("x", export(model.both, tmp_path / str(index), form, **settings))
    needless = export(model.both, tmp_path / "needless", exports.stacked)
    assert "is not used" in model.engine.add_adapter("x", needless, expert_layout="rank_major").notices[0]


def test_the_zeros_for_experts_left_out_are_bounded_by_the_file(models, tmp_path, monkeypatch):
    model = models("qwen3_moe")
    folder = export(model.both, tmp_path / "x", with_first(1, by_expert()), **ALL_LINEAR)
    monkeypatch.setattr("polyrank.lora.peft.experts._FREE_ZEROS", 0)
    model.engine.add_adapter("x", folder)
    monkeypatch.setattr("polyrank.lora.peft.experts._ZEROS_PER_VALUE", 2)
    with pytest.raises(AdapterError, match="leaves out so many experts"):
        model.engine.add_adapter("x", folder)


def test_a_pattern_for_each_of_thousands_of_experts_is_looked_up_and_not_tried(monkeypatch):
    paths = [f"model.layers.{layer}.mlp.experts.{expert}.up_proj" for layer in range(12) for expert in range(256)]
    ranks = {path: 1 + index % 7 for index, path in enumerate(paths)}
    fields = Settings(peft_type="LORA", target_modules=paths, rank_pattern={"11.up.proj": 9} | ranks).model_dump()
    monkeypatch.setattr(patterns, "re", None)
    assert patterns.look_up(fields, paths) == [(True, 9 if ".11.up" in path else ranks[path], 8) for path in paths]


def test_verify_hands_peft_its_own_layout_and_rewrites_the_others(models, tmp_path, capsys, caplog):
    model = models("gpt_oss")
    routers, _ = tiny_families.expert_parameters(model.oracle.model)
    routed = model.oracle.make_adapter("routed", r=4, target_modules=["o_proj"], target_parameters=[*BOTH, *routers])
    others = [
        export(routed, tmp_path / "by expert", by_expert(interleaved=True), **ALL_LINEAR),
        export(model.shared, tmp_path / "tinker", exports.tinker(interleaved=True), **ALL_LINEAR),
        export(model.both, tmp_path / "grouped", flat(grouped=True), lora_B_layout="grouped_by_expert"),
    ]
    # Quantised, so that the reference is built from the engine's experts, which it must transpose again.
    flags = ["--max-tokens", "2", "--quantization", "int8", "--kv-cache-memory-bytes", str(2 << 20)]
    main(["verify", *map(str, [model.oracle.source, model.both, routed, *others]), *flags])
    assert "All 6 answers equal" in capsys.readouterr().out
    rewritten = {record.args[0] for record in caplog.records if "PEFT cannot read" in record.msg}
    assert rewritten == set(map(str, others))
