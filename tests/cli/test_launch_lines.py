"""Launch lines of the kind that vLLM's users publish."""

import json
import os
import shlex
import socket
import sys

import httpx
import pytest

from polyrank import ConfigError
from polyrank.cli import main
from polyrank.cli.flags import engine_options
from polyrank.core.config import EngineConfig
from tests.support.serving import launched, serving


@pytest.fixture
def read(monkeypatch, caplog):
    """A line's settings, as the server would start with them, and the flags that got a notice."""
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def read(line):
        seen = []
        monkeypatch.setattr("polyrank.cli.serve._run", lambda arguments, _: seen.append(arguments))
        main(["serve", *shlex.split(line)])
        config = EngineConfig(**engine_options(seen[0]))
        return vars(seen[0]) | dict(config) | dict(os.environ), {each.split()[0] for each in caplog.messages}

    return read


@pytest.mark.parametrize(
    ("line", "honoured", "ignored"),
    [
        ("--language-model-only org/m", {"limit_mm_per_prompt": {"image": 0, "video": 0, "audio": 0}}, ""),
        (
            "org/m --enable-lora --max-loras 4 --max-lora-rank 8 --lora-modules a=org/x b=org/y",
            {"max_loras": 4, "max_lora_rank": 8, "lora_modules": [("a", "org/x"), ("b", "org/y")]},
            "",
        ),
        (
            "--max-lora-rank 64 --model org/m --enable-lora --lora-modules a=/x --dtype half --swap-space 16",
            {"dtype": "float16"},
            "--swap-space",
        ),
        (
            "org/m --dtype auto --api-key k --tensor-parallel-size 1 --max_model_len 2000 --gpu_memory_utilization=0.8",
            {"api_key": "k", "max_model_len": 2000, "gpu_memory_utilization": 0.8},
            "",
        ),
        (
            "org/m --enable-lora --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 "
            """--max-model-len 32K --default-chat-template-kwargs '{"enable_thinking": false}'""",
            {
                "tool_call_parser": "hermes",
                "max_model_len": 32768,
                "default_chat_template_kwargs": {"enable_thinking": False},
            },
            "",
        ),
        (
            "--trust-remote-code org/m --enable-lora --max-lora-rank 320 --lora-extra-vocab-size 512 --max-loras 2 "
            "--limit-mm-per-prompt audio=3,image=3 --max-model-len 128k",
            {"max_added_tokens": 512, "limit_mm_per_prompt": {"audio": 3, "image": 3}, "max_model_len": 128000},
            "--trust-remote-code",
        ),
        (
            "org/m -q awq_marlin --enable-lora --fully-sharded-loras --max-cpu-loras 32 --lora-dtype auto -tp 1 -O3",
            {"quantization": "awq_marlin", "max_cpu_loras": 32},
            "--fully-sharded-loras --compilation-config",
        ),
        (
            "org/m --host 0.0.0.0 --port 80 --served-model-name m --disable-log-requests --enable-chunked-prefill "
            "--enable-prefix-caching --block-size 32 --download-dir /models --seed 42 --kv-cache-dtype fp8_e4m3",
            {"port": 80, "kv_cache_dtype": "fp8", "served_model_name": ["m"], "HF_HUB_CACHE": "/models", "seed": 42},
            "--block-size",
        ),
        (
            """org/m --enable-lora --lora-modules '{"name": "a", "path": "/x", "base_model_name": "org/m"}' """
            "--generation-config vllm --logprobs-mode processed_logprobs --max-logprobs 100 --max-model-len -1",
            {"lora_modules": [("a", "/x")], "generation_config": "vllm", "max_model_len": None},
            "--max-logprobs",
        ),
        (
            "org/m --enable-lora --enable-tower-connector-lora "
            "--limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video=0 "
            "--mm-processor-cache-gb 0 --chat-template-content-format openai --async-scheduling",
            {
                "limit_mm_per_prompt": {"image": 2, "video": 0},
                "mm_processor_cache_gb": 0,
                "chat_template_content_format": "openai",
                "async_scheduling": True,
            },
            "",
        ),
        (
            "--cuda-graph-sizes 1 2 4 --model=org/m --distributed-executor-backend mp --uvicorn-log-level warning "
            """--override-generation-config '{"temperature": 0.6}' --enforce-eager --task generate""",
            {"override_generation_config": {"temperature": 0.6}, "enforce_eager": True},
            "--cuda-graph-sizes --distributed-executor-backend --uvicorn-log-level",
        ),
    ],
)
def test_a_flag_is_honoured_or_gets_a_notice(read, line, honoured, ignored):
    settings, noticed = read(line)
    assert {name: settings[name] for name in ("model", *honoured)} == {"model": "org/m", **honoured}
    assert noticed == set(ignored.split())


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--tp-size 2", "--tensor-parallel-size"),
        ("--kv-cache-dtype fp8_e5m2", "Use fp8"),
        ("--kv-cache-dtype fp8 --calculate-kv-scales", "checkpoint's scales"),
        ("--load-format bitsandbytes", "safetensors"),
        ("--rope-scaling '{}'", "config.json"),
        ("--ssl-keyfile key.pem", "proxy"),
        ("--lora-paths a=/x", "Use --lora-modules"),
        ("--port 9 --metrics-port 9", "differ"),
    ],
)
def test_or_is_refused_with_its_replacement(read, flags, remedy):
    with pytest.raises(SystemExit, match=remedy):
        read(f"org/m {flags}")


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("org/m --served-model-name a b", ["a", "b"]),
        ("--served-model-name a b --model org/m", ["a", "b"]),
        ("--served-model-name a org/m", ["a"]),
    ],
)
def test_served_names(read, line, names):
    settings, _ = read(line)
    assert (settings["model"], settings["served_model_name"]) == ("org/m", names)


def test_a_config_file_is_read_the_same_way(read, tmp_path):
    (tmp_path / "vllm.yaml").write_text(
        "model: org/m\ndtype: half\nswap_space: 4\nenable-lora: true\nmax-model-len: 1K\n"
    )
    settings, noticed = read(f"--config {tmp_path}/vllm.yaml")
    assert (settings["dtype"], settings["max_model_len"], noticed) == ("float16", 1024, {"--swap-space"})


def test_sampling_defaults_and_the_seed(start, lm, tmp_path):
    def answers(**options):
        engine = start(lm, [], **options)
        return [engine.generate([1, 2], max_tokens=9, ignore_eos=True).choices[0].token_ids for _ in range(2)]

    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "do_sample": true}')
    best = answers(generation_config=str(tmp_path))
    assert (
        best
        == answers(override_generation_config={"temperature": 0})
        == [lm.logprobs(None, [1, 2], best[0]).argmax(1).tolist()] * 2
    )
    assert (seeded := answers(seed=1)) == answers(seed=1) and seeded[0] != seeded[1]
    for options in (
        {"generation_config": "x"},
        *({"override_generation_config": each} for each in ({"top_p": 2}, {"beams": 2})),
    ):
        with pytest.raises(ConfigError, match=r"generation.config"):
            start(lm, [], **options)


def test_max_new_tokens_is_the_length_of_an_answer_that_has_no_other(start, lm):
    """vllm#11976"""
    engine = start(lm, [], override_generation_config={"max_new_tokens": 20}, max_model_len=40)

    def length(route, **body):
        return http.post(f"/v1/{route}", json={"ignore_eos": True, **body}).json()["usage"]["completion_tokens"]

    with serving(engine) as http:
        assert length("chat/completions", messages=[{"role": "user", "content": "?"}]) == 20
        assert length("completions", prompt=[1]) == 20
        assert length("completions", prompt=[1] * 37) == 3
        assert length("completions", prompt=[1], min_tokens=21) == 21
        assert length("completions", prompt=[1], max_tokens=22) == 22
    with pytest.raises(ConfigError, match="bad max_new_tokens"):
        start(lm, [], override_generation_config={"max_new_tokens": 0})


def test_json_logs_and_the_metrics_port(lm, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--admin-key k --metrics-port {port} --log-format json --enable-log-requests --swap-space 1".split()
    command = [
        sys.executable,
        "-m",
        "polyrank",
        "serve",
        lm.source,
        *flags,
        "--lora-modules",
        f'a"\\={lm.adapters["A"]}',
    ]
    with launched(command, tmp_path / "log") as http, httpx.Client(base_url=f"http://127.0.0.1:{port}") as other:
        headers = {"authorization": "Bearer k", "x-request-id": "mine"}
        reply = http.post("/v1/completions", json={"model": 'a"\\', "prompt": "secret"}, headers=headers).json()
        assert http.get("/metrics").status_code == 401
        assert "polyrank_prompt_tokens_total 6.0" in other.get("/metrics").text
        assert {other.get(path, headers=headers).status_code for path in ("/v1/models", "/health")} == {404}
    text = (tmp_path / "log").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    (request,) = [each["request"] for each in lines if each["logger"] == "polyrank.requests"]
    assert (request["id"], request["request_id"], request["adapter"]) == (reply["id"], "mine", 'a"\\')
    assert {each["level"] for each in lines} >= {"INFO", "WARNING"} and "secret" not in text
