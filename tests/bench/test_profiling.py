"""The trace, the roofline, the host's benchmark, and the limits of a container."""

import json

import pytest
import torch

from polyrank import ConfigError
from polyrank.bench.kernels.roofline import open_synthetic_model
from polyrank.bench.synthetic_model import Work
from polyrank.cli import main
from polyrank.core.config import EngineConfig
from polyrank.core.worker import host_limits
from tests.support.serving import serving


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True}, {"kernels": "reference"}])
def test_a_trace_has_every_layer_and_only_its_steps(start, lm, tmp_path, options):
    engine = start(lm, ["A"], trace_file=tmp_path / "trace", trace_steps=30, **options)
    with serving(engine) as http:
        for tokens in 4, 60:
            body = {"model": "A", "prompt": "Hello", "max_tokens": tokens, "ignore_eos": True, "stream": True}
            assert http.post("/v1/completions", json=body).is_success
    engine.close()
    spans = [each for each in json.loads((tmp_path / "trace").read_text())["traceEvents"] if each["ph"] == "X"]
    assert {each["cat"] for each in spans} == {"scheduler", "runner", "kernel", "sampler", "http", "text"}
    assert sum(each["name"] == "commit" for each in spans) == 30
    assert all(each["dur"] >= 0 for each in spans)
    steps = [(each["ts"], each["ts"] + each["dur"]) for each in spans if each["name"] in ("prefill", "decode")]
    products = [each["ts"] for each in spans if each["cat"] == "kernel" and each["name"].endswith(("linear", "mm"))]
    assert products and all(any(first <= at <= last for first, last in steps) for at in products[:20])


def test_a_trace_that_cannot_be_written_is_refused_at_start(start, lm, tmp_path):
    with pytest.raises(ConfigError, match="--trace-file"):
        start(lm, trace_file=tmp_path / "missing" / "trace")


def test_a_step_s_work_is_counted_from_the_model_s_parameters(lm):
    synthetic, config = open_synthetic_model(EngineConfig(model=lm.source, dtype="float32"), 64, [8]), lm.model.config
    layers = [each for name, each in lm.model.named_modules() if type(each) is torch.nn.Linear and "lora" not in name]
    weights, head = sum(each.weight.numel() for each in layers), config.vocab_size * config.hidden_size
    adapter = 8 * (
        sum(each.in_features + each.out_features for each in layers) - config.vocab_size - config.hidden_size
    )
    work = synthetic.work(synthetic.step([0, 0, None], 9, 2))
    assert work["linear"].flops == 2 * (6 * (weights - head) + 3 * head)
    assert 4 * weights <= work["linear"].bytes < 4.4 * weights  # panels are padded
    assert work["adapters"] == Work(4 * adapter, 2 * 4 * adapter)
    per_head = 3 * config.num_hidden_layers * config.head_dim
    assert work["attention"] == Work(
        2 * 11 * 4 * per_head * config.num_key_value_heads, 4 * (10 + 11) * per_head * config.num_attention_heads
    )


def test_bench_roofline_at_a_small_scale(lm, tmp_path, capsys):
    main(["bench", "roofline", lm.source, "--fraction", "0.01", "--repeats", "1", "--json", str(tmp_path / "out")])
    report = json.loads((tmp_path / "out").read_text())
    for parts in report["steps"].values():
        assert {kind for kind, each in parts.items() if each.get("share_of_limit")} == {"step", "linear", "attention"}
        assert sum(each["ms"] for kind, each in parts.items() if kind != "step") == pytest.approx(parts["step"]["ms"])
    assert report["high_rank_cost_predicted"] > 1
    assert "GFLOP/s" in capsys.readouterr().out


def test_bench_host_at_a_small_scale(tmp_path):
    main(["bench", "host", "--fraction", "0.03", "--repeats", "1", "--json", str(tmp_path / "out")])
    report = json.loads((tmp_path / "out").read_text())
    streamed = [report.pop(name) for name in list(report) if name.startswith("front end")]
    assert len(streamed) == 3
    assert all(each["tokens_per_core_second"] > 0 and 1 <= each["tokens_per_event"] <= 8 for each in streamed)
    assert len(report) == 7
    assert all(7 <= each["sequences_per_step"] <= 8 and each["median_ms"] > 0 for each in report.values())


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(own, files):
        for name, text in {**files, "own": own}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(host_limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_limits, "OWN_CGROUPS", tmp_path / "own")
    return write


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("own", "files", "threads"),
    [
        ("0::/", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "800000 100000"}, 4),
        ("0::/pod/box", {"other/cpu.max": "100000 100000"}, 64),
        ("4:cpu,cpuacct:/docker/1", version_1("cpu", "300000"), 3),
        ("4:cpu,cpuacct:/job", version_1("cpu,cpuacct/job", "600000") | version_1("cpu", "-1"), 6),
    ],
)
def test_threads_follow_the_cgroup(cgroups, monkeypatch, own, files, threads):
    cgroups(own, files)
    counts = [64]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    host_limits.fit_threads()
    assert counts == [64]
    monkeypatch.delenv("OMP_NUM_THREADS")
    host_limits.fit_threads()
    assert counts[-1] == threads


def test_free_memory_follows_the_cgroup(cgroups):
    limit = host_limits.psutil.Process().memory_info().rss + (100 << 20)
    cgroups("0::/pod/box", {"pod/memory.max": str(limit), "pod/box/memory.max": "max"})
    assert host_limits.free_bytes() == pytest.approx(100 << 20, rel=0.1)
