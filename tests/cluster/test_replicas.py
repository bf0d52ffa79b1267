"""Real replicas on Ray Serve."""

import asyncio
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from polyrank.cli import main, parse
from polyrank.errors import UnavailableError
from tests.server.protocols.common import events_of
from tests.support.engines import eventually, random_prompt
from tests.support.failures import RANK_DIED
from tests.support.fork_server import fork
from tests.support.oracle import TOLERANCE
from tests.support.paths import ROOT, SUPPORT
from tests.support.serving import launched
from tests.support.tenants import ADMIN, ASK, Client, tenant

EXAMPLES = ROOT / "examples" / "kubernetes"
SMALL = [
    "--device=cpu",
    "--dtype=float32",
    "--kv-cache-memory-bytes=8000000",
    "--served-model-name=base",
    "--admin-key=boss",
]
LONG = ASK | {"max_tokens": 500, "n": 4}


@pytest.fixture(scope="module", autouse=True)
def replicas_at_normal_priority():
    """Ray lowers its workers' priority, so a replica would hardly start beside a test's own load."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_worker_niceness", "0")
        yield


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serve(lm, *flags):
    return [sys.executable, "-m", "polyrank", "serve", lm.source, *SMALL, *flags]


def series(http, name):
    """By replica."""
    families = text_string_to_metric_families(http.get("/metrics", headers=ADMIN).text)
    return {each.labels["replica"]: each.value for family in families for each in family.samples if each.name == name}


def healthy(http):
    """The replicas' processes. A dead one's last figures are shown for some seconds."""
    numbers = [int(name.split("-")[-2]) for name, value in series(http, "polyrank_healthy").items() if value]
    return [each for each in numbers if psutil.pid_exists(each)]


def open_requests(http):
    return [
        (int(each["replica"].split("-")[-2]), each["state"])
        for each in http.get("/admin/requests", headers=ADMIN).json()["data"]
    ]


def check(lm, client, name, adapter):
    prompt = random_prompt(40, secrets.randbelow(99))
    choice = client.ask(model=name, prompt=prompt, max_tokens=1, logprobs=0).raise_for_status().json()["choices"][0]
    expected = float(lm.logprobs(adapter, prompt, [0]).max())
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([expected], abs=TOLERANCE)


@contextmanager
def ray_head(log):
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    command, pipes = [sys.executable, "-P", SUPPORT / "ray_head.py"], subprocess.PIPE
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=environment, stdin=pipes, stdout=pipes, stderr=errors, text=True) as head,
    ):
        head.address, head.environment = head.stdout.readline().strip(), environment
        assert head.address, log.read_text()
        yield head


def processes_with_torch(head):
    """Counts a replica from the first moment of its start, long before Ray gives its process a name."""
    count = 0
    for process in psutil.Process(head.pid).children(recursive=True):
        with suppress(FileNotFoundError, ProcessLookupError):
            count += "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()
    return count


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
@pytest.mark.expects_failure(RANK_DIED)
def test_on_a_running_cluster_it_scales_up_and_replaces_a_replica_that_lost_a_rank(lm, tmp_path):
    scaling = {"target_ongoing_requests": 2, "upscale_delay_s": 0, "look_back_period_s": 2, "metrics_interval_s": 0.5}
    flags = (
        "--max-replicas=2",
        f"--autoscaling-config={json.dumps(scaling)}",
        "--pipeline-parallel-size=2",
        "--max-num-seqs=4",
    )
    with (
        ray_head(tmp_path / "head") as head,
        launched(serve(lm, f"--ray-address={head.address}", *flags), tmp_path / "log", env=head.environment) as http,
        ThreadPoolExecutor(6) as pool,
    ):
        admin, (first,), stop = Client(http, "boss"), healthy(http), threading.Event()
        scaling_up, at_first = threading.Event(), processes_with_torch(head)

        def ask():
            while not stop.wait(3 if scaling_up.is_set() else 0):  # then the new replica needs the processor
                admin.ask(max_tokens=10 if scaling_up.is_set() else 100).raise_for_status()

        users = [pool.submit(ask) for _ in range(6)]
        try:
            eventually(lambda: processes_with_torch(head) > at_first, 120, pause=0.2)
            scaling_up.set()
            eventually(lambda: len(healthy(http)) == 2, 240, pause=0.5)
        finally:
            stop.set()
        for user in users:
            user.result()
        (rank,) = (
            each
            for each in psutil.Process(first).children()
            if "polyrank.core.distributed.worker_main" in each.cmdline()
        )
        rank.kill()
        eventually(lambda: first not in healthy(http), pause=0.5)
        assert [admin.ask(prompt=random_prompt(40, seed)).status_code for seed in range(8)] == [200] * 8
        eventually(lambda: not psutil.pid_exists(first), 120)


@pytest.mark.slow
def test_the_ray_service_example_runs_behind_ray_s_proxy(lm, tmp_path, postgres):
    (application,) = yaml.safe_load(
        yaml.safe_load((EXAMPLES / "ray-service.yaml").read_text())["spec"]["serveConfigV2"]
    )["applications"]
    application["args"]["flags"][0] = lm.source
    application["args"]["flags"] += [*SMALL, "--replicas=1", "--replica-cpus=1"]
    application["args"]["flags"] += [f"--database-url={postgres.new_database()}", f"--storage-url={tmp_path}/files"]
    with (
        ray_head(tmp_path / "head") as head,
        httpx.Client(base_url=f"http://127.0.0.1:{(port := free_port())}", timeout=60) as http,
    ):
        print(json.dumps([application, port]), file=head.stdin, flush=True)
        assert head.stdout.readline() == "running\n", (tmp_path / "head").read_text()
        acme = tenant(http, "acme")
        acme.upload("x", lm.adapters["C"]).raise_for_status()
        check(lm, acme, "x", "C")
        assert acme.ask(stream=True).text.endswith("data: [DONE]\n\n")
        assert Client(http, "wrong").ask().status_code == 401


@pytest.fixture(scope="module")
def http(lm, tmp_path_factory):
    """Two replicas, each with room for four sequences. Its tests come last, since an idle Ray uses the processor."""
    flags = (
        "--replicas=2",
        "--max-num-seqs=4",
        f"--metrics-port={(port := free_port())}",
        f"--lora-modules=D={lm.adapters['D']}",
    )
    with launched(serve(lm, *flags), tmp_path_factory.mktemp("replicas") / "log") as client:
        client.metrics_url = f"http://127.0.0.1:{port}"
        yield client
        started = psutil.Process(client.process.pid).children(recursive=True)
    assert not psutil.wait_procs(started, 30)[1]


def test_a_conversation_stays_where_its_prefix_is(http):
    """It comes first. After other traffic, a replica may be over its share of requests, and is then passed over."""
    admin = Client(http, "boss")
    for seed in range(6):
        prompt = random_prompt(64, seed)
        usages = [admin.ask(prompt=prompt + more).json()["usage"] for more in ([], [40], [40, 41])]
        assert [each["prompt_tokens_details"]["cached_tokens"] >= 64 for each in usages] == [False, True, True]


def test_one_port_has_the_whole_api(http, lm):
    from polyrank.cluster.flow_control import WINDOW_BYTES

    acme = tenant(http, "acme", limits={"requests_per_minute": 1000})
    for name in "ABAB":
        acme.upload("own", lm.adapters[name]).raise_for_status()
        with ThreadPoolExecutor(8) as pool:  # enough to overflow to the other replica
            replies = list(pool.map(lambda _: acme.ask(model="own", max_tokens=40).json(), range(8)))
        assert len({(each["adapters"][0]["version"], each["choices"][0]["text"]) for each in replies}) == 1
        check(lm, acme, "own", name)
    check(lm, acme, "D", "D")
    assert min(series(http, "polyrank_generated_tokens_total").values()) > 0
    events = acme.ask(stream=True).text.split("\n\n")
    assert '"finish_reason":"length"' in events[-3] and events[-2] == "data: [DONE]"
    refusals = [
        Client(http, "wrong").ask(),
        acme.ask(model="none"),
        acme.post("/v1/completions", content=b"[1"),
        acme.get("/metrics"),
    ]
    assert [each.status_code for each in refusals] == [401, 404, 400, 403]
    chat = {"model": "own", "max_tokens": 2, "ignore_eos": True, "stream": True}
    hello = [{"role": "user", "content": "Hi"}]
    assert "event: response.incomplete" in acme.post("/v1/responses", json=chat | {"input": hello}).text
    messages = [
        http.post("/v1/messages", json=chat | {"messages": hello}, headers={"x-api-key": key})
        for key in (acme.key, "x")
    ]
    assert '"name":"own"' in messages[0].text and "event: message_stop" in messages[0].text
    assert messages[1].json()["error"]["type"] == "authentication_error"
    assert "x-ratelimit-remaining-requests" in acme.ask().headers
    padded = acme.post("/v1/completions", content=b" " * (9 << 20) + json.dumps(ASK).encode())  # in several parts
    assert padded.json()["choices"] == acme.ask().json()["choices"]
    long = acme.ask(prompt=random_prompt(400, 0), echo=True, logprobs=20, n=8)  # it needs its receipts back
    assert len(long.content) > 4 * WINDOW_BYTES and len(long.json()["choices"]) == 8
    assert httpx.get(f"{http.metrics_url}/metrics").text.count("\npolyrank_healthy{") == 2
    assert httpx.get(f"{http.metrics_url}/v1/models").status_code == 404


def test_ray_keeps_to_this_machine(http):
    processes = psutil.Process(http.process.pid).children(recursive=True)
    assert not [each for each in processes if any(word.endswith("dashboard.py") for word in each.cmdline())]
    assert all(each.environ().get("RAY_USAGE_STATS_ENABLED") == "0" for each in processes if each.name() == "raylet")
    peers = {each.raddr.ip for process in processes for each in process.net_connections() if each.raddr}
    assert peers and peers <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_a_client_that_leaves_frees_its_replica(http):
    with http.stream("POST", "/v1/completions", json=LONG | {"stream": True, "n": 64}, headers=ADMIN) as response:
        next(response.iter_lines())
    eventually(lambda: not open_requests(http))
    assert http.get("/admin/usage/requests", headers=ADMIN).json()["data"][-1]["outcome"] == "aborted"


def test_killing_a_replica_under_load_loses_nothing_and_leaves_nothing_hanging(http, lm):
    beta, stop, answered, registered, errors = tenant(http, "beta"), threading.Event(), [], [], []

    def ask():
        while not stop.is_set():
            reply = beta.ask(prompt=random_prompt(40, secrets.randbelow(999)), max_tokens=30)
            answered.append(reply.json()["id"]) if reply.is_success else errors.append(reply)

    def register():
        for number in range(10**6):
            if stop.wait(0.1):
                return
            reply = beta.upload(f"n{number}", lm.adapters["B"])
            registered.append(f"n{number}") if reply.is_success else errors.append(reply)

    with ThreadPoolExecutor(8) as pool:
        users = [pool.submit(each) for each in [ask] * 7 + [register]]
        try:
            eventually(lambda: len(answered) > 20 and len(registered) > 2)
            victim, survivor = healthy(http)
            os.kill(victim, signal.SIGKILL)
            count = len(answered)
            eventually(lambda: len(answered) > count + 20)
        finally:
            stop.set()
        for user in users:
            user.result(60)
    assert len(errors) <= len(users)  # only what was under way
    assert all(each.status_code == 503 and "died" in each.text for each in errors)
    assert {each["name"] for each in beta.get("/v1/adapters?limit=1000").json()["data"]} >= set(registered)
    assert {each["id"] for each in beta.get("/v1/usage/requests?limit=10000").json()["data"]} >= set(answered)
    http.delete("/admin/adapters/D", headers=ADMIN).raise_for_status()
    eventually(lambda: len(healthy(http)) == 2, 180, pause=0.5)
    assert survivor in healthy(http)
    assert beta.ask(model="D").status_code == 404  # the new replica has not brought it back
    check(lm, beta, registered[-1], "B")


def test_started_requests_get_an_error_and_queued_ones_go_elsewhere(http):
    admin, body = Client(http, "boss"), LONG | {"prompt": random_prompt(40, 1234), "max_tokens": 400}
    with (
        ThreadPoolExecutor() as pool,
        http.stream("POST", "/v1/completions", json=body | {"stream": True, "n": 128}, headers=ADMIN) as response,
    ):
        next(lines := response.iter_lines())
        options = {"include_usage": True}
        queued = pool.submit(admin.ask, prompt=body["prompt"], stream=True, stream_options=options)
        eventually(lambda: len(open_requests(http)) == 2)
        (victim, first), (same, second) = open_requests(http)
        assert (victim, first, second) == (same, "running", "queued")
        os.kill(victim, signal.SIGKILL)
        *_, error, done = filter(None, lines)
        assert "replica that was answering this request has died" in json.loads(error[6:])["error"]["message"]
        assert done == "data: [DONE]"
        *_, last, totals = map(json.loads, queued.result(60).text.split("data: ")[1:-1])
        assert last["choices"][0]["finish_reason"] == "length"
        assert totals["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/v1/responses", {"message": "Died", "sequence_number": 2}),
        ("/v1/messages", {"error": {"type": "overloaded_error", "message": "Died"}}),
    ],
)
def test_the_gateway_ends_a_stream_in_its_own_protocol(path, expected):
    from polyrank.cluster.gateway import _RelayedResponse

    async def relay():
        response = _RelayedResponse(sent.put)
        await response.send({"type": "http.response.start", "headers": [(b"content-type", b"text/event-stream")]})
        await response.send({"type": "http.response.body", "body": b"data: 1\n\ndata: 2\n\n", "more_body": True})
        await response.fail(UnavailableError("Died"), {"path": path}, None)
        return [await sent.get() for _ in range(3)][-1]["body"].decode()

    sent = asyncio.Queue()
    (event,) = events_of(asyncio.run(relay()))
    assert event.items() >= ({"type": "error"} | expected).items()


def test_the_cuda_image_finds_the_driver_where_gke_mounts_it():
    lines = (EXAMPLES.parents[1] / "docker" / "cuda.Dockerfile").read_text().splitlines()
    environment = dict(pair.split("=") for line in lines if line.startswith("ENV ") for pair in line.split()[1:])
    assert "/usr/local/nvidia/lib64" in environment["LD_LIBRARY_PATH"].split(":")


def test_the_deployment_example_has_flags_that_exist():
    deployment, service = yaml.safe_load_all((EXAMPLES / "deployment.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    arguments = parse([*container["command"][1:], *container["args"]])
    assert [each["containerPort"] for each in container["ports"]] == [arguments.port, arguments.metrics_port]
    assert arguments.device == "cuda"
    assert service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--routing round-robin", "--routing needs --replicas"),
        ("--replicas 3 --max-replicas 2", "below --replicas"),
        ("--replicas 2 --autoscaling-config {}", "needs --max-replicas"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["serve", "model", *flags.split()])


def test_a_single_server_needs_no_ray():
    modules = "polyrank.cli.serve, polyrank.server.app, polyrank.bench.cluster.simulator"
    program = f"import sys, {modules}; assert 'ray' not in sys.modules"
    process = fork(exec, program)
    process.join()
    assert process.exitcode == 0
