"""The program of a rank beyond the first: it loads its shard of the model, and then executes the driver's steps."""

import gc
import logging
import os
import queue
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from polyrank.core.distributed.ranks import RECAPTURE, RESET, MemoryCall, WorkerRunner
from polyrank.core.distributed.startup import RankLoader
from polyrank.core.distributed.workers import post
from polyrank.errors import ConfigError, PolyrankError


class _Messages:
    """The driver's messages. They are read ahead, so that the driver never waits for this rank to take one."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[tuple[int | None, Any]] = queue.SimpleQueue()
        self.number: int | None = None  # of the last message taken, or None if that needs no answer
        threading.Thread(target=self._read, daemon=True).start()

    def take(self) -> Any:
        self.number, message = self._queue.get()
        return message

    def answer(self, value: object, number: int | None = None) -> None:
        if number is None:
            number = self.number
        if number is not None:
            with self._lock:
                post(self._pipe, (number, value))

    def _read(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._queue.put(self._pipe.recv())
        finally:
            os._exit(0)  # even in the middle of a collective


def _start(messages: _Messages) -> WorkerRunner:
    """Runs a worker's side of start-up. `startup.py` has the driver's side."""
    config, placement, device, length, threads = messages.take()
    torch.set_num_threads(threads)
    loader = RankLoader(config, config.open_checkpoint(), placement, device, length)
    messages.answer(loader.model.layout)
    messages.answer(loader.plan(*messages.take()))
    return loader.runner(WorkerRunner, *messages.take())


def _error_of(runner: WorkerRunner, call: MemoryCall) -> Exception | None:
    try:
        getattr(runner, call.method)(*call.arguments)
    except (PolyrankError, torch.OutOfMemoryError) as error:
        return error.with_traceback(None)
    return None


def main(messages: _Messages, weight_pipe: Connection) -> None:
    def report_copy(number: int, copy: Future[None]) -> None:
        messages.answer(copy.exception(), number)

    torch.set_grad_enabled(False)
    try:
        runner = _start(messages)
    except Exception as error:
        messages.answer(ConfigError(str(error) if isinstance(error, PolyrankError) else f"A rank failed: {error!r}"))
        raise
    runner.receive_weights = weight_pipe.recv
    runner.on_copied = report_copy
    runner.warm_up()
    gc.freeze()
    while True:
        message = messages.take()
        if isinstance(message, MemoryCall):
            messages.answer(_error_of(runner, message))
            continue
        if message == RESET:
            runner.reset()
        elif message == RECAPTURE:
            runner.recapture()
        else:
            runner.launch(message)
        messages.answer(runner.encoder_runner.error)


def run(messages: int, weight_pipe: int) -> NoReturn:
    """Runs the worker until its process exits, given the file descriptors of its two pipes."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s Process {os.getpid()}: %(message)s", datefmt="%H:%M:%S")
    try:
        main(_Messages(Connection(messages)), Connection(weight_pipe, writable=False))
    except PolyrankError:  # the engine reports it
        pass
    except Exception:
        logging.exception("The rank has failed")
    os._exit(1)


if __name__ == "__main__":
    run(int(sys.argv[1]), int(sys.argv[2]))
