"""The commands, as a user runs them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from polyrank import Engine
from polyrank.bench.serving.workloads import Workload
from polyrank.cli import build_parser, main
from polyrank.core.config import EngineConfig
from polyrank.demo import MODEL
from tests.support.engines import eventually
from tests.support.internals import (
    scheduler_of,
)
from tests.support.paths import ROOT
from tests.support.serving import launched, serving

POLYRANK = [sys.executable, "-m", "polyrank"]
NOT_FOR_PLAIN_SERVING = "av soundfile soxr llguidance alembic psycopg peft aiohttp matplotlib ray".split()
# These stay importable, since transformers would do without them if they were hidden.
SLOW_TO_IMPORT = """accelerate fsspec boto3 sympy triton torchvision torch._dynamo torch.distributed.tensor websockets
    sqlalchemy.dialects.postgresql
    transformers.modeling_utils transformers.generation.utils transformers.processing_utils transformers.image_utils
    polyrank.models.general polyrank.models.families.llava polyrank.multimodal.fetch""".split()


def test_a_vllm_launch_line_serves_without_the_libraries_that_it_does_not_use(lm, tmp_path):
    modules = [f"a={lm.adapters['A']}", json.dumps({"name": "b", "path": str(lm.adapters["B"])})]
    flags = "--served-model-name base --dtype float32 --max-model-len 99 --max-num-seqs 4 --enable-lora --max-loras 2"
    flags += " --max-lora-rank 16 --no-enable-prefix-caching --enforce-eager --trust-remote-code --chat-template {{7}}"
    hide = f"import sys; sys.modules.update(dict.fromkeys({NOT_FOR_PLAIN_SERVING}))"
    imported = tmp_path / "modules"
    record = f"import atexit; atexit.register(lambda: print(*sys.modules, file=open('{imported}', 'w'), flush=True))"
    reads_bert = "event == 'open' and str(given[0]).endswith('modeling_bert.py')"
    watch = f"sys.addaudithook(lambda event, given: {reads_bert} and print('Read BERT'))"
    command = [sys.executable, "-u", "-c", f"{hide}; {record}; {watch}; import polyrank.__main__"]
    command += ["serve", lm.source, *flags.split(), "--lora-modules", *modules]
    with launched(command, tmp_path / "log", env=os.environ | {"POLYRANK_API_KEY": "k"}) as http:
        assert http.get("/v1/models").status_code == 401
        http.headers["authorization"] = "Bearer k"
        cards = http.get("/v1/models").json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [("base", 99), ("a", 99), ("b", 99)]
        body = {"model": "b", "messages": [{"role": "user", "content": ""}], "temperature": 0, "max_tokens": 4}
        reply = http.post("/v1/chat/completions", json=body | {"return_token_ids": True}).json()
    tokens = reply["choices"][0]["token_ids"]
    assert tokens == lm.logprobs("B", list(b"7"), tokens).argmax(1).tolist()
    log = (tmp_path / "log").read_text()
    assert "--trust-remote-code has no effect" in log
    assert log.count("Read BERT") <= 1  # when transformers lists its models' names
    modules = set(imported.read_text().split())
    assert "transformers.models.llama.configuration_llama" in modules
    assert not modules.intersection(SLOW_TO_IMPORT)
    assert "Traceback" not in log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--allow-unauthenticated"),
        (["--admin-key", ""], "empty"),
        (["--max-num-seqs", "many"], "max_num_seqs"),
        (["--limit-mm-per-prompt", '{"imgae": 1}'], "imgae"),
        (["--lora-modules", "x=./nowhere"], "Adapter 'x': './nowhere' is not a folder"),
    ],
)
def test_a_bad_launch_ends_with_its_cause(lm, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["serve", lm.source, "--port", "0", *flags])


def test_help_is_quick_and_every_flag_is_documented(capsys):
    check = "import sys, polyrank.cli; polyrank.cli.build_parser(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
    with pytest.raises(SystemExit):
        build_parser().parse_args(["serve", "--help"])
    manual, text = (ROOT / "docs" / "serving.md").read_text(), capsys.readouterr().out
    for flag in (name.replace("_", "-") for name in EngineConfig.model_fields.keys() - {"model"}):
        assert flag in text
        assert flag in manual


@pytest.fixture
def bench(start, lm, tmp_path, monkeypatch, capsys):
    """A server with three adapters that `bench adapters` wrote, and a way to measure it."""
    monkeypatch.setattr("polyrank.bench.serving.workloads._TOKENS", range(256))
    main(["bench", "adapters", lm.source, str(tmp_path), "--count", "3", "--rank", "4"])
    engine = start(lm, [])
    for line in capsys.readouterr().out.splitlines():
        engine.add_adapter(*line.split("="))
    with serving(engine) as http:

        def run(*flags):
            sizes = "--requests 6 --concurrency 3 --prompt-tokens 20 --output-tokens 5 --repeats 2".split()
            main(["bench", "serve", "--url", str(http.base_url), "--json", str(tmp_path / "out"), *sizes, *flags])
            return json.loads((tmp_path / "out").read_text())

        yield engine, run


@pytest.mark.parametrize("flags", [[], ["--pid", str(os.getpid())]], ids=["metrics", "pid"])
def test_bench_serve_reports_what_the_server_did(bench, capsys, flags):
    engine, run = bench
    report = run("--adapters", "3", "--no-check-adapters", *flags)
    assert report["workload"] == vars(Workload(6, 3, 3, 20, 5))
    assert (engine.stats().generated_tokens, engine.stats().adapter_loads) == ((3 + 2 * 6) * 5, 3)  # with the warm-up
    assert engine.stats().cached_tokens < 20  # prompts are fresh
    assert len(report["output_tokens_per_second_by_run"]) == 2
    assert 0 < report["first_token_ms"]["p50"] <= report["first_token_ms"]["p99"]
    assert report["between_tokens_ms"].keys() == {"p50", "p90", "p99"}
    assert report["peak_memory_bytes"] > 10**8
    assert f"{report['output_tokens_per_second']:.1f}" in capsys.readouterr().out


def test_bench_serve_refuses_figures_that_would_mislead(bench):
    engine, run = bench
    assert run("--adapters", "3")["workload"]["adapters"] == 3
    with pytest.raises(SystemExit, match="needs 16 adapters"):
        run()
    with pytest.raises(SystemExit, match="gives the base model's answer"):
        run("--adapter-names", "base")
    commit = scheduler_of(engine).commit

    def stop_early(step, result):
        for sequence in scheduler_of(engine).running.values():
            sequence.max_length = sequence.prompt_length + 1
        return commit(step, result)

    scheduler_of(engine).commit = stop_early
    with pytest.raises(SystemExit, match="ignore_eos"):
        run("--workload", "base")


def test_bench_pictures_sends_new_pictures_and_repeats_each(start, vlm, tmp_path, capsys):
    engine, file = start(vlm, ["A"]), tmp_path / "out"
    with serving(engine) as http:
        main(
            ["bench", "pictures", "--url", str(http.base_url), "--pictures", "2", "--adapter", "A", "--json", str(file)]
        )
        with pytest.raises(SystemExit, match="answered 404"):
            main(["bench", "pictures", "--url", str(http.base_url), "--adapter", "missing"])
    medians = json.loads(file.read_text())["first_token_ms"]
    assert (engine.stats().encoder_runs, engine.stats().generated_tokens) == (3 + 1, 3 * 3 + 2)
    assert list(medians) == ["cold", "repeated", "other_adapter"]
    assert f"{medians['repeated'] / medians['cold']:.1%}" in capsys.readouterr().out


def test_bench_registry_at_a_small_scale(lm, tmp_path, monkeypatch):
    monkeypatch.setattr("polyrank.bench.serving.workloads._TOKENS", range(20, 256))
    main(["bench", "registry", lm.source, "--fraction", "0.02", "--repeats", "1", "--json", str(tmp_path / "out")])
    report = json.loads((tmp_path / "out").read_text())
    assert list(report) == ["many", "start", "gaps", "activated"]
    assert report["start"]["registered"] == 200
    assert min(report["many"]["adapter_evictions"], report["many"]["adapter_host_loads"]) > 0


def test_bench_tenants_at_a_small_scale(lm, tmp_path, monkeypatch):
    monkeypatch.setattr("polyrank.bench.serving.workloads._TOKENS", range(20, 256))
    main(["bench", "tenants", lm.source, "--seconds", "0.6", "--repeats", "1", "--json", str(tmp_path / "out")])
    report = json.loads((tmp_path / "out").read_text())
    assert list(report) == ["flood", "weights", "system"]
    assert report["system"]["prefills_of_the_system_prompt"] == 1


def run_examples(page):
    manual, names = (ROOT / "docs" / page).read_text(), {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    return names


@pytest.mark.real
def test_the_python_manual_runs(capsys):
    run_examples("python.md")
    assert capsys.readouterr().out.count("Arr, that be") == 3


@pytest.mark.real
def test_the_manual_s_precomputed_picture_is_seen():
    messages = run_examples("media.md")["messages"]
    with Engine(MODEL, kv_cache_memory_bytes=1 << 24) as engine:
        assert "blue" in engine.chat(messages, temperature=0, max_tokens=12).text.lower()


@pytest.mark.real
def test_the_demo_shows_each_adapter_and_its_curl_line_works(tmp_path):
    log = tmp_path / "log"
    with launched([*POLYRANK, "demo"], log, env=os.environ | {"COLUMNS": "200"}) as http:
        eventually(lambda: b"-d '" in log.read_bytes(), seconds=300)
        lines = log.read_text().splitlines()
        _, url, *_, body = command = shlex.split(next(line for line in lines if line.startswith("curl")))
        reply = subprocess.check_output(command) if shutil.which("curl") else http.post(url, content=body).content
    assert "Arr, that be Madrid" in json.loads(reply)["choices"][0]["message"]["content"]
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in lines if "│" in line]
    for name, manner in {"butler": "Very good, madam", "json": '{"answer": ', "pirate": "Arr, that be"}.items():
        first, second = (row for row in rows if row[0] == name)
        assert first[1].startswith(manner)
        assert "red" in first[1]
        assert int(first[2].split()[0]) == 0
        assert int(second[2].split()[0]) > 64
    assert "Requests with the image: 8. Tower runs: 1." in lines
