"""Media URLs. Every connection here goes to a server that the test starts on loopback."""

import asyncio
import base64
import contextlib
import gzip
import hashlib
import ipaddress
import random
import ssl
import threading
import time
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
import trustme

from polyrank import RequestError
from polyrank.multimodal import fetch
from polyrank.multimodal.fetch import Fetcher, is_public
from polyrank.multimodal.inline import check_size
from tests.support.engines import greedy
from tests.support.pictures import encoded, picture, says

BODY = encoded(picture(1))
LOOPBACK = ipaddress.ip_address("127.0.0.1")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["host"], self.path))
        route, _, rest = self.path[1:].partition("/")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(route, 200))
        self.send_header("location", unquote(rest) or "/loop")
        if route == "gzip":
            self.send_header("content-encoding", "gzip")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for _ in range(200 if route in ("slow", "long") else 1):
                self.wfile.write(gzip.compress(bytes(10**7)) if route == "gzip" else BODY)
                time.sleep(0.05 * (route == "slow"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running_site(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def site():
    with running_site() as server:
        yield server


@pytest.fixture
def every_name_is_loopback(monkeypatch):
    async def resolve(host, port):
        return [LOOPBACK]

    monkeypatch.setattr(fetch, "resolve", resolve)


def get(url, *hosts, folder=None):
    return asyncio.run(Fetcher(hosts, folder).fetch(url))


NOT_PUBLIC = """
    127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.9 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 240.0.0.1
    :: ::1 fe80::1 fd00::1 fec0::1 ff0e::1 ::ffff:10.1.2.3 ::10.1.2.3 64:ff9b::10.1.2.3 2002:a01:203::1
"""


@pytest.mark.parametrize("text", NOT_PUBLIC.split())
def test_addresses_that_are_not_public(text):
    assert not is_public(ipaddress.ip_address(text))


@pytest.mark.parametrize("text", ["93.184.215.14", "::ffff:93.184.215.14", "2606:2800::1"])
def test_addresses_that_are(text):
    assert is_public(ipaddress.ip_address(text))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "127.1", "[::ffff:127.0.0.1]"])
def test_a_private_host_is_not_contacted_however_it_is_spelt(site, host):
    with pytest.raises(RequestError, match="not a public address"):
        get(f"http://{host}:{site.server_port}/x")
    assert site.seen == []


def test_a_listed_host_is_fetched_and_no_other(site):
    assert get(f"{site.url}/to/%2Fx", "127.0.0.1") == BODY
    other = f"localhost:{site.server_port}"
    for url in f"http://{other}/x", f"{site.url}/to/http://{other}/x", f"http://127.0.0.1\\@{other}/x":
        with pytest.raises(RequestError):
            get(url, "127.0.0.1")
    assert not any(host.startswith("localhost") for host, _ in site.seen)


def test_the_address_checked_is_the_one_used_at_every_redirect(site, monkeypatch, every_name_is_loopback):
    """The name resolves only through the stand-in, so a second look-up by the HTTP library would fail."""
    verdicts = iter([True, True, False])
    monkeypatch.setattr(fetch, "is_public", lambda address: next(verdicts))
    host = f"pictures.invalid:{site.server_port}"
    assert get(f"http://{host}/x") == BODY
    with pytest.raises(RequestError, match="not a public address"):
        get(f"http://{host}/to/%2Fsecret")
    assert site.seen == [(host, "/x"), (host, "/to/%2Fsecret")]


def test_a_certificate_is_checked_against_the_name(monkeypatch, tmp_path, every_name_is_loopback):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("pictures.invalid").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with running_site(tls) as site:
        assert get(f"https://pictures.invalid:{site.server_port}/x", "pictures.invalid") == BODY
        with pytest.raises(RequestError, match="CERTIFICATE_VERIFY_FAILED"):
            get(f"https://other.invalid:{site.server_port}/x", "other.invalid")


@pytest.mark.parametrize(
    ("path", "cause"),
    [("loop", "redirects"), ("missing", "404"), ("long", "larger than"), ("to/file:///x", "must start with")],
)
def test_limits(site, monkeypatch, path, cause):
    monkeypatch.setattr(fetch, "check_size", partial(check_size, limit=20 * len(BODY)))
    with pytest.raises(RequestError, match=cause):
        get(f"{site.url}/{path}", "127.0.0.1")


def test_a_trickle_meets_the_time_limit(site, monkeypatch):
    monkeypatch.setattr(fetch, "TIMEOUT_SECONDS", 0.5)
    with pytest.raises(RequestError, match="longer than"):
        get(f"{site.url}/slow", "127.0.0.1")


def test_a_compressed_body_is_not_inflated(site):
    assert len(get(f"{site.url}/gzip", "127.0.0.1")) < 10**5


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes], ids=["one line", "wrapped"])
@pytest.mark.parametrize("size", [1, 12287, 12288, 12289, 100_001])
def test_data_urls(encode, size):
    body = random.Random(size).randbytes(size)
    content = get(f"data:image/png;base64,{encode(body).decode()}")
    assert (content.read(), content.digest()) == (body, hashlib.sha256(body).digest())
    with pytest.raises(RequestError, match="larger than"):
        replace(content, limit=size - 1).digest()


def test_files_only_under_the_allowed_folder(tmp_path):
    allowed = tmp_path / "allowed"
    allowed.mkdir()
    (allowed / "a b.png").write_bytes(BODY)
    (tmp_path / "secret").write_bytes(BODY)
    (allowed / "link").symlink_to(tmp_path / "secret")
    assert get((allowed / "a b.png").as_uri(), folder=allowed) == BODY
    with pytest.raises(RequestError, match="file URLs are off"):
        get((allowed / "a b.png").as_uri())
    for path in "link", "../secret", "%2e%2e/secret":
        with pytest.raises(RequestError, match="not a file under"):
            get(f"{allowed.as_uri()}/{path}", folder=allowed)


def test_a_fetched_image_gives_the_oracle_s_answer(start, vlm, site):
    request = greedy(says({"type": "image_url", "image_url": {"url": f"{site.url}/x"}}), "A")
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        start(vlm).batch([request])
    (result,) = start(vlm, allowed_media_domains=["127.0.0.1"]).batch([request])
    vlm.check(result, "A", vlm.inputs(says(picture(1)))[1])


def test_a_request_s_media_are_fetched_together_and_none_outlives_an_error(start, vlm, monkeypatch):
    monkeypatch.setattr("polyrank.core.frontend.prompt.FETCHES_AT_ONCE", 3)
    under_way = set()
    together = []

    async def download(self, url):
        under_way.add(url)
        try:
            await asyncio.sleep(60 if url.path == "/stalled" else 0)
            together.append(len(under_way))
            if url.path == "/missing":
                raise RequestError("it is missing")
            return encoded(picture(int(url.path[1:])))
        finally:
            under_way.remove(url)

    def request(*paths):
        return greedy(says(*({"type": "image_url", "image_url": {"url": f"http://127.0.0.1/{p}"}} for p in paths)))

    monkeypatch.setattr(Fetcher, "_download", download)
    engine = start(vlm, [])
    fetched, inline = engine.batch([request(0, 1, 2, 3), greedy(says(*map(picture, range(4))))])
    assert max(together) == 3
    assert inline.choices == fetched.choices
    with pytest.raises(RequestError, match=r"content\.1 was refused: it is missing"):
        engine.batch([request(0, "missing", "stalled")])
    assert not under_way
