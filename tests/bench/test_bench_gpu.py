"""The stages of `polyrank bench gpu` in their tiny form, and the tables of tuned tiles."""

import dataclasses
import json
import math

import pytest
import torch

from polyrank.bench.gpu import parts
from polyrank.bench.gpu.parts import Part, run_parts
from polyrank.cli import main
from polyrank.errors import ConfigError, PolyrankError
from tests.support import toy_parts

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is already imported without its interpreter")

from polyrank.bench.gpu import kernel_checks, sampler_check, tuning  # noqa: E402
from polyrank.bench.gpu.plan import HYBRID, LINEAR_FORMATS, SHAPES, tiny_plan  # noqa: E402
from polyrank.kernels.triton import tile_tables  # noqa: E402
from polyrank.kernels.triton.comparison import KERNELS  # noqa: E402
from polyrank.kernels.triton.tiling import Tiling  # noqa: E402
from tests.support.capture import RecordingKernels  # noqa: E402

LLAMA, PHI = SHAPES
HYBRID_KERNELS = {"route", "experts", "convolve", "delta_rule", "normalise", "select_columns"}
DENSE_KERNELS = set(KERNELS) - HYBRID_KERNELS - {"scale_logits"}
PREFILL_KEY = "attention prefill head=16 queries=64"


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Graphs are recorded. Gives each launch's kernel and constants."""
    launches = []

    class Noting(RecordingKernels):
        def launch(self, kernel, *arguments, **constants):
            launches.append((kernel.__name__, constants))
            super().launch(kernel, *arguments, **constants)

    monkeypatch.setattr("polyrank.kernels.triton.TritonKernels", Noting)
    return launches


def test_the_tiny_form_checks_and_measures_everything(tmp_path, capsys, launched, monkeypatch):
    def run_here(worker, part, figures, deadline):
        figures.update(part.run())

    monkeypatch.setattr(parts, "_Worker", type("InProcess", (), {"run": run_here, "close": lambda worker: None}))
    main(["bench", "gpu", "--tiny", "--json", str(tmp_path / "out")])
    report = json.loads((tmp_path / "out").read_text())
    assert report["run"]["complete"] and "roofline" in capsys.readouterr().out
    assert all(math.isfinite(value) for figures in report.values() for value in figures.values())
    assert {"attention", "join_splits", "multiply_codes", "widen_codes"} <= {name for name, _ in launched}
    for shape in LLAMA, PHI:
        assert set(report[f"{shape} checks"]) == {f"{name}_error" for name in (*DENSE_KERNELS, "graph_replay")}
    assert {f"{name}_error" for name in (*HYBRID_KERNELS, "graph_replay")} < set(report[f"{HYBRID} checks"])
    decode = report[f"{LLAMA} decode"]
    assert {"share_of_memory_roofline", "with_adapters_share_of_base", "sgmv_speed_over_gather_and_bmm"} < {*decode}
    assert report[f"{LLAMA} mixed steps"]["eager_steps"] == 0
    assert decode["captures_from_loading_an_adapter"] == 0
    assert all(report[f"{LLAMA} {form} checks"] for form in (*LINEAR_FORMATS, "FP8 KV"))
    assert {"tokens_per_second", "prefill_tokens_per_second"} < set(report[f"{LLAMA} 4-bit"])
    for part, figure in [
        (f"{LLAMA} prefill", "prefill_tokens_per_second"),
        (f"{HYBRID} expert adapters", "with_adapters_share_of_base"),
        (f"{LLAMA} mixed steps", "mixed_step_over_decode_step"),
        (f"{LLAMA} large batch", "with_top_p_share_of_greedy"),
        (f"{LLAMA} uneven contexts", "uneven_step_over_even_step"),
        (f"{LLAMA} adapter uploads", "decode_while_uploading_share_of_quiet"),
        ("Qwen2.5-VL-7B tower", "new_shape_share_of_repeated"),
    ]:
        assert report[part][figure] > 0


def test_a_wrong_kernel_fails_its_check(monkeypatch):
    monkeypatch.setattr("polyrank.kernels.triton.prefill.causal", lambda q, k, v: q)
    with pytest.raises(PolyrankError, match=r"reference: attention by [^,]*$"):
        list(kernel_checks.check_shape(tiny_plan(), LLAMA))


def test_a_wrong_sampler_fails_its_check(monkeypatch):
    def draw_greedily(kernels, tokens, logits, draws):
        tokens.copy_(logits.argmax(1))

    monkeypatch.setattr(RecordingKernels, "sample", draw_greedily)
    with pytest.raises(PolyrankError, match="The sampler differs"):
        list(sampler_check.check_sampler(tiny_plan()))


def toy(*functions):
    return [Part(f"{number} {function.__name__}", function) for number, function in enumerate(functions)]


def test_a_part_that_fails_or_crashes_costs_only_itself():
    saved = []
    report = run_parts(toy(toy_parts.succeed, toy_parts.fail, toy_parts.crash, toy_parts.succeed), 999, saved.append)
    failures = report["failures"]
    assert list(failures) == ["1 fail", "2 crash"]
    assert failures["1 fail"].startswith("ValueError: a wrong result")
    assert failures["2 crash"] == "Its process ended with the status -9"
    first, failed, crashed, last = (report[name]["process"] for name in list(report)[:4])
    assert first == failed != crashed != last
    assert [each["run"]["complete"] for each in saved] == [0, 0, 0, 0, 1]


def test_when_the_time_is_up_a_hanging_part_is_stopped_and_no_other_starts(monkeypatch):
    monkeypatch.setattr(parts, "GRACE_SECONDS", 1)
    monkeypatch.setattr(parts, "_EXIT_SECONDS", 0)
    report = run_parts(toy(toy_parts.hang, toy_parts.succeed), 0, lambda report: None)
    assert list(report) == ["0 hang", "run", "failures"]
    assert report["failures"] == {"0 hang": "It was stopped, as the time was up"}
    assert not report["run"]["complete"]


def test_it_says_that_it_needs_a_gpu_and_which_parts_there_are():
    with pytest.raises(SystemExit, match=r"needs an NVIDIA GPU.*--tiny"):
        main(["bench", "gpu"])
    with pytest.raises(SystemExit, match=r"No part has 'smapler'.*sampler checks"):
        main(["bench", "gpu", "--tiny", "--stage", "check", "--only", "smapler"])


@pytest.fixture
def tune(tmp_path, monkeypatch, launched):
    """Tunes prefill attention by a clock for which 128 keys halve the time, and 8 warps save a hundredth."""

    def seconds(graph):
        graph()
        constants = next(constants for name, constants in reversed(launched) if name == "attention")
        return (0.5 if constants["BLOCK_KEYS"] == 128 else 1) * (0.99 if constants["num_warps"] == 8 else 1)

    def record(kernels, calls):
        """Its replays pass through `launch`, so the clock sees their tiles."""
        tiling = kernels.tiling

        def replay():
            kernels.tiling = tiling
            calls()

        return replay

    monkeypatch.setattr(RecordingKernels, "record", record)
    monkeypatch.setattr(tuning, "call_seconds", lambda plan, *graphs: [seconds(graph) for graph in graphs])
    plan = dataclasses.replace(tiny_plan(), tiles_folder=tmp_path)
    return lambda: dict(tuning.tune_attention(plan, decoding=False))


def test_tuning_adds_a_clearly_faster_choice_to_the_table(tune, tmp_path, monkeypatch):
    earlier = {"expand outputs=64 rows=16": {"columns": 64}}
    tile_tables.add_to_table(tmp_path, "CPU (interpreter)", earlier)
    assert tune()[f"{PREFILL_KEY}: speed_over_default"] == 2
    monkeypatch.setenv("POLYRANK_TILES_DIR", str(tmp_path))
    table = tile_tables.find_table("CPU (interpreter)")
    assert table == earlier | {PREFILL_KEY: {"keys": 128, "warps": 4, "stages": 3, "resident": 3}}
    assert tile_tables.find_table("Another GPU") == {}
    assert Tiling(torch.bfloat16, table).attention(16, 64, False).keys == 128
    assert Tiling(torch.float32, table).attention(16, 64, False).keys == 16


def test_tuning_fails_on_a_choice_that_changes_the_result(tune, tmp_path, monkeypatch):
    launch = RecordingKernels.launch

    def skip_some(kernels, kernel, *arguments, **constants):
        if constants.get("BLOCK_KEYS") != 128:
            launch(kernels, kernel, *arguments, **constants)

    monkeypatch.setattr(RecordingKernels, "launch", skip_some)
    with pytest.raises(PolyrankError, match=r"1 choices do not give the default's result.*'keys': 128"):
        tune()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"tiles": {"shrink inputs=64 rows=16": {"workers": 32}}}',
        '{"tiles": {"shrink inputs=64 rows=16": {"workers": 4.0}}}',
        '{"tiles": {"shrink inputs=64 rows=16": {"wrokers": 4}}}',
        '{"tiles": {"shirnk": {}}}',
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, monkeypatch, text):
    (tmp_path / "NVIDIA-H100-80GB-HBM3.json").write_text(text)
    monkeypatch.setenv("POLYRANK_TILES_DIR", str(tmp_path))
    with pytest.raises(ConfigError, match=r"HBM3\.json is not a table"):
        tile_tables.find_table("NVIDIA H100 80GB HBM3")
