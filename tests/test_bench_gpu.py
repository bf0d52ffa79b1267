"""`polyrank bench gpu`, in its tiny form."""

import json
import math

import pytest
import torch

from polyrank.bench import gpu, gpu_checks, gpu_plan
from polyrank.cli import main
from polyrank.errors import PolyrankError

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton is already imported without its interpreter")

from tests.support.capture import RecordingKernels  # noqa: E402

LLAMA, PHI = gpu_plan.SHAPES


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Graphs are recorded. Gives the names of the kernels launched."""
    names = set()

    class Noting(RecordingKernels):
        def launch(self, kernel, *arguments, **constants):
            names.add(kernel.__name__)
            super().launch(kernel, *arguments, **constants)

    monkeypatch.setattr("polyrank.kernels.triton.TritonKernels", Noting)
    return names


def test_the_tiny_form_checks_and_measures_everything(tmp_path, capsys, launched):
    main(["bench", "gpu", "--tiny", "--json", str(tmp_path / "out")])
    report = json.loads((tmp_path / "out").read_text())
    assert report["run"]["complete"] and "roofline" in capsys.readouterr().out
    assert all(math.isfinite(value) for figures in report.values() for value in figures.values())
    assert {"attention", "join_splits", "multiply_codes", "widen_codes"} <= launched
    for shape in LLAMA, PHI:
        assert set(report[f"{shape} checks"]) == {f"{name}_error" for name in (*gpu_checks.KERNELS, "graph_replay")}
    decode = report[f"{LLAMA} decode"]
    assert {"share_of_memory_roofline", "with_adapters_share_of_base", "sgmv_speed_over_gather_and_bmm"} < {*decode}
    assert decode["captures_from_loading_an_adapter"] == 0
    assert "prefill_tokens_per_second" in report[f"{LLAMA} prefill"]
    assert all(report[f"{LLAMA} {form} checks"] for form in gpu_plan.FORMATS)
    assert {"tokens_per_second", "prefill_tokens_per_second"} < set(report[f"{LLAMA} 4-bit"])


def test_a_wrong_kernel_stops_it(monkeypatch):
    monkeypatch.setattr("polyrank.kernels.triton.prefill.causal", lambda q, k, v: q)
    with pytest.raises(PolyrankError, match=r"reference: attention by [^,]*$"):
        gpu.measure(gpu_plan.tiny_plan(), 999)


def test_it_stops_when_out_of_time():
    report = gpu.measure(gpu_plan.tiny_plan(), 0)
    assert len(report) == 2 and not report["run"]["complete"]


def test_it_says_that_it_needs_a_gpu():
    with pytest.raises(SystemExit, match=r"needs an NVIDIA GPU.*--tiny"):
        main(["bench", "gpu"])
