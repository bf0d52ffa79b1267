"""Starts a worker process for each rank beyond the first, and carries the driver's messages to them.

Messages are pickles, so they go over inherited pipes that no other process can reach. A worker ends when its pipe does.
"""

import io
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from torch import Tensor

from polyrank.errors import UnavailableError
from polyrank.models.placement import Placement

_PROGRAM = "polyrank.core.distributed.worker_main"


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickles a view of a tensor as a copy.

        torch would send all the memory that it is a view of: the whole image, with each of its tiles.
        """
        if isinstance(value, Tensor) and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def post(pipe: Connection, value: object) -> None:
    """Pickles the value and sends it. `pipe.send` would move tensors to shared memory, and a container has little."""
    buffer = io.BytesIO()
    _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    pipe.send_bytes(buffer.getbuffer())


def start_process(program: str, *descriptors: int, **environment: str) -> subprocess.Popen[bytes]:
    """Starts a new process that calls the module's `run` with these file descriptors, which it inherits."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", program, *map(str, descriptors)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment,
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C is for the engine, which lets its requests finish first
    )


class Worker:
    """The driver's handle on one worker process.

    A message that needs an answer has a number, which comes back with a value or an exception.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.pipe, messages = Pipe()
        weight_pipe, self._weight_pipe = Pipe(duplex=False)
        with messages, weight_pipe:
            self.process = start_process(_PROGRAM, messages.fileno(), weight_pipe.fileno(), TQDM_DISABLE="1")
        self._transfer_thread = ThreadPoolExecutor(1, "polyrank-weights")
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        self._lost = ""  # why the process has ended, once it has

    def tell(self, message: object, number: int | None = None) -> None:
        with suppress(OSError):  # `Workers` learns of its death too, and knows the cause
            post(self.pipe, (number, message))

    def expect(self) -> tuple[int, Future[Any]]:
        number = next(self._numbers)
        answer: Future[Any] = Future()
        with self._lock:
            if self._lost:
                raise UnavailableError(self._lost)
            self._pending[number] = answer
        return number, answer

    def ask(self, message: object) -> Future[Any]:
        number, answer = self.expect()
        self.tell(message, number)
        return answer

    def transfer(self, value: object) -> None:
        """Sends something large on a pipe and a thread of its own, so that no step waits for it."""
        self._transfer_thread.submit(post, self._weight_pipe, value)

    def read_answer(self) -> None:
        number, value = self.pipe.recv()
        with self._lock:
            answer = self._pending.pop(number, None)
        if not answer:
            return
        if isinstance(value, Exception):
            answer.set_exception(value)
        else:
            answer.set_result(value)

    def end(self, reason: str) -> None:
        self.process.kill()
        with self._lock:
            self._lost = reason
            pending = self._pending
            self._pending = {}
        for answer in pending.values():
            answer.set_exception(UnavailableError(reason))

    def close(self) -> None:
        self.process.wait()
        self._transfer_thread.shutdown()
        self.pipe.close()
        self._weight_pipe.close()


class Workers:
    """All the workers of an engine.

    Ranks cannot go on without each other, so when one ends, all are ended. `on_lost` is then told why.
    """

    def __init__(self, placements: Sequence[Placement]) -> None:
        self.all = [Worker(placement) for placement in placements]
        self.lost = ""
        self.on_lost: Callable[[str], None] = lambda reason: None
        self._lock = threading.Lock()
        self._listener = threading.Thread(target=self._listen, name="polyrank-ranks", daemon=True)
        self._listener.start()

    def ask(self, message: object) -> list[Future[Any]]:
        return [worker.ask(message) for worker in self.all]

    def end(self, reason: str) -> None:
        with self._lock:
            if self.lost:
                return
            self.lost = reason
        self.on_lost(reason)
        for worker in self.all:
            worker.end(reason)

    def fail(self, error: Exception) -> None:
        """Ends the workers after the driver's own rank has failed.

        If a worker's death caused the failure, the listener gets a moment to report that as the reason instead.
        """
        self._listener.join(1)
        self.end(f"The engine has died: {error!r}")

    def close(self) -> None:
        self.end("The engine was closed")
        self._listener.join()
        for worker in self.all:
            worker.close()

    def _listen(self) -> None:
        while True:
            ready = wait([worker.pipe for worker in self.all])
            for worker in self.all:
                if worker.pipe not in ready:
                    continue
                try:
                    worker.read_answer()
                except (EOFError, OSError):
                    return self.end(f"{worker.placement} has died, with the status {worker.process.wait()}")
