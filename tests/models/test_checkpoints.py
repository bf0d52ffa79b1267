"""Checkpoints as other people's tools leave them. Their tensors count for more than what their other files say."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from polyrank import ConfigError, Engine
from polyrank.cli import main
from polyrank.core.config import EngineConfig
from polyrank.kernels.reference import ReferenceKernels
from polyrank.models.checkpoint import Checkpoint
from tests.support import tiny
from tests.support.engines import greedy, random_prompt, together
from tests.support.hub import mock_hub
from tests.support.internals import runner_of
from tests.support.kinds import KINDS, MORE_KINDS, KindsOracle
from tests.support.media import ROOMY
from tests.support.quantised import fp8_whole
from tests.support.tiny_media import tensors_of, write_shards
from tests.support.without_towers import TOWERS, saved_without

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
INDEX = "model.safetensors.index.json"
ON_TABLES = ["embedding", "tokens", "copied-head-lora-embedding", "only-resized"]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_table_adapters(source, folder):
    oracle = KindsOracle(source, folder)
    for name in ON_TABLES:
        oracle.make_adapter(name, **(KINDS | MORE_KINDS)[name])
    return oracle


def check_adapters(engine, oracle):
    results = together(engine, [greedy([50, *random_prompt(8)], name, 2) for name in oracle.adapters])
    for result, name in zip(results, oracle.adapters, strict=True):
        oracle.check(result, name)


@pytest.fixture(scope="module")
def own_head(tmp_path_factory):
    """transformers#45127: its config says that it is tied."""
    folder = tmp_path_factory.mktemp("own-head")
    edit_config(tiny.text_model(folder / "model", "llama"), tie_word_embeddings=True)
    return with_table_adapters(folder / "model", folder)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return with_table_adapters(tiny.text_model(folder / "model", "llama", tie_word_embeddings=True), folder)


SHARDED = {"tensor_parallel_size": 2, "device": "cpu"}


@pytest.mark.parametrize("options", [{}, {"model_impl": "transformers"}, SHARDED], ids=["native", "general", "tp"])
def test_a_head_of_its_own_is_not_tied(start, own_head, options):
    check_adapters(start(own_head, **options), own_head)


@pytest.mark.parametrize(
    ("tables", "flag", "options"),
    [
        ([EMBEDDING], False, {}),
        ([EMBEDDING], False, {"model_impl": "transformers"}),
        ([HEAD], True, {"model_impl": "transformers"}),
        ([HEAD], False, SHARDED),
        ([EMBEDDING, HEAD], True, {}),
    ],
)
def test_one_table_serves_as_both(start, tied, tmp_path, caplog, tables, flag, options):
    changed = saved_without(tied, tmp_path / "model", "embed_tokens")
    table = tied.model.get_input_embeddings().weight.data
    write_shards(tmp_path / "model", tensors_of(tmp_path / "model") | dict.fromkeys(tables, table))
    edit_config(tmp_path / "model", tie_word_embeddings=flag)
    check_adapters(start(changed, **options), tied)
    assert ("tie_word_embeddings is false" in caplog.text) == (not flag)


def test_a_quantised_model_s_own_head_is_not_tied(start, own_head, tmp_path):
    quantised = saved_without(own_head, tmp_path / "model", ".")
    model = transformers.AutoModelForCausalLM.from_pretrained(own_head.source)
    model.load_state_dict(fp8_whole("fp8", (1,))(model, tmp_path / "model"))
    quantised.model = model
    quantised._known = {}
    check_adapters(start(quantised), quantised)
    engine = start(own_head, ["embedding"], quantization="w8a8", device="cpu")
    assert not runner_of(engine).model.decoder.vocabulary.embedding.weight.w8a8
    assert engine.adapter("embedding").digest == start(own_head, ["embedding"]).adapter("embedding").digest


@pytest.fixture
def folder(lm, tmp_path):
    """A checkpoint in shards."""
    folder = shutil.copytree(lm.source, tmp_path / "model")
    assert (folder / INDEX).is_file()
    return folder


@pytest.mark.parametrize("left", ["index", "shards", "broken index", "named file"])
def test_the_files_are_those_that_transformers_loads(folder, tmp_path, left):
    """unsloth#2978"""
    newer = {name: tensor + 1 for name, tensor in tensors_of(folder).items()}
    if left == "index":
        for shard in folder.glob("*.safetensors"):
            shard.unlink()
    elif left == "broken index":
        (folder / INDEX).write_text("{")
    name = "newer.safetensors" if left == "named file" else "model.safetensors"
    save_file(newer, folder / name, {"format": "pt"})
    if left == "named file":
        edit_config(folder, transformers_weights=name)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).lm_head.weight
    assert torch.equal(Checkpoint(str(folder)).base().open()[HEAD](), expected)
    if left == "shards":
        with mock_hub(folder, tmp_path / "cache") as hub:
            assert torch.equal(Checkpoint("org/name").base().open()[HEAD](), expected)
        assert [name for name in hub.downloads if name.endswith("safetensors")] == [name]


@pytest.mark.parametrize(
    ("file", "fields", "cause"),
    [
        ("hf_quant_config.json", {}, "NVIDIA ModelOpt, going by its hf_quant_config.json"),
        ("quantize_config.json", {}, "GPTQ"),
        ("other.json", {"quantization_config": {"quant_algo": "FP8"}}, "NVIDIA ModelOpt"),
        ("other.json", {"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
    ],
)
def test_other_tools_quantised_formats_are_named_before_the_download(folder, tmp_path, file, fields, cause):
    (folder / file).write_text("{}")
    assert Checkpoint(str(folder)).quantisation is None  # the tensors have no scales, so that file is a leftover
    edit_config(folder, **fields)
    write_shards(folder, tensors_of(folder) | {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(())})
    with mock_hub(folder, tmp_path / "cache") as hub, pytest.raises(ConfigError, match=cause):
        Engine("org/name")
    assert not [name for name in hub.downloads if name.endswith("safetensors")]


def test_an_adapter_from_the_text_class_equals_peft_on_the_text_model(start, vlm, tmp_path):
    """vllm#48019"""
    model = transformers.AutoModelForCausalLM.from_config(vlm.model.config.text_config)
    model.model.load_state_dict(vlm.model.model.text_model.state_dict())
    model.lm_head.load_state_dict(vlm.model.lm_head.state_dict())
    model.save_pretrained(tmp_path / "text")
    tiny.tokenizer().save_pretrained(tmp_path / "text")
    text = KindsOracle(tmp_path / "text", tmp_path)
    text.make_adapter(
        "patterns", target_modules=r"model\.layers\.1\..*_proj", rank_pattern={"^model.layers.1.mlp.up_proj": 2}
    )
    text.make_adapter("tables", **KINDS["tables"], modules_to_save=["norm"])
    text.source = vlm.source
    check_adapters(start(text), text)


def test_without_towers_no_processor_is_needed_and_verify_agrees(vlm, tmp_path, capsys):
    text = saved_without(vlm, tmp_path / "model", f"{TOWERS}|connector")
    (tmp_path / "model" / "processor_config.json").unlink()
    (tmp_path / "model" / "chat_template.jinja").write_text(tiny.TEXT_TEMPLATE)
    memory = ["--kv-cache-memory-bytes", str(ROOMY["kv_cache_memory_bytes"])]
    main(["verify", text.source, str(vlm.adapters["A"]), "--max-tokens", "2", *memory])
    assert "All 2 answers equal" in capsys.readouterr().out


def test_half_a_tower_is_an_error(start, vlm, tmp_path):
    with pytest.raises(ConfigError, match=r"no tensor model\.vision_model\.post_layernorm"):
        start(saved_without(vlm, tmp_path / "model", "post_layernorm"), [])


@pytest.mark.parametrize(("limits", "towers"), [({"image": 0}, {"image"}), ({"image": 0, "video": 0}, set())])
def test_a_tower_is_loaded_while_any_kind_of_media_uses_it(families, limits, towers):
    checkpoint = EngineConfig(model=families("qwen2_vl").source, limit_mm_per_prompt=limits).open_checkpoint()
    with checkpoint.weights(ReferenceKernels(torch.device("cpu"), torch.float32)) as weights:
        assert checkpoint.load(weights, 64)[0].encoders.keys() == towers
