"""A quantised base equals transformers + PEFT on the same checkpoint dequantised."""

import copy
import functools
import json
import logging
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrank import ConfigError, Engine
from polyrank.cli import main
from polyrank.core.config import EngineConfig
from polyrank.kernels import select_kernels
from polyrank.kernels.fp8 import rounded_rows
from polyrank.kernels.interface import Quantised
from polyrank.models.quantization.unpacking import dequantised
from polyrank.models.rounding import ROUNDINGS, rounded
from tests.models.test_families import edit
from tests.support import tiny, tiny_media
from tests.support.engines import greedy, random_prompt, together
from tests.support.internals import (
    runner_of,
)
from tests.support.kinds import KINDS, KindsOracle
from tests.support.oracle import TOLERANCE, reported
from tests.support.pictures import picture
from tests.support.quantised import at_load, awq, compressed, fp8_blocks, fp8_whole

FP8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "strategy": "channel"}
PER_TOKEN = {"strategy": "token", "dynamic": True}
# The bits that a weight of the decoder takes, and the writer.
FORMATS = {
    "int8": (8, at_load("int8")),
    "fp8": (8, at_load("fp8")),
    "fp8-tensor": (8, fp8_whole("fp8", (0, 1), input_scale=torch.tensor(3.0))),
    "fp8-blocks": (8, fp8_blocks((16, 32))),
    "fbgemm": (8, fp8_whole("fbgemm_fp8", (1,))),
    "awq": (4, awq(32)),
    "float-tensor": (8, compressed({"weights": FP8, "input_activations": FP8}, kv_cache_scheme=FP8)),
    "float-channel": (8, compressed({"weights": FP8 | {"strategy": "channel"}, "input_activations": FP8 | PER_TOKEN})),
    "float-ragged-blocks": (8, compressed({"weights": FP8 | {"strategy": "block", "block_structure": [48, 64]}})),
    "int-channel": (8, compressed({"weights": INT8, "input_activations": PER_TOKEN})),
    "packed-8": (8, compressed({"weights": INT4 | {"num_bits": 8}})),
    "packed-4": (4, compressed({"weights": INT4 | {"actorder": "weight"}})),
    "packed-4-asymmetric": (4, compressed({"weights": INT4 | {"symmetric": False}})),
    "packed-4-channel": (4, compressed({"weights": INT8 | {"num_bits": 4, "symmetric": False}})),
}
# In the first layer q, k and v differ in their codes, and gate and up in their groups; in the second, v is spared.
MIXED = compressed(
    {"weights": INT8, "targets": [r"re:.*0\.self_attn\.k_proj", "re:.*down_proj", "Embedding"]},
    {"weights": INT4 | {"group_size": 64}, "targets": [r"re:.*0\.mlp\.up_proj"]},
    {"weights": INT4},
    ignore=[r"re:.*1\.self_attn\.v_proj"],
)


def quantise(oracle, write, folder):
    """An oracle whose source is the quantised checkpoint, and whose model is that dequantised."""
    shutil.copytree(oracle.source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    result = copy.copy(oracle)
    result.source, result.model, result._known = str(folder), copy.deepcopy(oracle.model), {}
    with torch.no_grad():
        result.model.load_state_dict(write(copy.deepcopy(oracle.model), folder))
    return result


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    oracle = KindsOracle(tiny.text_model(folder / "model", "llama", intermediate_size=160, attention_bias=True), folder)
    oracle.make_adapter("lora", target_modules="all-linear")
    for kind in "dora", "pissa", "olora":
        oracle.make_adapter(kind, **KINDS[kind])
    return oracle


@pytest.fixture(scope="module")
def quantised(plain, tmp_path_factory):
    return functools.cache(lambda name: quantise(plain, FORMATS[name][1], tmp_path_factory.mktemp(name)))


def flag(name):
    return name if name in ROUNDINGS else None


def check_batch(engine, oracle, adapters):
    names = [*adapters, None]
    requests = [greedy(random_prompt(9 + 7 * index), name, 4) for index, name in enumerate(names)]
    for result, name in zip(results := together(engine, requests), names, strict=True):
        oracle.check(result, name)
    assert engine.widest_mix == len(names)
    return results


def load(source, quantization=None):
    checkpoint = EngineConfig(model=source, quantization=quantization).open_checkpoint()
    with checkpoint.weights(select_kernels("auto", torch.device("cpu"), torch.bfloat16)) as weights:
        return checkpoint.load(weights, 64)[0].decoder


@pytest.mark.parametrize("name", FORMATS)
def test_a_mixed_batch_equals_peft_on_the_dequantised_checkpoint(start, plain, quantised, name):
    oracle, adapters = quantised(name), ["lora", "dora", *(["pissa", "olora"] if name in ("int8", "awq") else [])]
    base = check_batch(start(oracle, adapters, quantization=flag(name)), oracle, adapters)[-1]
    values, places = reported(base.choices[0].tokens)
    unquantised = plain.logprobs(None, base.prompt_token_ids, base.choices[0].token_ids)
    assert (values - unquantised[places]).abs().max() > 2 * TOLERANCE


def test_fp8_activations_equal_peft_with_the_base_layers_inputs_rounded(start, quantised):
    """A value next to a tie may round either way, so the bound is a share of what all the rounding does."""
    plain_inputs = quantised("float-channel")
    rounded_inputs = copy.copy(plain_inputs)
    rounded_inputs.model = copy.deepcopy(plain_inputs.model)
    rounded_inputs._known = {}
    for layer in rounded_inputs.model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: rounded_rows(inputs[0][0])[None])
    engine = start(plain_inputs, ["lora"], fp8_activations=True, kernels="reference", device="cpu")
    distances = torch.zeros(2)
    for result in together(engine, [greedy(random_prompt(3, seed), "lora", 2) for seed in range(3)]):
        values, places = reported(result.choices[0].tokens)
        for index, oracle in enumerate([rounded_inputs, plain_inputs]):
            expected = oracle.logprobs("lora", result.prompt_token_ids, result.choices[0].token_ids)
            distances[index] += (values - expected[places]).abs().mean()
    assert distances[0] < distances[1] / 3


@pytest.mark.parametrize(
    ("name", "cause"), [("fp8-blocks", "has none"), ("int-channel", "has none"), ("fbgemm", "GPU")]
)
def test_fp8_activations_are_refused_where_they_cannot_apply(start, quantised, name, cause):
    with pytest.raises(ConfigError, match=f"--fp8-activations.*{cause}"):
        start(quantised(name), [], fp8_activations=True, device="cpu")


@pytest.mark.parametrize("name", ["awq", "float-ragged-blocks"])
def test_in_tensor_parts(start, quantised, name):
    """The second is cut within its groups."""
    oracle = quantised(name)
    engine = start(oracle, ["lora", "dora"], tensor_parallel_size=2, device="cpu")
    check_batch(engine, oracle, ["lora", "dora"])
    assert runner_of(engine).model.decoder.linears()[3].weight.scales is not None


@pytest.mark.parametrize("group", [32, 64, 96, 200])
def test_any_columns_of_a_quantised_matrix_keep_their_values(group):
    generator, groups = torch.Generator().manual_seed(group), -(-200 // group)
    codes, zeros = (torch.randint(16, (3, n), generator=generator, dtype=torch.uint8) for n in (200, groups))
    matrix = Quantised(codes, torch.rand(3, groups, generator=generator), zeros, group)
    for start, stop in (0, 96), (96, 200), (64, 160), (16, 48), (192, 200):
        assert torch.equal(dequantised(matrix.columns(range(start, stop))), matrix.dequantised()[:, start:stop])


@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_small(quantised, name):
    decoder = load(quantised(name).source, flag(name))
    weights = [linear.weight for linear in decoder.linears()]
    bits = 8 * sum(each.nbytes for each in weights) / sum(each.outputs * each.inputs for each in weights)
    assert bits <= FORMATS[name][0] + 2  # a group of 32 has a scale and a zero point
    assert decoder.vocabulary.embedding.weight.scales is decoder.vocabulary.head.linear.weight.scales is None


@pytest.mark.parametrize(("method", "relative", "steps"), [("int8", 0, 127), ("fp8", 2**-4, 448 * 2**9)])
def test_rounding_finds_the_nearest_code(method, relative, steps):
    matrix = torch.randn(9, 300, generator=torch.Generator().manual_seed(0)) * torch.logspace(-4, 4, 9)[:, None]
    matrix[3], matrix[4, 299] = 0, 500
    result = rounded(matrix, *ROUNDINGS[method])
    for ours, theirs in zip(result.dequantised().split(result.group, 1), matrix.split(result.group, 1), strict=True):
        half_step = torch.maximum(relative * theirs.abs(), theirs.abs().amax(1, keepdim=True) / steps / 2)
        assert ((ours - theirs).abs() <= 1.001 * half_step).all()


def test_parts_that_cannot_be_fused_and_the_tables_are_widened(start, plain, tmp_path, caplog):
    oracle = quantise(plain, MIXED, tmp_path)
    assert {"lm_head.weight_packed", "model.embed_tokens.weight_packed"} < {*load_file(tmp_path / "model.safetensors")}
    oracle.folder, oracle.adapters, oracle.added = tmp_path, dict(oracle.adapters), dict(oracle.added)
    oracle.make_adapter("tables", use_dora=True, target_modules=["embed_tokens", "lm_head"])
    check_batch(start(oracle, ["dora", "tables"]), oracle, ["dora", "tables"])
    assert "3 fused layers are held unquantised" in caplog.text


@pytest.mark.parametrize("name", ["int8", "fp8-blocks"])
def test_fused_projections_and_a_tied_head(start, tmp_path, name):
    oracle = KindsOracle(tiny.text_model(tmp_path, "phi3", intermediate_size=96, tie_word_embeddings=True), tmp_path)
    oracle.make_adapter("dora", **KINDS["dora"])
    oracle = quantise(oracle, FORMATS[name][1], tmp_path / "quantised")
    check_batch(start(oracle, quantization=flag(name)), oracle, ["dora"])


@pytest.mark.parametrize(
    ("write", "quantization"), [(at_load("int8", ["visual"]), "int8"), (compressed({"weights": INT8}), None)]
)
def test_a_multimodal_model_under_its_published_names(start, tmp_path, capsys, write, quantization):
    """The second has a quantised tower and projector."""
    oracle = KindsOracle(tiny_media.qwen2_vl(tmp_path / "model"), tmp_path)
    oracle.make_adapter("dora", use_dora=True, target_modules=["q_proj", "qkv", "merger.mlp.0"])
    oracle = quantise(oracle, write, tmp_path / "quantised")
    tensors = load_file(file := tmp_path / "quantised" / "model.safetensors").items()
    old = {key.replace(".language_model", "").replace("model.visual", "visual"): each.clone() for key, each in tensors}
    save_file(old, file)
    messages = [{"role": "user", "content": [{"type": "image", "image": picture(1)}, {"type": "text", "text": "x"}]}]
    engine = start(oracle, quantization=quantization)
    oracle.check(engine.batch([greedy(messages, "dora", 4)])[0], "dora", oracle.inputs(messages)[1])
    flags = ["--kv-cache-memory-bytes", "4000000"]
    main(["verify", oracle.source, *flags, *(["--quantization", quantization] if quantization else [])])
    assert "All 4 answers equal" in capsys.readouterr().out


def test_unused_scales_are_mentioned(quantised, caplog):
    caplog.set_level(logging.INFO, "polyrank")
    for name, mentioned in ("awq", False), ("packed-4", False), ("float-tensor", True), ("fp8-tensor", True):
        caplog.clear()
        load(quantised(name).source)
        assert ("rules for activations are not used" in caplog.text) == mentioned


def test_a_state_folder_outlasts_the_flag_but_not_another_checkpoint(start, plain, quantised, tmp_path):
    options = {"state_dir": tmp_path}
    start(plain, ["lora", "dora"], **options).close()
    engine = start(oracle := quantised("int8"), [], quantization="int8", **options)
    assert engine.add_adapter("dora", oracle.adapters["dora"]).version == 2
    check_batch(engine, oracle, ["lora", "dora"])
    engine.close()
    with pytest.raises(ConfigError, match="another base model"):
        start(quantised("awq"), [], **options)


@pytest.mark.parametrize("name", ["int8", "awq", "packed-4-asymmetric"])
def test_the_commands_take_a_quantised_base(start, quantised, capsys, name):
    oracle, flags = quantised(name), ["--dtype", "float32", *(["--quantization", name] if flag(name) else [])]
    adapter = str(oracle.adapters["dora"])
    main(["adapters", "check", adapter, "--model", oracle.source, *flags])
    engine = start(oracle, ["dora"], quantization=flag(name))
    assert json.loads(capsys.readouterr().out)["digest"] == engine.adapter("dora").digest
    main(["verify", oracle.source, adapter, "--kv-cache-memory-bytes", "4000000", *flags])
    assert "All 2 answers equal" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "value"),
    [("awq", "awq"), ("awq", "awq_marlin"), ("fp8-blocks", "fp8"), ("packed-4", "compressed-tensors")],
)
def test_the_flag_may_name_the_checkpoint_s_method(quantised, name, value):
    ours, theirs = (load(quantised(name).source, each).linears()[3].weight for each in (value, None))
    assert torch.equal(ours.scales, theirs.scales)


def tensors_with(layout="pack-quantized", weights=None, **fields):
    groups = {"group_0": {"targets": ["Linear"], "weights": INT4 | (weights or {})}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, **fields}


@pytest.mark.parametrize(
    ("settings", "value", "cause"),
    [
        (None, "gptq", "--quantization gptq is not supported"),
        (None, "awq", "the checkpoint is not quantised"),
        ({"quant_method": "awq"}, "int8", "int8, but the checkpoint is quantised as awq"),
        (tensors_with(), "fp8", "quantised as compressed-tensors"),
        ({"quant_method": "gptq"}, None, "gptq"),
        ({"load_in_8bit": False, "load_in_4bit": True}, None, "bitsandbytes"),
        ({"quant_method": "fp_quant"}, None, "fp_quant"),
        ("awq", None, "not an object"),
        ({"quant_method": "awq", "version": "gemv"}, None, "version gemv"),
        ({"quant_method": "awq", "backend": "llm-awq"}, None, "llm-awq"),
        ({"quant_method": "awq", "bits": 8}, None, "8 bits"),
        ({"quant_method": "awq", "zero_point": False}, None, "zero_point"),
        ({"quant_method": "awq", "group_size": 16}, None, "groups of 16"),
        ({"quant_method": "awq", "group_size": "many"}, None, "bad group_size"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, None, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128, 48]}, None, "groups of 48"),
        (tensors_with("nvfp4-pack-quantized"), None, "nvfp4"),
        (tensors_with("marlin-24"), None, "marlin-24"),
        (tensors_with(weights={"actorder": "group"}), None, "activation ordering"),
        (tensors_with(weights={"actorder": True}), None, "activation ordering"),
        (tensors_with(weights={"num_bits": 3}), None, "3-bit int"),
        (tensors_with(weights={"num_bits": 8, "symmetric": False}), None, "asymmetric 8-bit"),
        (tensors_with(weights={"strategy": "tensor_group"}), None, "tensor_group"),
        (tensors_with(transform_config={"config_groups": {"v": {"type": "hadamard"}}}), None, "transforms"),
        (tensors_with(sparsity_config={"format": "sparse-24-bitmask"}), None, "sparse-24-bitmask"),
    ],
)
def test_the_rest_is_refused_by_name_before_the_weights_download(tmp_path, monkeypatch, settings, value, cause):
    asked = []
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda _, revision, allow_patterns: asked.extend(allow_patterns) or tmp_path,
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    with pytest.raises(ConfigError, match=cause):
        Engine("someone/model", quantization=value)
    assert asked == ["config.json", "modules.json"]


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for source in tmp_path, tmp_path / "model.gguf":
        with pytest.raises(ConfigError, match="not GGUF"):
            Engine(source)


@pytest.mark.parametrize(
    ("name", "role", "value", "cause"),
    [
        ("fp8-tensor", "weight_scale", None, "has no scales for it"),
        ("fp8-tensor", "weight", torch.ones(64, 160), "not a matrix of int8 or float8_e4m3fn"),
        ("fp8-blocks", "weight_scale_inv", torch.ones(2, 5), r"scales of shape \(2, 5\)"),
        ("awq", "qzeros", None, r"no tensor .*down_proj\.qzeros"),
        ("awq", "qweight", torch.ones(160, 8), "not a matrix of int32"),
        ("packed-4-asymmetric", "weight_zero_point", None, "no zero points"),
        ("packed-4", "weight_shape", torch.tensor([64, 100]), "neither 4 nor 8 bits"),
        ("packed-4", "weight_g_idx", torch.arange(160) % 5, "weight_g_idx"),
        ("int-channel", "weight_zero_point", torch.ones(64, 1, dtype=torch.int8), "8-bit weights with zero points"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_refused(quantised, tmp_path, name, role, value, cause):
    file = shutil.copytree(quantised(name).source, tmp_path / "model") / "model.safetensors"
    tensors = load_file(f"{quantised(name).source}/{file.name}") | {f"model.layers.1.mlp.down_proj.{role}": value}
    save_file({key: each for key, each in tensors.items() if each is not None}, file)
    with pytest.raises(ConfigError, match=cause):
        Engine(file.parent)


def test_quantised_weights_that_do_not_match_the_config_are_refused(quantised, tmp_path):
    edit(shutil.copytree(quantised("awq").source, tmp_path / "model") / "config.json", intermediate_size=96)
    with pytest.raises(ConfigError, match=r"gate_proj.weight has shape \(160, 64\)"):
        Engine(tmp_path / "model")
