"""Turns a client's URL into bytes without letting the client reach what it could not reach itself."""

import asyncio
import ipaddress
import socket
import ssl
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import httpx

from polyrank.errors import RequestError
from polyrank.multimodal.inline import Base64, check_size

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

TIMEOUT_SECONDS = 15.0
MAX_REDIRECTS = 5


def is_public(address: Address) -> bool:
    """Returns whether an address is on the public internet.

    Mapped, 6to4 and NAT64 addresses are ways to write a private IPv4 address in IPv6. The first two are unwrapped, and
    NAT64 is refused as reserved.
    """
    if isinstance(address, ipaddress.IPv6Address):
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(inner)
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved


async def resolve(host: str, port: int) -> list[Address]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [ipaddress.ip_address(entry[4][0]) for entry in found]


class Fetcher:
    """Fetches media from data, file and HTTP URLs.

    With no `allowed_hosts`, any public address may be fetched. With some, only those hosts may be, private or not.
    """

    def __init__(self, allowed_hosts: Iterable[str] = (), allowed_folder: str | None = None) -> None:
        self._allowed_hosts = {host.lower().strip("[]") for host in allowed_hosts}
        self._allowed_folder = Path(allowed_folder).resolve() if allowed_folder else None

    async def fetch(self, url: str) -> bytes | Base64:
        if url[:5].lower() == "data:":
            return Base64.in_data_url(url)
        try:
            parsed = httpx.URL(url)  # the only parser: what is checked is what is fetched
            if parsed.scheme == "file":
                return await asyncio.to_thread(self._read_file, parsed)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await self._download(parsed)
        except TimeoutError as error:
            raise RequestError(f"fetching it took longer than {TIMEOUT_SECONDS:g} seconds") from error
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            raise RequestError(f"it could not be fetched: {error or type(error).__name__}") from error

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    def _read_file(self, url: httpx.URL) -> bytes:
        if self._allowed_folder is None:
            raise RequestError("file URLs are off; see --allowed-local-media-path")
        path = Path(url.path).resolve()
        if url.host not in ("", "localhost") or not path.is_relative_to(self._allowed_folder) or not path.is_file():
            raise RequestError("it is not a file under --allowed-local-media-path")
        check_size(path.stat().st_size)
        return path.read_bytes()

    async def _download(self, url: httpx.URL) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            # A transport for each hop: no proxy, no cookies, and no connection verified for another host's name.
            async with httpx.AsyncHTTPTransport(verify=self._tls) as transport:
                response = await self._get(transport, url)
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if response.status_code != httpx.codes.OK:
                    raise RequestError(f"its server answered with status {response.status_code}")
                check_size(int(response.headers.get("content-length", 0)))
                body = bytearray()
                async for data in response.aiter_raw():  # raw: a small body must not inflate into a huge one
                    body += data
                    check_size(len(body))
                return bytes(body)
        raise RequestError(f"it redirects more than {MAX_REDIRECTS} times")

    async def _get(self, transport: httpx.AsyncHTTPTransport, url: httpx.URL) -> httpx.Response:
        """Connects to a checked address, not to the name, which could resolve differently a second time."""
        headers = {"host": url.netloc.decode(), "accept-encoding": "identity", "user-agent": "polyrank"}
        addresses = await self._permitted_addresses(url)
        while True:
            pinned = url.copy_with(host=str(addresses.pop(0)))
            extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": TIMEOUT_SECONDS / 3}}
            try:
                return await transport.handle_async_request(
                    httpx.Request("GET", pinned, headers=headers, extensions=extensions)
                )
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if not addresses:
                    raise

    async def _permitted_addresses(self, url: httpx.URL) -> list[Address]:
        if url.scheme not in ("http", "https") or not url.host:
            raise RequestError("its URL must start with http://, https:// or data:")
        if url.userinfo or not 0 <= (url.port or 0) < 65536:
            raise RequestError("its URL has credentials or an impossible port")
        host = url.raw_host.decode()
        if self._allowed_hosts and not {host, url.host} & self._allowed_hosts:
            raise RequestError(f"the host {url.host!r} is not among --allowed-media-domains")
        addresses = await resolve(host, url.port or 0)
        if not self._allowed_hosts and not all(map(is_public, addresses)):
            raise RequestError(f"the host {url.host!r} is not a public address; see --allowed-media-domains")
        return addresses
