"""Holds a replica's reply back while its client does not read. Ray would buffer all of it.

After each window of bytes, the replica puts a receipt among the reply's messages. The gateway returns it once it has
passed on all that came before. A receipt goes straight to the replica's actor, since Ray Serve routes nothing to a
replica that is draining.
"""

import asyncio
import itertools
from contextlib import suppress
from typing import Any

import ray
from starlette.types import Message

RECEIPT = "polyrank.receipt"
WINDOW_BYTES = 1 << 18
RECEIPT_SECONDS = 600  # the gateway drops a client that reads nothing far sooner, so by then it has died

_numbers = itertools.count()
_awaited: dict[int, asyncio.Future[None]] = {}


class Window:
    """The replica's side of one reply. At most two windows of it are on their way, and one message."""

    def __init__(self) -> None:
        self._bytes = 0
        self._number: int | None = None  # of the last receipt
        self._closed = False

    async def count(self, size: int) -> Message | None:
        """Takes the size of a message that has been sent, and may wait. Returns a receipt to send, if one is due."""
        self._bytes += size
        if self._bytes < WINDOW_BYTES or self._closed:
            return None
        if self._number is not None:
            async with asyncio.timeout(RECEIPT_SECONDS):
                await _awaited[self._number]
            if self._closed:
                return None
            del _awaited[self._number]
        self._bytes = 0
        self._number = next(_numbers)
        _awaited[self._number] = asyncio.get_running_loop().create_future()
        return {"type": RECEIPT, "actor": ray.get_runtime_context().current_actor, "number": self._number}

    def close(self) -> None:
        """Ends the waiting, once nobody takes the reply any more."""
        self._closed = True
        if self._number is not None:
            _settle(_awaited.pop(self._number))


def send_back(receipt: Message) -> None:
    """The gateway's side."""
    receipt["actor"].__ray_call__.remote(_receive, receipt["number"])


def _receive(_actor: Any, number: int) -> None:
    """Ray calls it on another thread than the replies'."""
    with suppress(KeyError):
        future = _awaited[number]
        future.get_loop().call_soon_threadsafe(_settle, future)


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
