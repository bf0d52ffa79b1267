"""Carries messages between the front end's process and the engine core's.

Messages are pickles, so they go over inherited socket pairs that no other process can reach. A tensor's bytes follow
its pickle, and go from its memory to the other side's without holding the GIL.
"""

import copyreg
import io
import pickle
import queue
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HEADER = struct.Struct("QQ")  # the pickle's size, and the number of buffers

Encoded = list[bytes | memoryview]


def _rebuild_tensor(data: NDArray[np.uint8], dtype: torch.dtype, *geometry: Any) -> Tensor:
    return torch.empty(0, dtype=dtype).set_(torch.from_numpy(data).untyped_storage(), *geometry)


def _reduce_tensor(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.untyped_storage().nbytes() > tensor.nbytes:  # or each tile would bring its whole image
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    data = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    return _rebuild_tensor, (data, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())


class _Pickler(pickle.Pickler):
    dispatch_table = copyreg.dispatch_table | {Tensor: _reduce_tensor}


def encode(message: object) -> Encoded:
    """Returns the parts to send. Those of tensors share their memory."""
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=buffers.append).dump(message)
    views = [buffer.raw() for buffer in buffers]
    sizes = struct.pack(f"{len(views)}Q", *map(len, views))
    return [_HEADER.pack(file.tell(), len(views)) + sizes + file.getvalue(), *views]


class Channel:
    """One end of a socket pair. Any thread may send, and one may receive."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._file = end.makefile("rb")
        self._lock = threading.Lock()

    def send(self, parts: Encoded) -> None:
        with self._lock, suppress(OSError):  # whoever receives learns that the other side has gone
            for part in parts:
                self._socket.sendall(part)

    def receive(self) -> Any:
        """Waits for the next message. Raises `EOFError` once the other side has gone."""
        size, count = _HEADER.unpack(self._fill(bytearray(_HEADER.size)))
        sizes = struct.unpack(f"{count}Q", self._fill(bytearray(8 * count)))
        data = self._fill(bytearray(size))
        buffers = [self._fill(torch.empty(size, dtype=torch.uint8).numpy()) for size in sizes]
        return pickle.loads(data, buffers=buffers)

    def close(self) -> None:
        self._file.close()
        self._socket.close()

    def _fill(self, buffer: Any) -> Any:
        with suppress(ConnectionError):
            if self._file.readinto(buffer) == len(buffer):
                return buffer
        raise EOFError


class Outbox:
    """Sends messages in order from a thread of its own, so that no sender waits for the other process."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._queue: queue.SimpleQueue[Encoded | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="polyrank-outbox", daemon=True)
        self._thread.start()

    def put(self, message: object) -> None:
        """Pickles the message now. It takes no lock, so a finalizer may call it."""
        self._queue.put(encode(message))

    def close(self) -> None:
        """Call it once the other side has gone."""
        self._queue.put(None)
        self._thread.join()
        self._channel.close()

    def _run(self) -> None:
        while parts := self._queue.get():
            self._channel.send(parts)
            del parts  # they may hold an adapter's weights
