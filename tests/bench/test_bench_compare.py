"""`polyrank bench compare`, on tiny models. The started peer is a second Polyrank server."""

import asyncio
import contextlib
import json
import re
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import psutil
import pytest
import safetensors.torch
import torch
from aiohttp.test_utils import TestServer
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from polyrank.bench.compare import results
from polyrank.bench.compare.cases import cases_of
from polyrank.bench.compare.comparison import Comparison, RunLimits, in_turn
from polyrank.bench.compare.fixtures import Fixtures
from polyrank.bench.compare.peers import Entry, MistralRs, Peer, Polyrank, Room, Started
from polyrank.bench.compare.ratios import ratios
from polyrank.bench.compare.report import markdown
from polyrank.bench.compare.results import RATE, REQUEST_RATE
from polyrank.bench.compare.servers import HttpServer
from polyrank.bench.compare.static_batch import StaticBatches
from polyrank.bench.serving.client import BenchError, complete, connected
from polyrank.bench.serving.process import Process
from polyrank.bench.serving.relay import relay, write_requests
from polyrank.bench.serving.workloads import Arrival, Targets, Traffic, Workload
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
    peers = [Started(Entry(name), {fixtures.images: str(http.base_url)}) for name, http in urls.items()]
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
        chosen += "--sweep-repeats 1 --dtype twin=float32 --only twin=mixed,base,adapters".split()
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
    assert {(each["workload"], each["against"]): each["ratio"] for each in report["ratios"]} == pytest.approx(
        {
            ("mixed", "twin"): mixed["polyrank"][RATE] / mixed["twin"][RATE],
            ("base", "twin"): base["polyrank"][RATE] / base["twin"][RATE],
            ("mixed", "polyrank on base"): mixed["polyrank"][RATE] / base["polyrank"][RATE],
            ("ranks", "polyrank on mixed"): ranks["polyrank"][RATE] / mixed["polyrank"][RATE],
        },
        rel=5e-4,  # the file has four digits
    )
    assert all(ratio["precisions"] == ["float32", "float32"] for ratio in report["ratios"])
    assert list(report["load"]["1"]["servers"]) == ["polyrank"]
    assert "-m polyrank serve MODEL --device cpu" in mixed["polyrank"]["settings"]
    assert not re.search(r'[ "=]/\w|127\.0\.0\.1', (tmp_path / "results.json").read_text())
    sweep = report["adapters"]
    assert [case["workload"]["requests"] for case in sweep.values()] == [4, 4, 5, 6]
    assert all(case["servers"]["polyrank"][RATE] > 0 for case in sweep.values())
    stops = [case["servers"]["twin"].get("failure") for case in sweep.values()]
    assert stops == [None, None, "It lists no adapter named s1", "It stopped at an earlier point"]
    assert "no adapter named s1" in text
    assert text in capsys.readouterr().out
    labels = {"adapters": "twin, float32 (measured to 1)", "load": "polyrank, float32", "throughput": "ranks"}
    for name, label in labels.items():
        assert label in ElementTree.parse(tmp_path / f"{name}.svg").getroot().itertext()
    main(["bench", "report", str(tmp_path / "results.json")])
    assert capsys.readouterr().out == text + "\n"


def test_servers_take_turns_and_each_run_is_saved(start, lm, tmp_path):
    fixtures = Fixtures(lm.source, tmp_path, images=False)
    with serving(engine := start(lm, [])) as http:
        _, saved = compared(fixtures, {"polyrank": http, "twin": http}, cases_of(["base"], [], [], SIZES))
    runs = [[len(cell.get("runs", ())) for cell in each["workloads"]["base"]["servers"].values()] for each in saved]
    assert runs == [[1, 0], [1, 1], [1, 2], [2, 2]]
    assert engine.stats().generated_tokens == 2 * (2 + 2 * 4) * 3  # the warm-up has answers of full length


@pytest.mark.parametrize(
    ("peers", "orders"), [("abc", "abc bca cab"), ("abcdef", "abcdef cdefab efabcd"), ("a", "a a a")]
)
def test_the_order_of_servers_rotates(peers, orders):
    assert ["".join(in_turn(peers, repeat, 3)) for repeat in range(3)] == orders.split()


def test_arrivals_gives_each_server_the_highest_rate_that_it_sustained(start, lm, tmp_path, monkeypatch):
    offered = defaultdict(list)
    real_offer = HttpServer.offer

    def offer(server, requests, targets):
        """The real trial, with a verdict that does not depend on this machine's speed."""
        rate = next(rate for rate, trace in traces.items() if trace is requests)
        offered[rate].append(requests)
        assert real_offer(server, requests, targets)["sent"] == 4
        return {"sent": 4, "requests": 4, "seconds": 0, "missed": "backlog" if rate > capacity[server._url] else None}

    def arrivals(traffic, rate, *rest, real=Traffic.arrivals):
        traces[rate] = real(traffic, rate, *rest)
        return traces[rate]

    traces = {}
    monkeypatch.setattr(HttpServer, "offer", offer)
    monkeypatch.setattr(Traffic, "arrivals", arrivals)
    monkeypatch.setattr("polyrank.bench.compare.servers._ABORT_SECONDS", 0)
    fixtures = Fixtures(lm.source, tmp_path, images=False)
    chosen = cases_of(["arrivals"], [], [], SIZES, Traffic(requests=4, seconds=1e-3, targets=Targets(600, 600)))
    with serving(with_adapters(start(lm, []), fixtures, "r0", "r1")) as http:
        urls = {
            name: SimpleNamespace(base_url=f"{http.base_url}{path}")
            for name, path in {"polyrank": "", "fast": "/", "slow": "/v1"}.items()
        }
        capacity = {url.base_url: most for url, most in zip(urls.values(), (4.5, 2.1, 0.5), strict=True)}
        starts = {"polyrank": 4, "fast": 2, "slow": 2}
        report, saved = compared(fixtures, urls, chosen, drop_below=0.75, arrival_start=starts)
    ours, fast, slow = report["arrivals"]["arrivals"]["servers"].values()
    assert (ours[f"{REQUEST_RATE}_by_run"], fast[f"{REQUEST_RATE}_by_run"]) == ([4, 4], [2, 2])
    assert slow["failure"].startswith("It sustains under 1.41 requests/s")
    assert [ratio["ratio"] for ratio in ratios(report)] == [2]
    assert "| fast | unstated | 2.00 | 2.00, 2.00 |" in markdown(report)
    assert len(saved[0]["arrivals"]["arrivals"]["servers"]["polyrank"]["trials"]) == 1
    of_fast, of_slow, next_round = offered[2]
    assert of_fast == of_slow
    assert [request.due for request in of_fast] != [request.due for request in next_round]


def test_quantised_servers_are_compared_only_with_their_like():
    precisions = {"polyrank": "bfloat16", "vllm": "float32", "llama.cpp": "float16", "llama.cpp:q8_0": "q8_0"}
    precisions |= {f"polyrank:{precision}": precision for precision in ("float32", "w8a8", "int4")}
    cells = {
        server: {"precision": precision, "notes": [], RATE: rate, f"{RATE}_by_run": [rate, 2]}
        for rate, (server, precision) in enumerate(precisions.items(), 1)
    }
    found = ratios({"workloads": {"base": {"servers": cells}}, "arrivals": {}})
    assert [(ratio["server"], ratio["against"], ratio["equal_precision"]) for ratio in found] == [
        ("polyrank", "llama.cpp", True),
        ("polyrank", "vllm", False),
        ("polyrank:float32", "vllm", True),
        ("polyrank:float32", "polyrank", False),
        ("polyrank:w8a8", "llama.cpp:q8_0", True),
        ("polyrank:w8a8", "polyrank", False),
        ("polyrank:int4", "polyrank", False),
    ]
    assert (found[4]["ratio"], found[4]["ratio_by_run"]) == (1.5, [1.5, 1])


@pytest.mark.parametrize(
    ("precision", "flags", "stated"),
    [(None, "", "float32"), ("w8a8", "", "w8a8"), (None, "--dtype=float16", "float16"), ("float16", "-q fp8", "fp8")],
)
def test_the_stated_precision_follows_the_flags(lm, tmp_path, precision, flags, stated):
    peer = Polyrank(Entry("polyrank", precision, flags.split()))
    assert peer.precision(Fixtures(lm.source, tmp_path, images=False)) == stated


def test_results_name_no_folder_or_host():
    words = ["LD_PRELOAD=/my env/lib/omp.so", "/my env/python", "-m", "/hub/ab12", "--lora", "/w/a0.gguf,/w/a1.gguf"]
    line = results.launch_line([*words, "--host", "10.0.0.1", "--port", "80"], Path("/hub/ab12"))
    assert line == "LD_PRELOAD=omp.so python -m MODEL --lora a0.gguf,..."
    error = "At http://box:80/v1: Cannot connect to host box:80 [('10.0.0.1', 80)] for /v1/models (see /w/logs/a.log)"
    assert results.published(error) == "At ADDRESS Cannot connect to host ADDRESS [ADDRESS] for /v1/models (see a.log)"


MISTRALRS = """
from types import SimpleNamespace as Object
ModelDType = Object(BF16=0, F16=1, F32=2)
Which = Object(Lora=dict, Plain=dict)
ChatCompletionRequest = Object

class Runner:
    def __init__(self, which, **settings):
        self.answers = {None: "base"}

    def load_lora_adapter(self, alias, folder):
        self.answers[alias] = "base" if alias == "a1" else alias

    def send_chat_completion_request(self, request):
        for count in range(1, request.max_tokens + 1):
            usage = Object(prompt_tokens=len(request.messages.encode()), completion_tokens=count)
            delta = Object(content=self.answers[request.adapter])
            yield Object(choices=[Object(delta=delta)], usage=usage if count == request.max_tokens else None)
"""


def test_mistral_rs_is_driven_over_http_with_text_prompts(lm, tmp_path, monkeypatch):
    """The package is a stand-in that has a token for each byte, as the tiny model does, and ignores one adapter."""
    (tmp_path / "mistralrs.py").write_text(MISTRALRS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("polyrank.bench.compare.peers._installed_version", lambda *_: "0")
    peer = MistralRs(Entry("mistral.rs"), Path(sys.executable))
    with contextlib.closing(peer):
        server = peer.server(Fixtures(lm.source, tmp_path, images=False), ["a0"], Room(2, 256, 2, 16))
        with server.awake():
            server.provide(["a0"])
            run, _ = server.run(Workload(requests=3, prompt_tokens=9, output_tokens=2), ["a0"], seed=0)
            with pytest.raises(BenchError, match="a1 gives the base model's answer"):
                server.provide(["a1"])
    assert [(timing.text, timing.tokens) for timing in run.timings] == [("a0a0", 2)] * 3
    assert all(9 <= timing.prompt_tokens <= 11 for timing in run.timings)  # a cut character becomes three bytes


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
    assert cell == {"precision": "unstated", "notes": [], "failure": "The adapter a1 gives the base model's answer"}


def test_images_are_new_in_each_run_and_a_peer_without_adapters_is_labelled(start, vlm, tmp_path):
    fixtures = Fixtures(vlm.source, tmp_path, images=True)
    engine = with_adapters(start(vlm, []), fixtures, "a0", "a1")
    with serving(engine) as ours, serving(start(vlm, [])) as plain:
        report, _ = compared(fixtures, {"polyrank": ours, "plain": plain}, cases_of(["images"], [], [], SIZES))
        assert engine.stats().encoder_runs == 1 + 2 * 2  # the adapters leave the tower alone, so they share its work
        main(["bench", "serve", "--url", str(ours.base_url), "--workload", "images", "--repeats", "1", *FLAGS])
        assert engine.stats().encoder_runs == 5 + 2 * 2
        compared(fixtures, {"polyrank": ours}, cases_of(["new-images"], [], [], SIZES), repeats=1)
        assert engine.stats().encoder_runs == 9 + 2 + 4  # one for each request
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


@pytest.mark.parametrize("own_session", [False, True])
def test_a_process_and_its_children_run_only_in_their_turn(tmp_path, own_session):
    script = f"import subprocess; subprocess.run(['sleep', '600'], start_new_session={own_session})"
    process = Process([sys.executable, "-c", script], tmp_path / "log")
    try:
        with process.awake():
            parent = psutil.Process(process.child.pid)
            eventually(lambda: [child.name() for child in parent.children()] == ["sleep"])
        family = [parent, *parent.children()]
        eventually(lambda: {each.status() for each in family} == {psutil.STATUS_STOPPED})
        with process.awake():
            eventually(lambda: psutil.STATUS_STOPPED not in {each.status() for each in family})
    finally:
        process.close()
    eventually(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in family))


def test_a_peer_that_cannot_start_gives_its_cause_and_is_tried_once(lm, tmp_path):
    class Broken(Peer):
        program = "broken"

        def _start(self, fixtures, adapters, room):
            command = sys.executable, "-c", "raise ValueError('no LoRA here')"
            return HttpServer(fixtures, *self._launch(fixtures, command))

    peer, fixtures = Broken(Entry("broken")), Fixtures(lm.source, tmp_path, images=False)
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
        ("--dtype polyrank=q8_0", "not q8_0"),
        ("--variants vllm:float32", "not NAME:TYPE"),
        ("--only polyrank=arrivals", "names arrivals"),
        ("--arrival-start vllm=2", "names vllm"),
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


def test_the_relay_sends_each_prompt_to_its_adapter(start, lm, tmp_path):
    fixtures = Fixtures(lm.source, tmp_path, images=False)
    engine = with_adapters(start(lm, []), fixtures, "r0", "r1")
    arrivals = [Arrival(0, "One", 5, "r1"), Arrival(0, "Two", 6, "r0")]
    adapters = write_requests(tmp_path / "requests.jsonl", arrivals, fixtures.tokenizer)
    lines = [json.loads(line) for line in (tmp_path / "requests.jsonl").read_text().splitlines()]

    async def send(url):
        async with TestServer(relay(url, None, adapters)) as server, connected(str(server.make_url("")), None) as http:
            with pytest.raises(BenchError, match="not in the file"):
                await complete(http, {"model": "any"}, "Three", 1)
            return [await complete(http, {"model": "any"}, *line.values()) for line in lines]

    with serving(engine) as http:
        timings = asyncio.run(send(str(http.base_url)))
    expected = engine.batch([greedy(arrival.prompt, arrival.adapter, arrival.tokens) for arrival in arrivals])
    assert [timing.text for timing in timings] == [result.choices[0].text for result in expected]
