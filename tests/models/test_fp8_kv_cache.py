"""With an FP8 KV cache, answers are those of transformers + PEFT with the keys and values rounded in the same way."""

import copy
import importlib.util
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from polyrank import ConfigError
from polyrank.kernels.interface import FP8
from polyrank.models.quantization.kv_scales import kv_scale_readers, read_kv_scales
from tests.models.test_quantised import quantise
from tests.support import tiny
from tests.support.engines import greedy, random_prompt, together
from tests.support.oracle import Oracle, reported
from tests.support.quantised import compressed

# [layer, keys or values, head]. Those of 2⁻⁹ saturate at 0.875.
SCALES = torch.tensor([[[2**-9, 1], [0.25, 2**-9]], [[4, 2**-9], [2**-9, 2]]])
OPTIONS = {"kv_cache_dtype": "fp8", "kernels": "reference", "device": "cpu"}
with_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    windows = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
    oracle = Oracle(tiny.text_model(folder / "model", "qwen3", head_dim=16, **windows), folder)
    oracle.make_adapter("A", target_modules=["k_proj", "v_proj"])
    return oracle


@pytest.fixture(scope="module")
def calibrated(plain, tmp_path_factory):
    """compressed-tensors names and shapes the scales. Their values are a little below `SCALES`."""
    scheme = {"num_bits": 8, "type": "float", "strategy": "attn_head"}
    write = compressed({"weights": {"num_bits": 8, "type": "float"}}, kv_cache_scheme=scheme)
    oracle = quantise(plain, write, tmp_path_factory.mktemp("calibrated"))
    path = Path(oracle.source, "model.safetensors")
    tensors = load_file(path)
    for layer, scales in enumerate(SCALES):
        for name, values in zip(("k_scale", "v_scale"), scales, strict=True):
            tensors[f"model.layers.{layer}.self_attn.{name}"].view(-1).copy_(0.7 * values)
    save_file(tensors, path)
    return oracle


def distance(oracle, results, names, scales, stored_as):
    """Returns the mean difference from transformers' log-probabilities, with its KV stored in this type."""

    def attend(module, query, key, value, *arguments, **options):
        kv = torch.stack([key[0], value[0]])
        own_scales = scales[module.layer_idx, :, :, None, None]
        kv = (kv / own_scales).clamp(-448, 448).to(stored_as).float() * own_scales
        return sdpa_attention_forward(module, query, kv[:1], kv[1:], *arguments, **options)

    oracle = copy.copy(oracle)
    oracle._known = {}
    differences = []
    with mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=attend):
        for result, name in zip(results, names, strict=True):
            (choice,) = result.choices
            values, places = reported(choice.tokens)
            differences.append(values - oracle.logprobs(name, result.prompt_token_ids, choice.token_ids)[places])
    return torch.cat(differences).abs().mean()


def check(engine, oracle, scales):
    """A value next to a tie may round either way, so the bound is a share of what all the rounding does."""
    prompt = random_prompt(21)
    results = together(engine, [greedy(prompt, "A", 3), greedy(prompt[:9], None, 3)])
    results += engine.batch([greedy([*prompt[:19], 7, 8], "A", 2)])
    assert results[-1].cached_tokens == 19  # a shared page, and a copied one
    rounded, unrounded = (distance(oracle, results, ["A", None, "A"], scales, kind) for kind in (FP8, torch.float32))
    assert rounded < unrounded / 5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model_impl": "transformers"},
        {"tensor_parallel_size": 2},
        pytest.param({"kernels": "triton", "device": "auto", "enforce_eager": True}, marks=with_triton),
    ],
    ids=["reference", "general model", "two ranks", "triton"],
)
def test_with_a_checkpoint_s_scales(start, calibrated, options):
    check(start(calibrated, max_num_seqs=2, **OPTIONS | options), calibrated, SCALES)


def test_without_scales_the_same_memory_holds_twice_the_tokens_of_16_bits(start, plain):
    engine = start(plain, **OPTIONS)
    check(engine, plain, torch.ones_like(SCALES))
    assert engine.stats().kv_pages == 2 * start(plain, [], dtype="bfloat16", device="cpu").stats().kv_pages


def test_the_cpu_kernels_refuse_it(start, plain):
    with pytest.raises(ConfigError, match=r"no FP8 KV cache.*--kernels reference"):
        start(plain, **OPTIONS | {"kernels": "auto"})


def scales_of(tensors):
    readers = {f"attn.{name}": torch.tensor(values).clone for name, values in tensors.items()}
    return read_kv_scales(kv_scale_readers(readers), "attn", heads=2).tolist()


def test_other_names_of_scales():
    assert scales_of({"kv_scale": 0.03}) == [[2**-5, 2**-5]] * 2
    assert scales_of({"k_proj.k_scale": [2.0], "v_proj.v_scale": 2.1, "q_scale": 9.0}) == [[2, 4]] * 2
    assert scales_of({"v_scale": [0.5, 3.0]}) == [[1, 0.5], [1, 4]]


@pytest.mark.parametrize("values", [0.0, -1.0, torch.nan, torch.inf, [1.0, 1.0, 1.0]], ids=str)
def test_a_bad_scale_is_refused_by_name(values):
    with pytest.raises(ConfigError, match=r"attn\.v_scale"):
        scales_of({"k_scale": 1.0, "v_scale": values})
