"""`polyrank bench divergence`, and the 4-bit checkpoint that the benchmarks write."""

import json

import pytest
import torch
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from safetensors.torch import load_file, save_file

from polyrank.bench.precisions import write_int4
from polyrank.cli import main
from polyrank.errors import ConfigError


def test_divergence_is_nil_in_float32_and_grows_with_coarser_weights(lm, tmp_path):
    file = tmp_path / "figures.json"
    main(["bench", "divergence", lm.source, "float32", "int8", "fp8", "--output-tokens", "3", "--json", str(file)])
    exact, int8, fp8 = json.loads(file.read_text()).values()
    assert (exact["positions"], exact["same_likeliest_token"]) == (16 * 3, 1)
    assert 10 * abs(exact["mean_kl"]) < int8["mean_kl"] < fp8["mean_kl"]


def checkpoint(folder, matrix):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    save_file({"model.layers.0.mlp.up_proj.weight": matrix}, folder / "model.safetensors")
    return folder


def test_another_reader_finds_4_bit_weights_within_a_step_of_the_originals(tmp_path):
    matrix = torch.randn(16, 128, generator=torch.Generator().manual_seed(0))
    write_int4(checkpoint(tmp_path / "model", matrix), tmp_path / "int4")
    tensors = {name.rpartition(".")[2]: part for name, part in load_file(tmp_path / "int4/model.safetensors").items()}
    unpacked = AutoAWQConverter.unpack_awq(tensors["qweight"], tensors["qzeros"], 4)
    codes, zeros = (part & 15 for part in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
    steps = matrix.T.unflatten(0, (2, 64)) / tensors["scales"][:, None]
    assert (codes.unflatten(0, (2, 64)) - zeros[:, None] - steps).abs().max() < 0.51

    with pytest.raises(ConfigError, match="groups of 64"):
        write_int4(checkpoint(tmp_path / "narrow", torch.ones(8, 96)), tmp_path / "refused")
