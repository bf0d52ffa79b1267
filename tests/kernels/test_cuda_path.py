"""The real CUDA code path, on a stand-in driver. None of this runs on a GPU."""

import json
import re
from unittest import mock

import pytest

from tests.support import tiny, tiny_families, tiny_media
from tests.support.cuda_stand_in.process import stand_in_process
from tests.support.failures import BAD_GRAPH
from tests.support.oracle import MediaOracle, Oracle

GIB = 1 << 30
TOTAL_BYTES = 81559 << 20
LAYERS = tiny.SHAPE["num_hidden_layers"]


@pytest.fixture(scope="module")
def counting(stand_in):
    with stand_in_process(stand_in, values=False) as run:
        yield run


@pytest.fixture(scope="module")
def computing(stand_in):
    with stand_in_process(stand_in, values=True) as run:
        yield run


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A tiny Qwen2.5-VL with a real vocabulary's size, which decides the sampler's memory."""
    folder = tmp_path_factory.mktemp("qwen")
    with mock.patch.dict(tiny.SHAPE, vocab_size=128_000, max_position_embeddings=4096):
        oracle = MediaOracle(tiny_media.qwen2_5_vl(folder / "model"), folder)
    oracle.make_adapter("decoder", target_modules=r".*language_model.*_proj")
    oracle.make_adapter("whole", target_modules=["q_proj", "qkv", "down_proj", "mlp.0", "lm_head"])
    return oracle


@pytest.fixture(scope="module")
def seen(counting, qwen):
    return counting("two_engines", qwen.source, qwen.adapters)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-layer")
    oracle = Oracle(tiny.text_model(folder / "model", "llama", num_hidden_layers=1), folder)
    oracle.make_adapter("A")
    return oracle


def test_every_graph_is_captured_at_start_and_no_call_is_refused(seen):
    assert seen["start"]["live_graphs"] == seen["stats"].graph_captures == 3 * (23 + 17)  # decode and mixed
    assert seen["end"]["violations"] == 0
    assert seen["stats"].failed_steps == seen["second stats"].failed_steps == 0


def test_the_host_waits_only_for_a_step_s_results(seen):
    """Qwen2.5-VL's tower is among these steps. Each of its layers reads the lengths of the windows."""
    assert seen["varied"]["event_syncs"] > 0
    assert (seen["varied"]["syncs"], seen["varied"]["pageable_downloads"]) == (0, 0)
    assert seen["background load"]["syncs"] == 1  # on the thread that copies adapters


def test_adapters_are_uploaded_from_pinned_memory(seen):
    assert seen["background load"]["pinned_uploads"] > 0
    assert seen["background load"]["pageable_uploads"] == 0


def test_a_background_load_waits_for_the_steps_that_may_read_its_pages(seen):
    assert seen["background load"]["stream_waits"] == 1


def test_nothing_compiles_after_the_start(seen):
    assert seen["start"]["modules_loaded"] > 0
    assert seen["before close"]["modules_loaded"] == seen["start"]["modules_loaded"]
    assert seen["quantised"]["triton_launches"] > 0
    assert seen["quantised"]["modules_loaded"] == 0


def test_a_decode_step_is_one_upload_one_graph_and_the_sampler(seen):
    step = {name: (count - seen["1 steps"][name]) / 10 for name, count in seen["11 steps"].items()}
    assert (step["graph_launches"], step["pinned_uploads"], step["event_syncs"]) == (1, 1, 1)
    assert (step["triton_launches"], step["cublas_launches"], step["pageable_uploads"]) == (1, 0, 0)
    assert (step["allocations"], step["syncs"]) == (0, 0)
    assert step["torch_launches"] + step["device_copies"] <= 7


def test_steps_that_admit_prompts_are_graphs_with_few_launches_beside_them(counting, qwen):
    change, steps, with_prompts = counting("arrivals", qwen.source, qwen.adapters)
    assert with_prompts > steps / 2
    assert change["graph_launches"] == steps
    launches = sum(change[name] for name in ("torch_launches", "triton_launches", "cublas_launches", "device_copies"))
    assert launches <= 12 * steps
    for name in "syncs", "pageable_uploads", "pageable_downloads", "violations", "modules_loaded":
        assert change[name] == 0, name


def test_an_eager_step_s_launches(seen):
    """In a layer: two norms, RoPE, attention and its join, the gate, and four products with two launches of SGMV."""
    assert seen["eager step"]["cublas_launches"] == 4 * LAYERS + 1
    assert seen["eager step"]["triton_launches"] == 14 * LAYERS + 6


def test_the_peak_is_within_the_memory_allowed_and_near_it(seen):
    allowed = 0.9 * TOTAL_BYTES
    assert allowed - 3 * GIB < seen["before close"]["peak_bytes"] <= allowed


def test_a_growing_batch_takes_no_more_memory_from_the_driver(seen):
    """torch keeps each block that has become too small, and those would add up to gigabytes."""
    assert seen["growing batch"]["used_bytes"] < 16 << 20


def test_a_closed_engine_holds_no_memory_and_a_second_one_starts(seen):
    assert seen["before close"]["used_bytes"] > 60 * GIB
    assert (seen["after close"]["used_bytes"], seen["after close"]["live_graphs"]) == (0, 0)
    assert seen["second stats"].kv_pages == pytest.approx(seen["stats"].kv_pages, rel=0.01)
    assert seen["end"]["used_bytes"] == 0


def test_an_engine_on_the_second_gpu_opens_no_context_on_the_first(seen):
    assert seen["contexts"] == [1]


def test_towers_avoid_cudnn_s_attention(counting, qwen):
    assert counting("attention_operations", qwen.source) == {"aten::_scaled_dot_product_flash_attention"}


def test_the_kernels_read_their_gpu_model_s_table(counting, tmp_path):
    for gpu, depth in ("Stand-in-H100", 64), ("Stand-in-A100", 128):
        (tmp_path / f"{gpu}.json").write_text(json.dumps({"tiles": {"shrink inputs=4096 rows=16": {"depth": depth}}}))
    assert counting("tiles_in_use", tmp_path) == {"workers": 8, "depth": 64, "warps": 4, "stages": 3, "resident": 8}


def test_no_garbage_collection_interrupts_a_capture(counting):
    change, collector_is_on = counting("collection_during_a_capture")
    assert (change["violations"], collector_is_on) == (0, True)


def test_the_self_check_compiles_nothing_more_and_fails_a_device_that_computes_nothing(counting, qwen, seen):
    message, compiled = counting("start_where_nothing_is_computed", qwen.source, {})
    assert "wrong results on Stand-in H100" in message
    assert not [module for module in compiled if module.startswith("polyrank")]


def test_a_hybrid_with_expert_adapters_never_waits_and_compiles_only_at_the_start(counting, tmp_path):
    # Layers of equal widths share their compiled kernels.
    equal_widths = {"head_dim": 16, "linear_value_head_dim": 16, "shared_expert_intermediate_size": 64}
    model = tiny_families.build(tmp_path / "model", "qwen3_5_moe", **equal_widths)
    oracle = tiny_families.make_adapters(Oracle(model, tmp_path))
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 256}
    seen = counting("hybrid_engine", oracle.source, oracle.adapters, options)
    assert (seen["stats"].graph_captures, seen["stats"].failed_steps) == (3 * (3 + 9), 0)
    assert seen["second turn"].cached_tokens > 0
    for name in "syncs", "pageable_downloads", "violations", "modules_loaded":
        assert seen["varied"][name] == 0, name
    step = {name: (count - seen["1 steps"][name]) / 10 for name, count in seen["11 steps"].items()}
    assert (step["graph_launches"], step["triton_launches"], step["cublas_launches"], step["syncs"]) == (1, 1, 0, 0)

    message, compiled = counting("start_where_nothing_is_computed", oracle.source, options)
    assert {"route", "experts", "convolve", "delta_rule"} < set(re.findall(r"(\w+) by \w", message))
    assert not [module for module in compiled if module.startswith("polyrank")]


EVERY_KERNEL = ["embed", "gather", "add_norm", "linear", "lora", "rotate_and_store", "attention", "gate"]
EVERY_KERNEL += ["penalise"]


@pytest.mark.parametrize(
    ("wrong", "options"),
    [
        (EVERY_KERNEL, {"dtype": "float16"}),
        (["attention"], {"dtype": "bfloat16", "quantization": "int8"}),
        (["gate"], {"dtype": "bfloat16", "quantization": "fp8", "fp8_activations": True, "kv_cache_dtype": "fp8"}),
    ],
)
def test_a_wrong_kernel_refuses_to_start_and_names_itself_and_the_gpu(computing, one_layer, wrong, options):
    message = computing("start_with_wrong_kernels", one_layer.source, wrong, options)
    assert "Stand-in H100" in message
    assert set(re.findall(r"(\w+) by \d", message)) == set(wrong)


def test_the_self_check_can_be_switched_off(computing, one_layer):
    options = {"self_check": False, "enforce_eager": True}
    assert computing("start_with_wrong_kernels", one_layer.source, ["gate"], options) is None


@pytest.mark.parametrize("fault", ["empty", "frozen", "frozen if mixed", "refused", None])
def test_a_bad_graph_falls_back_to_eager_steps_with_a_warning(computing, one_layer, fault):
    seen = computing("serve_with_graphs", one_layer.source, one_layer.adapters["A"], fault)
    for result, name in zip(seen["results"], ["A", None], strict=True):
        one_layer.check(result, name)
    warned = any(re.match(f"{BAD_GRAPH} on Stand-in H100", text) for text in seen["warnings"])
    assert (seen["stats"].graph_fallback, warned, seen["replays"]) == ((True, True, 0) if fault else (False, False, 3))
    assert (seen["stats"].failed_steps, seen["bytes after close"]) == (0, 0)


def test_the_general_model_passes_its_checks_and_frees_its_memory(computing, one_layer):
    result, failed_steps, bytes_held = computing(
        "serve_with_the_general_model", one_layer.source, one_layer.adapters["A"]
    )
    one_layer.check(result, "A")
    assert (failed_steps, bytes_held) == (0, 0)


def test_sleep_gives_the_driver_every_byte_and_new_graphs_are_right(computing, one_layer):
    """The stand-in never uses an address twice, so a graph from before would read zeros."""
    seen = computing("sleep_and_wake_up", one_layer.source, one_layer.adapters["A"])
    assert seen["awake"]["used_bytes"] > 64 << 20
    assert (seen["asleep"]["used_bytes"], seen["asleep"]["live_graphs"]) == (0, 0)
    message, still_asleep = seen["refusal"]
    assert "too little device memory" in message and still_asleep
    assert seen["refused"]["used_bytes"] == 0
    for result, name in zip(seen["results"], ["A", None], strict=True):
        one_layer.check(result, name)
    assert (seen["replays"], seen["stats"].graph_fallback, seen["stats"].failed_steps) == (2, False, 0)
    assert seen["woken"]["live_graphs"] == seen["awake"]["live_graphs"] > 0
    assert seen["closed"]["used_bytes"] == 0
