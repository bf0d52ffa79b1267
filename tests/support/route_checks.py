"""What must hold on every inference route, whatever its protocol."""

import json
import socket

import httpx

from tests.support.engines import Gate, eventually, is_idle
from tests.support.internals import unread_messages
from tests.support.scripted import saying
from tests.support.serving import serving
from tests.support.tenants import ADMIN, tenant

NOT_OBJECTS = [b"{", b"[]", b"\xff", b"[" * 10**4, b'{"model": "\\ud800"}']
WRONG = [None, "", -(10**30), [[]], {}]


def openai_error(response):
    """Checks an error's shape, and returns its message."""
    assert response.json().keys() == {"error"}
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]["message"]


def openai_tokens(reply):
    return reply["usage"]["prompt_tokens"], reply["usage"].get("completion_tokens", 0)


def check_route(engine, adapter, path, body, bad, tokens=openai_tokens, error=openai_error, files=None, runs=True):
    """Checks keys, isolation, billing, limits, unknown fields, bad input and disconnects on one route.

    `adapter` is a PEFT folder, which a tenant uploads. `body` is a good request without `model`; each of `bad` has
    changes to it that must get a 400. `tokens` reads the prompt's and the completion's counts from a reply, and `error`
    checks an error's shape and returns its message. With `files` the request is a form. A route that never `runs` the
    model bills nothing. The engine must be idle, and is left without the tenants that this makes.
    """

    def request(headers, **changes):
        fields = body | {"model": "private"} | changes
        content = {"data": fields, "files": files} if files else {"json": fields}
        return http.build_request("POST", path, headers=headers, **content)

    def refusal(headers, **changes):
        response = http.send(request(headers, **changes))
        assert response.is_error, changes
        return response.status_code, error(response)

    with serving(engine, admin="boss") as http:
        names = [f"{role}{path.replace('/', '-')}" for role in ("owner", "other")]  # usage outlives a tenant
        owner, other = (tenant(http, name) for name in names)
        try:
            owner.upload("private", adapter).raise_for_status()

            assert refusal({})[0] == refusal({"x-api-key": "wrong"})[0] == 401
            status, message = refusal(other.headers)
            assert (status, message.replace("private", "nothing")) == refusal(other.headers, model="nothing")
            assert status == 404

            response = http.send(request({"x-api-key": owner.key}, made_up=1))
            assert response.status_code == 200, response.text
            assert response.headers["x-polyrank-ignored"] == "made_up"
            if runs:
                eventually(lambda: _records(owner))
                (record,) = _records(owner)
                assert (record["prompt_tokens"], record["completion_tokens"]) == tokens(response.json())
                assert record["prompt_tokens"] > 0
                assert (record["adapter"], record["outcome"]) == ("private", "completed")
                _check_a_disconnect(engine, http, request(owner.headers), owner)
            assert not _records(other)
            assert f"POST {path}" not in http.get("/admin/audit", headers=ADMIN).raise_for_status().text

            for changes in bad:
                assert refusal(owner.headers, **changes)[0] == 400, changes
            for content in NOT_OBJECTS:
                response = http.post(path, content=content, headers=owner.headers)
                assert response.status_code in (400, 415) and error(response)

            http.put(
                f"/admin/tenants/{names[1]}", json={"limits": {"requests_per_minute": 1}}, headers=ADMIN
            ).raise_for_status()
            assert 429 in [refusal(other.headers)[0] for _ in range(2)]
        finally:
            for name in names:
                http.delete(f"/admin/tenants/{name}", headers=ADMIN)


def _records(client):
    return client.get("/v1/usage/requests").json()["data"]


def _check_a_disconnect(engine, http, request: httpx.Request, owner):
    """The connection closes while the request's first step is held up, so it can end only by being aborted."""
    head = b"POST %s HTTP/1.1\r\n" % request.url.raw_path
    head += b"".join(b"%s: %s\r\n" % header for header in request.headers.raw)
    with Gate(engine) as gate:
        with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
            connection.sendall(head + b"\r\n" + request.read())
            eventually(lambda: gate.steps)
        eventually(lambda: unread_messages(engine) and len(_records(owner)) == 2)
    assert sorted(record["outcome"] for record in _records(owner)) == ["aborted", "completed"]
    eventually(lambda: is_idle(engine) and not http.get("/admin/requests", headers=ADMIN).json()["data"])


def check_spoiled(http, path, body, error=openai_error):
    """Replaces each value within a good `body` by each of `WRONG`. The request must be served, or clearly refused."""
    http.post(path, json=body).raise_for_status()
    for spoiled in _spoiled(body):
        response = http.post(path, content=json.dumps(spoiled), headers={"content-type": "application/json"})
        assert response.status_code in (200, 400, 404), (spoiled, response.text)
        assert response.is_success or error(response), spoiled


def _spoiled(value):
    if isinstance(value, dict):
        for name, member in value.items():
            yield from (value | {name: other} for other in (*WRONG, *_spoiled(member)))
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from ([*value[:index], other, *value[index + 1 :]] for other in (*WRONG, *_spoiled(member)))


def check_a_closed_stream(engine, adapter, path, body):
    """A client leaves after its first event. Its request must end, and be billed for the tokens made so far."""
    with serving(engine, admin="boss") as http:
        name = f"leaver{path.replace('/', '-')}"
        owner = tenant(http, name)
        try:
            owner.upload("private", adapter).raise_for_status()
            fields = body | {"model": "private", "stream": True}
            with saying(engine, "Hello there"), Gate(engine) as gate:
                with http.stream("POST", path, json=fields, headers=owner.headers) as response:
                    gate.allow(3)
                    assert next(response.iter_lines()).startswith("event: ")
                eventually(lambda: _records(owner))
            eventually(lambda: is_idle(engine))
            (record,) = _records(owner)
            assert record["outcome"] == "aborted"
            assert record["prompt_tokens"] > 0
            assert 1 <= record["completion_tokens"] <= 4
        finally:
            http.delete(f"/admin/tenants/{name}", headers=ADMIN)
