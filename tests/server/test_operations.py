"""The config file, stopping, and an engine that stalls."""

import hashlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from polyrank import ConfigError
from polyrank.cli import main
from polyrank.cli.config_file import read_config
from polyrank.tenants.settings import ConfiguredTenant
from tests.support.engines import Gate, eventually, is_idle
from tests.support.fork_server import fork
from tests.support.serving import launched, serving
from tests.support.stuck_server import serve_until_stuck
from tests.support.tenants import ASK, Client

KEY, OTHER = "a-long-enough-key", "another-long-enough-key"


def test_a_config_file_serves_and_sigterm_drains(start, lm, tmp_path):
    settings = {"model": lm.source, "served-model-name": "ignored", "max_model_len": 500, "enforce-eager": True}
    settings |= {"admin-key": "boss", "state-dir": str(tmp_path / "state"), "lora-modules": [f"a={lm.adapters['A']}"]}
    settings |= {"max-num-seqs": 1, "drain-seconds": 1, "engine-process": True}
    settings |= {"tenants": {"acme": {"weight": 2, "keys": [KEY]}}}
    (tmp_path / "config.yaml").write_text(yaml.dump(settings))
    command = [
        sys.executable,
        "-m",
        "polyrank",
        "serve",
        "--config",
        tmp_path / "config.yaml",
        "--served-model-name",
        "base",
    ]
    with launched(command, tmp_path / "log") as http, ThreadPoolExecutor() as pool:
        acme = Client(http, KEY)
        assert [(each["id"], each["max_model_len"]) for each in acme.get("/v1/models").json()["data"]] == [
            ("base", 500),
            ("a", 500),
        ]
        assert acme.ask().status_code == 200
        endless = pool.submit(acme.ask, model="a", prompt=[[n] for n in range(8)], n=128, max_tokens=499)
        eventually(
            lambda: [
                each for each in Client(http, "boss").get("/admin/requests").json()["data"] if each["completion_tokens"]
            ]
        )
        children = psutil.Process(http.process.pid).children(recursive=True)
        http.process.send_signal(signal.SIGTERM)
        assert (endless.result().status_code, endless.result().json()["error"]["message"]) == (
            503,
            "The server is shutting down",
        )
        assert http.process.wait(60) == 0
        assert children and not any(child.is_running() for child in children)
    assert "Traceback" not in (tmp_path / "log").read_text()
    with serving(start(lm, [], state_dir=tmp_path / "state")) as http:
        records = Client(http, KEY).get("/v1/usage/requests").json()["data"]
    assert [(each["outcome"], each["completion_tokens"] > 0) for each in records] == [
        ("completed", True),
        ("failed", True),
    ]


def test_a_stuck_server_ends_at_the_deadline_and_says_where_it_was(lm, tmp_path):
    process = fork(serve_until_stuck, lm.source, tmp_path / "log")
    try:
        process.join(60)
        assert process.exitcode == 1
    finally:
        process.kill()
    assert "Timeout" in (tmp_path / "log").read_text() and "in never_answer" in (tmp_path / "log").read_text()


def test_a_request_that_ends_before_the_deadline_is_answered(start, lm):
    engine = start(lm)
    with ThreadPoolExecutor() as pool, serving(engine) as http:
        with Gate(engine) as gate:
            answer = pool.submit(http.post, "/v1/completions", json=ASK)
            eventually(lambda: gate.steps)
            http.server.should_exit = True
            eventually(lambda: not http.server.servers[0].is_serving())
        assert answer.result().json()["usage"]["completion_tokens"] == 4


def test_the_file_governs_its_keys_but_revives_none_and_ends_no_suspension(start, lm):
    tenants = start(lm, []).tenants

    def valid(**fields):
        tenants.configure({"a": ConfiguredTenant(**fields)})
        return [bool(tenants.authenticate(key.encode())) for key in (KEY, OTHER, made)]

    made = tenants.create_key(tenants.put("a", {"suspended": True, "weight": 5})[0].id)[1]
    assert valid(keys=[KEY], key_hashes=[hashlib.sha256(OTHER.encode()).hexdigest()]) == [True, True, True]
    assert (tenants.get("a").suspended, tenants.get("a").weight) == (True, 1)
    tenants.revoke_key("a", tenants.authenticate(KEY.encode()).id)
    assert valid(keys=[KEY]) == [False, False, True]
    with pytest.raises(ConfigError, match="same key"):
        tenants.configure({name: ConfiguredTenant(keys=[KEY]) for name in "ab"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_people_write_it(tmp_path, encoding):
    text = "port: 1\nenable-prefix-caching: no\nenable-lora: false\nlimit-mm-per-prompt: {image: 2}\n"
    text += "tenants:\n  007:\n  no: {weight: 2}\n"
    (tmp_path / "c").write_text(text, encoding=encoding, newline="\r\n")
    _, flags, tenants = read_config(tmp_path / "c")
    assert flags == ["--port=1", "--no-enable-prefix-caching", '--limit-mm-per-prompt={"image": 2}']
    assert {name: each.weight for name, each in tenants.items()} == {"007": 1, "no": 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tenants: {a: {}, a: {}}", "'a' appears twice"),
        ("tenants: {a: {wieght: 2}}", r"a\.wieght"),
        ("tenants: {a: {keys: [short]}}", r"a\.keys"),
        ("tenants: {a b: {}}", "tenant's id"),
        ("tenants: [a]", "dictionary"),
        (f"admin-key: {KEY}: x", "line 1"),
        ("admin-key:", "admin-key has no value"),
        ("- port", "must map"),
        ("", "must map"),
        ("port: 1", "Name a model"),
        ("model: x\nadmin-key: k\napi-key: k", "must differ"),
    ],
)
def test_a_bad_config_file_is_named_without_its_keys(tmp_path, text, cause):
    (tmp_path / "c").write_text(text)
    with pytest.raises(SystemExit, match=cause) as ending:
        main(["serve", "--config", str(tmp_path / "c")])
    assert not any(key in str(ending.value) for key in (KEY, "short"))


def test_a_stalled_engine_fails_health_logs_its_stacks_and_answers(start, lm, caplog):
    engine = start(lm, stall_seconds=0.5)
    with serving(engine) as http:
        with Gate(engine):
            waiting = http.post("/v1/completions", json=ASK)
            assert (waiting.status_code, "has stalled" in waiting.text) == (503, True)
            assert [http.get(path).status_code for path in ("/health", "/live")] == [503, 200]
            assert http.post("/v1/completions", json=ASK).status_code == 503
        assert "Thread polyrank-engine" in caplog.text
        assert "_gated" in caplog.text
        eventually(lambda: http.get("/health").is_success and is_idle(engine))  # the step ended after all
