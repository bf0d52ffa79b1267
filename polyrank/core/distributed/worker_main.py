"""The program of a rank beyond the first: it loads its piece of the model, and then does as it is told."""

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

from polyrank.core.distributed.ranks import RESET, WorkerRunner
from polyrank.core.distributed.startup import RankLoader
from polyrank.core.distributed.workers import post
from polyrank.errors import ConfigError, PolyrankError


class _Orders:
    """They are read ahead, so that the engine never waits for this rank to send it one."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._lock = pipe, threading.Lock()
        self._queue: queue.SimpleQueue[tuple[int | None, Any]] = queue.SimpleQueue()
        self.number: int | None = None  # of the last one taken
        threading.Thread(target=self._read, daemon=True).start()

    def take(self) -> Any:
        self.number, order = self._queue.get()
        return order

    def answer(self, value: object, number: int | None = None) -> None:
        if (number := self.number if number is None else number) is not None:
            with self._lock:
                post(self._pipe, (number, value))

    def _read(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._queue.put(self._pipe.recv())
        finally:
            os._exit(0)  # even in the middle of a collective


def _start(orders: _Orders) -> WorkerRunner:
    """The other side of `assembly.assemble`."""
    config, placement, device, length, threads = orders.take()
    torch.set_num_threads(threads)
    piece = RankLoader(config, config.open_checkpoint(), placement, device, length)
    orders.answer(piece.model.layout)
    orders.answer(piece.plan(*orders.take()))
    return piece.runner(WorkerRunner, *orders.take())


def main(orders: _Orders, weight_pipe: Connection) -> None:
    def landed(number: int, copy: Future[None]) -> None:
        orders.answer(copy.exception(), number)

    torch.set_grad_enabled(False)
    try:
        runner = _start(orders)
    except Exception as error:
        orders.answer(ConfigError(str(error) if isinstance(error, PolyrankError) else f"A rank failed: {error!r}"))
        raise
    runner.receive, runner.on_copied = weight_pipe.recv, landed
    runner.warm_up()
    gc.freeze()
    while True:
        if (order := orders.take()) == RESET:
            runner.reset()
        else:
            runner.launch(order)
        orders.answer(runner.encoder_runner.error)


def run(orders: int, weight_pipe: int) -> NoReturn:
    """The whole life of the process, given the file descriptors of its two pipes."""
    logging.basicConfig(format=f"%(asctime)s %(levelname)s Process {os.getpid()}: %(message)s", datefmt="%H:%M:%S")
    try:
        main(_Orders(Connection(orders)), Connection(weight_pipe, writable=False))
    except PolyrankError:  # the engine reports it
        pass
    except Exception:
        logging.exception("The rank has failed")
    os._exit(1)


if __name__ == "__main__":
    run(int(sys.argv[1]), int(sys.argv[2]))
