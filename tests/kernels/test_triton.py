"""The GPU path: the whole engine on the Triton kernels, graph safety, and compilation for real GPUs."""

import inspect
import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from polyrank import ConfigError, EngineConfig
from polyrank.core.kv_cache.groups import FULL_ATTENTION_ONLY, NULL_PAGE
from polyrank.core.scheduler.output import SchedulerOutput
from polyrank.core.worker.memory_plan import plan_capacity
from polyrank.core.worker.self_check import check_kernels
from polyrank.kernels.interface import EXPERT_ENTRY, Heads, PagedRows
from tests.support import tiny, tiny_families
from tests.support.engines import greedy, random_prompt, together
from tests.support.internals import runner_of
from tests.support.kinds import KindsOracle, check_kinds
from tests.support.media import check
from tests.support.oracle import Oracle, reported
from tests.support.paths import SUPPORT
from tests.support.pictures import picture, says
from tests.support.tiny_media import GEMMA_SHAPE

pytest.importorskip("triton")

from polyrank.bench.gpu.plan import HYBRID, tiny_plan
from polyrank.bench.synthetic_model import SyntheticModel
from polyrank.kernels.triton import TritonKernels
from polyrank.kernels.triton.comparison import compared
from tests.support.capture import RecordingKernels, UnsafeToCapture

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="real CUDA graphs are tested instead")


@pytest.fixture
def start_on_triton(start, monkeypatch):
    """With real CUDA graphs on a GPU; otherwise in the interpreter, with recorded ones."""

    def start_on_triton(*arguments, **options):
        with monkeypatch.context() as patch:
            if not torch.cuda.is_available():
                patch.setattr("polyrank.kernels.triton.TritonKernels", RecordingKernels)
            return start(*arguments, kernels="triton", depth=2, **options)

    return start_on_triton


def assert_same(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert result.choices[0].token_ids == other.choices[0].token_ids
        values, others = (reported(each.choices[0].tokens)[0] for each in (result, other))
        assert (values - others).abs().max() < 1e-4


def test_captured_steps_equal_the_reference_for_adapters_loaded_later(start, start_on_triton, lm):
    """sglang#28371: one, then four, then one adapter in the batch. Three requests also leave a padding row."""
    engine = start_on_triton(lm, [], max_num_seqs=4, max_num_batched_tokens=32)
    before = engine.stats()
    reference = start(lm, kernels="reference", device="cpu", enforce_eager=True)

    def run(adapters, seed):
        requests = [greedy(random_prompt(3 + 5 * index, seed), name, 5) for index, name in enumerate(adapters)]
        results = together(engine, requests)
        assert_same(results, reference.batch(requests))
        for result, name in zip(results, adapters, strict=True):
            lm.check(result, name)

    engine.add_adapter("A", lm.adapters["A"])
    run(["A"], seed=0)
    for name in "BCD":
        engine.add_adapter(name, lm.adapters[name])
    run(["C", "B", "A", "D"], seed=1)
    run(["D"], seed=2)
    run(["B", None, "C"], seed=1)
    run([None, None, None], seed=3)
    assert engine.widest_mix == 4
    assert engine.stats().graph_captures == before.graph_captures == 3 * (3 + 2)  # and two of tokens
    assert engine.stats().graph_replays - before.graph_replays == sum(engine.stats().steps_by_adapters.values())


def test_a_hybrid_with_expert_adapters_in_captured_steps(start_on_triton, tmp_path):
    two_layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    narrow = {"num_experts": 3, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    oracle = Oracle(tiny_families.build(tmp_path / "model", "qwen3_5_moe", **two_layers, **narrow), tmp_path)
    engine = start_on_triton(tiny_families.make_adapters(oracle), ["A", "B"], max_num_seqs=2, max_num_batched_tokens=8)
    before = engine.stats().graph_replays
    results = together(engine, [greedy(random_prompt(3), "A", 3), greedy(random_prompt(7), "B", 2)])
    for result, name in zip(results, "AB", strict=True):
        oracle.check(result, name)
    assert engine.stats().graph_replays > before


@pytest.fixture
def random_hybrid():
    """Two layers with experts: Gated DeltaNet, and attention."""
    on_gpu = torch.cuda.is_available()
    kernels = (TritonKernels if on_gpu else RecordingKernels)(torch.device("cuda" if on_gpu else "cpu"), torch.float16)
    return tiny_plan().family_model(HYBRID, kernels)


def test_a_graph_s_padding_rows_write_only_to_the_null_page(random_hybrid):
    """Three sequences in a graph for four. Batch slot 0, which padding names, has a sequence that is not among them."""
    synthetic = SyntheticModel(random_hybrid, sequences=4, length=16, step_tokens=4, ranks=[])
    cache = synthetic.runner.forward.cache
    kv = cache.kv.clone()
    states = cache.states.clone()
    chunks = synthetic.step([None] * 4, start=5).chunks[1:]
    synthetic.runner.launch(SchedulerOutput(chunks=chunks))()
    assert synthetic.runner.graphs.replays == 1
    written = {(page, token) for _, page, _, _, token, _ in (cache.kv != kv).nonzero().tolist()}
    assert written == {(NULL_PAGE, 0)} | {(chunk.pages[0], 5) for chunk in chunks}
    assert (cache.states != states).any(dim=1).tolist() == [False, True, True, True]


def test_the_self_check_names_the_wrong_kernels_of_a_hybrid_and_no_others(random_hybrid, monkeypatch):
    """The experts' only fault is that all of them take the first one's LoRA."""
    wrong = {"route": 1, "convolve": 0, "delta_rule": 0, "normalise": 0, "select_columns": 0}  # which output
    experts = TritonKernels.experts

    def off_by_a_tenth(kernel, output):
        def call(kernels, *arguments):
            kernel(kernels, *arguments)
            arguments[output].mul_(1.1)

        return call

    def without_strides(kernels, out, x, chosen, weights, layer, rows):
        entries = rows.table.entries.clone()
        entries[..., EXPERT_ENTRY.index("a_stride") :] = 0
        experts(kernels, out, x, chosen, weights, layer, replace(rows, table=replace(rows.table, entries=entries)))

    for name, output in wrong.items():
        monkeypatch.setattr(TritonKernels, name, off_by_a_tenth(getattr(TritonKernels, name), output))
    monkeypatch.setattr(TritonKernels, "experts", without_strides)
    monkeypatch.setattr(TritonKernels, "sample", lambda kernels, tokens, logits, inputs: tokens.copy_(logits.argmax(1)))
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    limits = SimpleNamespace(adapter_pages=9, adapter_rank=4, step_tokens=5)
    with pytest.raises(ConfigError) as error:
        check_kernels(random_hybrid, limits, length=5)
    assert set(re.findall(r"(\w+) by \d", str(error.value))) == {*wrong, "experts"}
    assert "sample by inf" in str(error.value)


@without_gpu
def test_the_comparison_lets_any_row_win_a_slot_that_several_write():
    """A layer that shares another's KV sends all its rows to one slot of the null page. On a GPU they race."""

    class LastRowFirst(TritonKernels):
        def rotate_and_store(self, qkv, cache, rows, *rest):
            for row in reversed(range(len(qkv))):
                super().rotate_and_store(qkv[row, None], cache, replace(rows, slots=rows.slots[row, None]), *rest)

    kernels = LastRowFirst(torch.device("cpu"), torch.float32)
    heads = Heads(1, 1, 16)
    cache = torch.zeros(2, *kernels.kv_page_shape(heads))
    rows = PagedRows(torch.tensor([0, 0, 17], dtype=torch.int32), None, None, tile_rows=1)
    with compared(kernels) as errors:
        kernels.rotate_and_store(torch.randn(3, 48), cache, rows, heads, torch.zeros(3, 0), ())
    assert errors == {"rotate_and_store": 0}


def test_images_and_tower_adapters_on_triton(start_on_triton, vlm):
    engine = start_on_triton(vlm, max_num_seqs=2, enforce_eager=True)
    messages, adapters = says(picture(0), "Hi"), ["tower", None]
    untiled = {"do_image_splitting": False}
    results = together(engine, [greedy(messages, name, 3, mm_processor_kwargs=untiled) for name in adapters])
    for result, name in zip(results, adapters, strict=True):
        vlm.check(result, name, vlm.inputs(messages, **untiled)[1])


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_two_way_blocks_and_m_rope_on_triton(start_on_triton, families, name):
    oracle = families(name)
    engine = start_on_triton(oracle, ["decoder"], max_num_seqs=1, max_num_batched_tokens=24)
    check(engine, oracle, [([picture(0, (64, 96)), "Hi"], "decoder")])
    assert engine.stats().graph_replays == sum(engine.stats().steps_by_adapters.values())


def test_dora_tables_and_norms_in_a_captured_step(start_on_triton, tmp_path):
    shape = GEMMA_SHAPE | {"num_hidden_layers": 1}
    oracle = KindsOracle(tiny.text_model(tmp_path / "model", "gemma3_text", **shape), tmp_path)
    norms = ["q_norm", "post_attention_layernorm", "model.norm"]
    oracle.make_adapter(
        "x", use_dora=True, target_modules=["embed_tokens", "lm_head", "v_proj"], modules_to_save=norms, added=2
    )
    check_kinds(start_on_triton(oracle, max_num_seqs=2, max_num_batched_tokens=32, max_added_tokens=2), oracle, [1], 3)


def test_the_general_model_on_triton(start_on_triton, tmp_path):
    settings = {"num_hidden_layers": 2, "head_dim": 16, "sliding_window": 5, "attn_logit_softcapping": 1.5}
    oracle = Oracle(tiny.text_model(tmp_path / "model", "gemma2", **settings), tmp_path)
    oracle.make_adapter("A", target_modules=["q_proj"])
    engine = start_on_triton(oracle, max_num_seqs=2, max_num_batched_tokens=32, self_check=False)
    oracle.check(engine.batch([greedy(random_prompt(22), "A", 2)])[0], "A")


def test_gpu_pools_stay_within_the_memory_allowed(start, lm, monkeypatch):
    engine = start(lm, [], kernels="reference", device="cpu")
    model = runner_of(engine).model
    monkeypatch.setattr(model.decoder.kernels, "device", torch.device("cuda"))
    monkeypatch.setattr(model.decoder.kernels, "empty", lambda shape, dtype: torch.empty(shape, dtype=dtype))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (60 << 30, 80 << 30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 16 << 30)
    layout = model.layout
    for share, left in (0.5, 24 << 30), (1.0, 60 << 30):
        limits, _ = plan_capacity(
            EngineConfig(model="", gpu_memory_utilization=share), model, [], [], 512, FULL_ATTENTION_ONLY
        )
        assert left - (3 << 30) < limits.kv_pages * 8192 + limits.adapter_pages * layout.page_bytes < left - (1 << 30)
    with pytest.raises(ConfigError, match="--gpu-memory-utilization"):
        plan_capacity(EngineConfig(model="", gpu_memory_utilization=0.2), model, [], [], 512, FULL_ATTENTION_ONLY)

    def adapter_pages(length, **options):
        return plan_capacity(EngineConfig(model="", **options), model, [], [], length, FULL_ATTENTION_ONLY)[
            0
        ].adapter_pages

    long = 1 << 20  # the KV cache could use all the memory
    assert adapter_pages(long) == 64 * layout.lora_pages(16) < adapter_pages(512) / 10
    assert adapter_pages(long, max_loras=20, max_lora_rank=64) == 20 * layout.lora_pages(64)
    assert adapter_pages(long, max_loras=1, max_lora_rank=8) == layout.most_pages(8)


@without_gpu
@pytest.mark.parametrize(
    "hazard",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: bool(x[0] > 0),
        lambda x: x[: int(x[0])],
        lambda x: x[x > 0],
        lambda x: x.__setitem__(x > 0, x[0]),
        lambda x: x.nonzero(),
        lambda x: x.numpy(),
        lambda x: x.cpu(),
        lambda x: x + torch.tensor([1.0]),
        lambda x: x.repeat_interleave(x.long()),
    ],
)
def test_recording_refuses_what_capture_would(hazard):
    x = torch.ones(4)
    with pytest.raises(UnsafeToCapture):
        RecordingKernels(x.device, x.dtype).capture(lambda: hazard(x))


@without_gpu
def test_a_replay_sees_new_contents_but_no_python_state():
    kernels = RecordingKernels(torch.device("cpu"), torch.float32)
    state = {"source": torch.ones(2, 4), "factor": 2}
    source, index, out = state["source"], torch.zeros(1, dtype=torch.int32), torch.zeros(1, 4)
    replay = kernels.capture(lambda: kernels.gather(out, state["source"] * state["factor"], index))
    state.update(source=torch.zeros(2, 4), factor=100)
    source[1], index[0] = 5, 1
    replay()
    assert out.tolist() == [[10] * 4]


STREAMING = "shrink", "attention", "multiply_codes", "multiply_experts", "shrink_experts", "scan_chunks"
MULTIPLYING = "expand", "adapt_embedding", "adapt_head", "expand_experts", "prepare_chunks"
ONLY_FOR_SM_90 = (
    "experts|route|sort_pairs|find_stacks|convolve|step_tokens|chunks|normalise|select_columns|scale_logits|round_rows"
    "|penalise|apply_masks|sample"
)


def test_every_kernel_compiles_without_spilling_for_sm_80_and_sm_90():
    import polyrank.kernels.triton as package

    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # it takes time, and changes no instruction
    command = [sys.executable, SUPPORT / "compile_triton.py", "80", "90"]
    reports = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    modules = [module for module in vars(package).values() if inspect.ismodule(module)]
    members = {name: value for module in modules for name, value in vars(module).items()}
    kernels = {name for name, value in members.items() if hasattr(value, "fn") and not name.startswith("_")}
    compiled = {arch: {report["kernel"] for report in reports if report["architecture"] == arch} for arch in (80, 90)}
    assert compiled[90] == kernels
    assert compiled[80] == {name for name in kernels if not re.search(ONLY_FOR_SM_90, name)}
    for report in reports:
        assert report["spilled"] == 0, report
        assert report["shared"] <= 99 << 10, report  # the least that any GPU of these generations has
        streams = report["kernel"] in STREAMING
        assert report["copies_ahead"] or not streams, report
        multiplies = streams or report["kernel"] in MULTIPLYING
        assert report["tensor_cores"] == (multiplies and report["type"] != "fp32"), report  # no TF32
