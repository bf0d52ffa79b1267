"""Requests that generate nothing: they too keep to their tenant's limits, and end with its suspension or deletion."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPResponse

import pytest

from polyrank.lora.peft.intake import Intake
from tests.support.engines import checked_engine, eventually
from tests.support.serving import serving
from tests.support.tenants import Client, tenant


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm, []) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, admin="boss") as http:
        yield http


@pytest.fixture
def admin(http):
    return Client(http, "boss")


@contextmanager
def waiting_for_its_body(http, client, method, path, body):
    """Yields, once the server is reading the request's body, a function that sends it and returns the status."""
    data = json.dumps(body).encode()
    head = f"{method} {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {client.key}\r\n"
    with socket.create_connection((http.base_url.host, http.base_url.port), timeout=30) as connection:
        connection.sendall(f"{head}content-length: {len(data)}\r\nexpect: 100-continue\r\n\r\n".encode())
        assert b"100 Continue" in connection.recv(100)

        def finish():
            connection.sendall(data)
            with HTTPResponse(connection) as response:
                response.begin()
                return response.status

        yield finish


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("PATCH", "x@2", {"suspended": True}),
        ("POST", "x/promote", {"version": 1}),
        ("POST", "x/rollback", {}),
        ("PUT", "x/traffic", {"weights": {"1": 1}}),
    ],
)
def test_a_late_body_changes_nothing_of_the_next_tenant_with_that_id(engine, http, admin, lm, method, path, body):
    with waiting_for_its_body(http, tenant(http, "again"), method, f"/v1/adapters/{path}", body) as finish:
        admin.delete("/admin/tenants/again").raise_for_status()
        tenant(http, "again")
        for _ in range(2):
            engine.add_adapter("x", lm.adapters["B"], tenant="again")
        before = engine.adapter_versions("x", "again")
        assert finish() == 403
    assert engine.adapter_versions("x", "again") == before


def test_a_queued_download_does_not_get_the_next_tenant_s_adapter(engine, http, admin, lm):
    first = tenant(http, "queue")
    with ThreadPoolExecutor() as pool, waiting_for_its_body(http, first, "PUT", "/v1/adapters/y", {}) as finish:
        download = pool.submit(first.get, "/v1/adapters/secret@1/download")
        eventually(lambda: len(admin.get("/admin/requests").json()["data"]) == 2)
        admin.delete("/admin/tenants/queue").raise_for_status()
        tenant(http, "queue")
        engine.add_adapter("secret", lm.adapters["B"], tenant="queue")
        upload_status = finish()
        assert (download.result().status_code, upload_status) == (403, 403)


def test_an_upload_that_is_being_read_is_not_stored_after_a_suspension(engine, http, admin, lm, monkeypatch):
    examine = Intake.examine
    reading = threading.Event()
    suspended = threading.Event()

    def examine_slowly(*arguments):
        reading.set()
        suspended.wait(30)
        return examine(*arguments)

    monkeypatch.setattr(Intake, "examine", examine_slowly)
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(tenant(http, "slow").upload, "x", lm.adapters["B"])
        assert reading.wait(30)
        admin.put("/admin/tenants/slow", json={"suspended": True}).raise_for_status()
        suspended.set()
    assert (upload.result().status_code, engine.adapters(tenant="slow")) == (403, [])


def test_a_tenant_s_download_takes_none_of_the_operator_s_threads(engine, http, lm, monkeypatch):
    download_adapter = engine.download_adapter
    threads = []

    def noting_the_thread(*arguments):
        threads.append(threading.current_thread().name)
        return download_adapter(*arguments)

    monkeypatch.setattr(engine, "download_adapter", noting_the_thread)
    client = tenant(http, "threads")
    engine.add_adapter("x", lm.adapters["B"], tenant="threads")
    client.get("/v1/adapters/x/download").raise_for_status()
    assert [name.rpartition("_")[0] for name in threads] == ["polyrank-handler"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [7]}),
        ("/v1/messages/count_tokens", {"model": "base", "messages": [{"role": "user", "content": "a"}]}),
    ],
)
def test_tokenising_keeps_to_limits_that_replicas_share(engine, http, monkeypatch, path, body):
    monkeypatch.setattr(engine.members, "together", True)
    client = tenant(http, path.rpartition("/")[2], limits={"requests_per_minute": 1})
    assert [client.post(path, json=body).status_code for _ in range(2)] == [200, 429]
