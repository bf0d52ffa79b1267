"""Quantised experts equal transformers + PEFT on the same checkpoint dequantised, and stay small in memory."""

import functools
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from polyrank import ConfigError, Engine
from polyrank.models.rounding import ROUNDINGS, rounded
from tests.models.test_families import edit
from tests.models.test_quantised import check_batch, flag, load
from tests.support.oracle import Oracle
from tests.support.tiny_families import build, make_adapters
from tests.support.tiny_media import tensors_of, write_shards

EXPERTS = re.compile(r".*\.(experts\..*_proj|input_linear|output_linear)(\.weight)?")
OTHER_PROJECTIONS = re.compile(r".*\.(self_attn|mlp)\.\w+_proj\.weight")
FP8_BLOCKS = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))


def at_load(method, name, tensor):
    """Each converter gives the tensors to store, and the tensor that they stand for."""
    if not (EXPERTS.fullmatch(name) or OTHER_PROJECTIONS.fullmatch(name)):
        return {name: tensor}, tensor
    transposed = name.endswith("_proj")  # gpt-oss
    upright = tensor.mT if transposed else tensor
    plain = rounded(upright.flatten(0, -2), *ROUNDINGS[method]).dequantised().view(upright.shape)
    return {name: tensor}, plain.mT if transposed else plain


def fp8_blocks(name, tensor):
    if not EXPERTS.fullmatch(name):
        return {name: tensor}, tensor
    quantiser = SimpleNamespace(quantization_config=FP8_BLOCKS)
    own = Fp8Quantize(quantiser).convert({"weight": tensor})
    stored = {name: own["weight"], f"{name}_scale_inv": own["weight_scale_inv"]}
    return stored, Fp8Dequantize(quantiser).convert(own)["weight"]


def mxfp4(name, tensor):
    if not EXPERTS.fullmatch(name):
        return {name: tensor}, tensor
    experts, inputs, outputs = tensor.shape
    generator = torch.Generator().manual_seed(len(name))
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
    plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, plain


FORMATS = {
    "int8": (8, functools.partial(at_load, "int8"), None),
    "fp8": (8, functools.partial(at_load, "fp8"), None),
    "fp8-blocks": (8, fp8_blocks, json.loads(FP8_BLOCKS.to_json_string(use_diff=False))),
    "mxfp4": (4, mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}),
}
WIDTHS = {"intermediate_size": 128, "moe_intermediate_size": 64}


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    @functools.cache
    def quantised(family, method):
        """An oracle whose source is the quantised checkpoint, and whose model is that dequantised."""
        folder = tmp_path_factory.mktemp(family)
        source = build(folder / "model", family, **WIDTHS)
        plain = shutil.copytree(source, folder / "plain")
        _, convert, settings = FORMATS[method]
        converted = {name: convert(name, tensor) for name, tensor in tensors_of(source).items()}
        write_shards(plain, {name: tensor.contiguous() for name, (_, tensor) in converted.items()})
        write_shards(source, {name: tensor for stored, _ in converted.values() for name, tensor in stored.items()})
        if settings:
            edit(source / "config.json", quantization_config=settings)
        oracle = Oracle(plain, folder)
        make_adapters(oracle)
        oracle.source = str(source)
        return oracle

    return quantised


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("granitemoe", "int8"),
        ("qwen3_moe", "fp8"),
        ("gpt_oss", "int8"),
        ("qwen3_moe", "fp8-blocks"),
        ("gemma4_moe", "fp8-blocks"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_a_mixed_batch_equals_peft_on_the_dequantised_checkpoint(start, quantised, family, method, kernels):
    oracle = quantised(family, method)
    check_batch(start(oracle, quantization=flag(method), kernels=kernels), oracle, ["A", "B"])
    for layer, _ in load(oracle.source, flag(method)).experts():
        for weight in layer.gate_up.weight, layer.down.weight:
            assert 8 * weight.nbytes / (weight.outputs * weight.inputs) <= FORMATS[method][0] + 1


@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "fp8-blocks"), ("gpt_oss", "mxfp4")])
def test_in_tensor_parts(start, quantised, family, method):
    oracle = quantised(family, method)
    check_batch(start(oracle, tensor_parallel_size=2, device="cpu"), oracle, ["A", "B"])


def test_blocks_without_their_scales_are_refused(quantised, tmp_path):
    folder = shutil.copytree(quantised("gpt_oss", "mxfp4").source, tmp_path / "model")
    write_shards(folder, {name: each for name, each in tensors_of(folder).items() if "down_proj_scales" not in name})
    with pytest.raises(ConfigError, match=r"no tensor model\.layers\.0\.mlp\.experts\.down_proj_scales"):
        Engine(folder)
