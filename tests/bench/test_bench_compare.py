"""`polyrank bench compare`, on tiny models. The started peer is a second Polyrank server."""

import json
import shutil
import sys
from xml.etree import ElementTree

import psutil
import pytest
import safetensors.torch
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from polyrank.bench.compare.comparison import RATE, Comparison, RunLimits, cases_of
from polyrank.bench.compare.fixtures import Fixtures
from polyrank.bench.compare.peers import Peer, Started
from polyrank.bench.compare.report import markdown, ratios
from polyrank.bench.compare.static_batch import StaticBatches
from polyrank.bench.serving.client import BenchError
from polyrank.bench.serving.process import Process
from polyrank.bench.serving.workloads import Workload
from polyrank.cli import main
from tests.support.engines import eventually, greedy
from tests.support.oracle import Oracle
from tests.support.serving import serving
from tests.support.tiny_families import build

SIZES = {"requests": 4, "concurrency": 2, "adapters": 2, "prompt_tokens": 12, "output_tokens": 3, "pictures": 2}
FLAGS = [word for name, value in SIZES.items() for word in (f"--{name.replace('_', '-')}", str(value))]


@pytest.fixture(autouse=True)
def small_vocabulary(monkeypatch):
    monkeypatch.setattr("polyrank.bench.serving.workloads._TOKENS", range(32, 256))


def with_adapters(engine, fixtures, *names):
    for name in names:
        engine.add_adapter(name, fixtures.adapter(name))
    return engine


def compared(fixtures, urls, chosen, **limits):
    """The report, and a copy of it from after each run."""
    saved = []
    peers = [Started(name, {fixtures.images: str(http.base_url)}) for name, http in urls.items()]
    usual = {"repeats": 2, "sweep_repeats": 1, "sweep_seconds": 600, "drop_below": 0, "minutes": None}
    models, limits = {fixtures.images: fixtures}, RunLimits(**usual | limits)
    comparison = Comparison(peers, models, chosen, limits, lambda report: saved.append(json.loads(json.dumps(report))))
    comparison.run()
    return comparison.report, saved


def test_the_command_compares_its_own_server_with_a_started_one(start, lm, tmp_path, capsys):
    before, fixtures = psutil.Process().children(), Fixtures(lm.source, tmp_path / "work", images=False)
    engine = with_adapters(start(lm, []), fixtures, "a0", "a1", "s0")
    with serving(engine) as http:
        chosen = "--workloads mixed base ranks --load-sweep 1 2 --adapter-sweep 0 1 5 6 --repeats 2".split()
        main(
            [
                "bench",
                "compare",
                str(tmp_path),
                "--model",
                lm.source,
                "--peer",
                f"twin={http.base_url}",
                *chosen,
                *FLAGS,
            ]
        )
    assert psutil.Process().children() == before
    report, text = json.loads((tmp_path / "results.json").read_text()), (tmp_path / "results.md").read_text()
    mixed, base, ranks = (case["servers"] for case in report["workloads"].values())
    assert [len(cell[f"{RATE}_by_run"]) for cell in mixed.values()] == [2, 2]
    assert list(ranks) == ["polyrank"]
    assert {(each["workload"], each["against"]): each["ratio"] for each in report["ratios"]} == {
        ("mixed", "twin"): mixed["polyrank"][RATE] / mixed["twin"][RATE],
        ("base", "twin"): base["polyrank"][RATE] / base["twin"][RATE],
        ("mixed", "polyrank on base"): mixed["polyrank"][RATE] / base["polyrank"][RATE],
        ("ranks", "polyrank on mixed"): ranks["polyrank"][RATE] / mixed["polyrank"][RATE],
    }
    sweep = report["adapters"]
    assert [case["workload"]["requests"] for case in sweep.values()] == [4, 4, 5, 6]
    assert all(case["servers"]["polyrank"][RATE] > 0 for case in sweep.values())
    stops = [case["servers"]["twin"].get("failure") for case in sweep.values()]
    assert stops == [None, None, "It lists no adapter named s1", "It stopped at an earlier point"]
    assert "no adapter named s1" in text
    assert text in capsys.readouterr().out
    for name, label in {"adapters": "twin (measured to 1)", "load": "twin", "memory": "ranks"}.items():
        assert label in ElementTree.parse(tmp_path / f"{name}.svg").getroot().itertext()


def test_servers_take_turns_and_each_run_is_saved(start, lm, tmp_path):
    fixtures = Fixtures(lm.source, tmp_path, images=False)
    with serving(engine := start(lm, [])) as http:
        _, saved = compared(fixtures, {"polyrank": http, "twin": http}, cases_of(["base"], [], [], SIZES))
    runs = [[len(cell[f"{RATE}_by_run"]) for cell in each["workloads"]["base"]["servers"].values()] for each in saved]
    assert runs == [[1], [1, 1], [2, 1], [2, 2]]
    assert engine.stats().generated_tokens == 2 * (2 * 2 + 2 * 4 * 3)


def test_limits_cut_runs_and_say_so(start, lm, tmp_path):
    fixtures = Fixtures(lm.source, tmp_path, images=False)
    with serving(with_adapters(start(lm, []), fixtures, "s0")) as http:
        urls, chosen = {"polyrank": http, "one": http, "two": http}, cases_of(["base"], [], [0, 1], SIZES)
        report, _ = compared(fixtures, urls, chosen, drop_below=1, sweep_seconds=1e-9)
        late, _ = compared(fixtures, urls, chosen, minutes=1e-12)
    ours, *peers = report["workloads"]["base"]["servers"].values()
    assert len(ours[f"{RATE}_by_run"]) == 2
    assert all((len(cell[f"{RATE}_by_run"]) == 1) == bool(cell["notes"]) for cell in peers)
    assert any(cell["notes"] for cell in peers)
    assert ["failure" in cell for cell in report["adapters"]["1"]["servers"].values()] == [False, True, True]
    assert "over --sweep-seconds" in markdown(report)
    assert (ratios(late), markdown(late).count("minutes were over")) == ([], 9)


def test_a_peer_whose_adapter_does_nothing_gets_no_figure(start, lm, tmp_path):
    fixtures = Fixtures(lm.source, tmp_path, images=False)
    idle = shutil.copytree(fixtures.adapter("a1"), tmp_path / "idle")
    tensors = safetensors.torch.load_file(file := idle / "adapter_model.safetensors")
    safetensors.torch.save_file({name: 0 * tensor for name, tensor in tensors.items()}, file)
    (engine := with_adapters(start(lm, []), fixtures, "a0")).add_adapter("a1", idle)
    with serving(engine) as http:
        report, _ = compared(fixtures, {"idle": http}, cases_of(["mixed"], [], [], SIZES))
    cell = report["workloads"]["mixed"]["servers"]["idle"]
    assert cell == {"notes": [], "failure": "The adapter a1 gives the base model's answer"}


def test_images_are_new_in_each_run_and_a_peer_without_adapters_is_labelled(start, vlm, tmp_path):
    fixtures = Fixtures(vlm.source, tmp_path, images=True)
    engine = with_adapters(start(vlm, []), fixtures, "a0", "a1")
    with serving(engine) as ours, serving(start(vlm, [])) as plain:
        report, _ = compared(fixtures, {"polyrank": ours, "plain": plain}, cases_of(["images"], [], [], SIZES))
        assert engine.stats().encoder_runs == 1 + 2 * 2  # the adapters leave the tower alone, so they share its work
        main(["bench", "serve", "--url", str(ours.base_url), "--workload", "images", "--repeats", "1", *FLAGS])
        assert engine.stats().encoder_runs == 5 + 2 * 2
    (ratio,) = ratios(report)
    assert ratio["notes"] == ["run without adapters, since with them: It lists no adapter named a0"]
    assert [cell["adapted"] for cell in report["workloads"]["images"]["servers"].values()] == [True, False]


def test_static_batches_answer_as_polyrank_does(start, lm, tmp_path):
    fixtures, names = Fixtures(lm.source, tmp_path, images=False), ["a0", None, "s1"]
    engine, batches = with_adapters(start(lm, []), fixtures, "a0", "s1"), StaticBatches(lm.source, "float32", False)
    batches.load({name: fixtures.adapter(name) for name in ("a0", "s1")})
    jobs = list(zip(Workload(requests=3, prompt_tokens=9).prompts(0), names, strict=True))
    timings = batches.run(jobs, 6, 2).timings
    answers = engine.batch([greedy(prompt, name, 6) for prompt, name in jobs])
    assert [timing.text for timing in timings] == [
        batches._tokenizer.decode(each.choices[0].token_ids) for each in answers
    ]
    assert [(timing.tokens, len(timing.arrivals)) for timing in timings] == [(6, 6)] * 3


def test_every_side_gets_the_same_expert_adapters(start, tmp_path):
    oracle = Oracle(build(tmp_path / "model", "granitemoe"), tmp_path)
    fixtures, names = Fixtures(oracle.source, tmp_path, images=False), ["e0", None, "e1", "e0"]
    assert cases_of(["experts"], [], [], {"adapters": 2})[0].adapters == ("e0", "e1")
    oracle.adapters = {name: fixtures.adapter(name) for name in ("e0", "e1")}
    engine, batches = start(oracle), StaticBatches(oracle.source, "float32", False)
    batches.load(oracle.adapters)
    jobs = list(zip(Workload(requests=4, prompt_tokens=9).prompts(0), names, strict=True))
    answers = engine.batch([greedy(prompt, name, 6) for prompt, name in jobs])
    for answer, timing, name in zip(answers, batches.run(jobs, 6, 4).timings, names, strict=True):
        oracle.check(answer, name)
        assert timing.text == oracle.processor.decode(answer.choices[0].token_ids)

    stacked = load_file(fixtures.with_stacked_experts("e1") / "adapter_model.safetensors")
    block = "base_model.model.model.layers.1.block_sparse_moe"
    outer = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(oracle.source), oracle.adapters["e1"])
    wrapper = outer.get_submodule(f"{block}.experts")
    for name, layer in ("output_linear", wrapper), ("input_linear", wrapper.base_layer):
        product = stacked[f"{block}.{name}.lora_B.weight"].float() @ stacked[f"{block}.{name}.lora_A.weight"].float()
        torch.testing.assert_close(product, layer.get_delta_weight("default"))


def test_a_process_and_its_children_run_only_in_their_turn(tmp_path):
    process = Process(["sh", "-c", "sleep 600 & wait"], tmp_path / "log")
    try:
        with process.awake():
            eventually((parent := psutil.Process(process.child.pid)).children)
        family = [parent, *parent.children()]
        eventually(lambda: {each.status() for each in family} == {psutil.STATUS_STOPPED})
        with process.awake():
            eventually(lambda: psutil.STATUS_STOPPED not in {each.status() for each in family})
    finally:
        process.close()
    eventually(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in family))


def test_a_peer_that_cannot_start_gives_its_cause_and_is_tried_once(lm, tmp_path):
    class Broken(Peer):
        name = "broken"

        def _start(self, fixtures, adapters, room):
            return self._serve(fixtures, sys.executable, "-c", "raise ValueError('no LoRA here')")

    peer, fixtures = Broken(), Fixtures(lm.source, tmp_path, images=False)
    for _ in range(2):
        with pytest.raises(BenchError, match="status 1: ValueError: no LoRA here"):
            peer.server(fixtures, [], None)
    assert len(list((fixtures.folder / "logs").iterdir())) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--vllm ./nowhere", "nowhere cannot be run"),
        ("--llama-cpp .", "not a checkout of llama.cpp"),
        ("--llama-server x", "need --llama-cpp"),
        ("--dtype polyrank=int4", "not int4"),
        ("--flags vllm=--enforce-eager", "names vllm"),
        ("--peer polyrank=x", "Two servers are named polyrank"),
        ("--workloads --load-sweep --adapter-sweep", "nothing to run"),
        ("--workloads base --model ./nowhere", "not a folder"),
        ("--drop-below 50", "a share"),
    ],
)
def test_bad_flags_end_with_their_cause(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=cause):
        main(["bench", "compare", "out", *flags.split()])
