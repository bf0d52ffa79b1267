"""A tenant's client. It uses threads and blocking sockets, so that a huge body does not delay the timing of others."""

import json
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from polyrank.bench.serving.client import BenchError

HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 300
_READ_BYTES = 1 << 20


def encoded(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Client:
    port: int
    key: str

    def connect(self) -> socket.socket:
        return socket.create_connection((HOST, self.port), _TIMEOUT_SECONDS)

    @contextmanager
    def sent(self, path: str, body: bytes | None = None) -> Iterator[HTTPConnection]:
        """Sends a request, and closes its connection when the block ends, answered or not."""
        with closing(HTTPConnection(HOST, self.port, _TIMEOUT_SECONDS)) as connection:
            connection.request("GET" if body is None else "POST", path, body, {"authorization": f"Bearer {self.key}"})
            yield connection

    @contextmanager
    def answered(self, path: str, body: bytes | None = None, refusal: str = "") -> Iterator[HTTPResponse]:
        """The request must be served, or with `refusal` be refused in those words."""
        with self.sent(path, body) as connection:
            response = connection.getresponse()
            if response.status != 200 or refusal:
                message = response.read(1000).decode(errors="replace")
                if not refusal or response.status == 200 or refusal not in message:
                    raise BenchError(f"{path} answered {response.status}: {message[:300]}")
            yield response

    def ask(self, path: str, body: bytes | None = None, refusal: str = "") -> float:
        """Reads a whole response without keeping it, and returns the seconds that it took."""
        start = time.perf_counter()
        with self.answered(path, body, refusal) as response:
            while response.read(_READ_BYTES):
                pass
        return time.perf_counter() - start

    def get(self, path: str) -> Any:
        with self.answered(path) as response:
            return json.load(response)
