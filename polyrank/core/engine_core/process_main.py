"""The program of the engine core's process: it loads the model, and then serves the front end's messages.

It ends when the front end tells it to, or is gone.
"""

import copy
import dataclasses
import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from logging.handlers import QueueHandler
from typing import Any, NoReturn

import torch
import transformers

from polyrank import tracing
from polyrank.core.config import EngineConfig
from polyrank.core.engine_core import messages
from polyrank.core.engine_core.channel import Channel, encode
from polyrank.core.engine_core.core import CoreInfo, CoreStats, EngineCore
from polyrank.core.scheduler.output import StepOutputs
from polyrank.core.scheduler.sequence import Report, Sequence
from polyrank.core.worker import process_tuning
from polyrank.errors import EngineError, PolyrankError
from polyrank.structure.constraint import Constraint, Grammars

_STATUS_SECONDS = 1
_ORPHAN_SECONDS = 5  # to close in, once the front end is gone
_WORKERS = 32  # more than the front end has grammars compiled at once

Question = tuple[int, bool]  # its number, and whether the result is to be kept here


def _portable(error: BaseException) -> BaseException:
    """Returns an error that the front end can unpickle. One that was not raised on purpose brings its traceback."""
    try:
        portable: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        portable = EngineError(repr(error))
    if not isinstance(error, PolyrankError):
        portable.add_note(f"In the engine's process:\n{''.join(traceback.format_exception(error))}")
    return portable


class _LogForwarder(QueueHandler):
    """Sends log records to the front end, whose handlers and format then apply."""

    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send(encode(("log", (record,))))


class CoreServer:
    """Serves one `EngineCore` to a `ProcessClient`.

    A message names a method, which runs on the thread that read it. So one that takes time returns a future.
    """

    def __init__(self, core: EngineCore, channel: Channel) -> None:
        self._core = core
        self._channel = channel
        self._resources = ExitStack()
        self._workers = ThreadPoolExecutor(_WORKERS, "polyrank-grammar")
        self._settings: Future[tuple[EngineConfig, int, int]] = Future()
        self._info: Future[CoreInfo] = Future()
        self._loading = True
        self._closing = threading.Event()
        self._status_lock = threading.Lock()  # so that an older status does not follow a newer one
        self._reports: dict[int, Report] = {}  # of the sequences that have had no output yet
        self._scores_sent: dict[int, int] = {}  # of those that want their prompts' scores

    def run(self) -> None:
        """Loads the model, and reports the core's status until it is to close."""
        with self._resources:
            try:
                self._info.set_result(self._load(*self._settings.result()))
            except Exception as error:
                self._resources.close()
                self._info.set_exception(error)
                self._closing.wait()
            self._info = Future()  # the last one holds the checkpoint's adapters
            while not self._closing.wait(_STATUS_SECONDS):
                self._send_status()

    def read(self, channel: Channel) -> NoReturn:
        try:
            while True:
                self._handle(*channel.receive())
        except EOFError:
            self.close()
            time.sleep(_ORPHAN_SECONDS)
        except Exception:
            logging.exception("A message from the front end could not be handled")
        os._exit(1)

    # What the front end may ask for.

    def start(self, config: EngineConfig, length: int, threads: int, log_level: int) -> Future[CoreInfo]:
        logging.getLogger("polyrank").setLevel(log_level)
        info = self._info
        self._settings.set_result((config, length, threads))
        return info

    def close(self) -> None:
        if self._loading:  # which cannot be interrupted
            os._exit(0)
        self._closing.set()

    def submit(self, sequences: list[Sequence]) -> None:
        self._reports.update({sequence.id: sequence.report for sequence in sequences})
        self._scores_sent.update({sequence.id: 0 for sequence in sequences if sequence.report.scores is not None})
        self._core.loop.submit(sequences)

    def abort(self, sequence: int) -> None:
        self._reports.pop(sequence, None)
        self._core.loop.abort(sequence)

    def set_held(self, sequences: list[int], held: bool) -> None:
        self._core.loop.set_held(sequences, held)

    def control(self, name: str, *arguments: Any) -> Future[Any]:
        return self._core.control(name, *arguments)

    def stats(self) -> CoreStats:
        return self._core.stats()

    def on_device(self, digests: Collection[str]) -> set[str]:
        return self._core.on_device(digests)

    def keep(self, value: object) -> object:
        return value

    def drop(self, number: int) -> None:
        del messages.kept[number]

    def special_token(self, grammars: Grammars, text: str, field: str) -> Future[int | None]:
        return self._workers.submit(grammars.special_token, text, field)

    def compile_grammar(self, grammars: Grammars, grammar: str, scope: bytes, field: str) -> Future[Constraint]:
        return self._workers.submit(grammars.compile, grammar, scope, field)

    # The engine loop's `Listener`.

    def deliver(self, outputs: StepOutputs) -> None:
        if self._scores_sent:
            self._send_scores()
        if not (outputs.sequences or outputs.others):
            return
        reports = {output.sequence: self._reports.pop(output.sequence, None) for output in outputs.others}
        self._send("outputs", outputs, {number: report.started for number, report in reports.items() if report})

    def _send_scores(self) -> None:
        """They go step by step, since pickling all of a long prompt's would hold the GIL for a second."""
        for number, sent in self._scores_sent.copy().items():
            report = self._reports.get(number)
            if not report:
                del self._scores_sent[number]
            elif report.scores and len(report.scores) > sent:
                self._scores_sent[number] = len(report.scores)
                self._send("scores", number, report.scores[sent:])

    def fail_all(self, reason: str) -> None:
        with self._status_lock:
            self._send("failure", reason)

    def _load(self, config: EngineConfig, length: int, threads: int) -> CoreInfo:
        torch.set_num_threads(threads)
        info = self._core.start(config, config.open_checkpoint(), length, self, self._send_trace, self._resources)
        process_tuning.tune_process(info.allocates_in_steps, info.kernels)
        self._loading = False
        self._send_status()
        layout = copy.copy(info.layout)
        layout.rename = str  # a family need not pickle; the front end puts in its own
        return dataclasses.replace(info, layout=layout)

    def _handle(self, question: Question | None, name: str, arguments: tuple[Any, ...]) -> None:
        method = getattr(self, name)
        if question is None:
            method(*arguments)
            return
        outcome: Future[Any] = Future()
        try:
            result = method(*arguments)
            if isinstance(result, Future):
                outcome = result
            else:
                outcome.set_result(result)
        except Exception as error:
            outcome.set_exception(error)
        outcome.add_done_callback(partial(self._answer, *question))

    def _answer(self, number: int, keep: bool, outcome: Future[Any]) -> None:
        try:
            value = outcome.result()
            if keep:
                messages.kept[number] = value
            self._send("answer", number, None if keep else value, None)
        except Exception as error:
            self._send("answer", number, None, _portable(error))

    def _send(self, name: str, *arguments: Any) -> None:
        self._channel.send(encode((name, arguments)))

    def _send_status(self) -> None:
        with self._status_lock:
            self._send("status", self._core.loop.problem, self._core.stats())

    def _send_trace(self, recording: tracing.Recording) -> None:
        self._send("trace", recording.spans)


def run(commands: int, bulk: int, core: EngineCore | None = None) -> NoReturn:
    """Runs the core until its process exits, given the file descriptors of its two channels."""
    for number in signal.SIGINT, signal.SIGTERM:  # a service manager signals every process, but the front end drains
        signal.signal(number, signal.SIG_IGN)
    channel = Channel(socket.socket(fileno=commands))
    logging.basicConfig(handlers=[_LogForwarder(channel)], format="%(message)s", force=True)
    logging.captureWarnings(True)
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    server = CoreServer(core or EngineCore(), channel)
    for source in channel, Channel(socket.socket(fileno=bulk)):
        threading.Thread(target=server.read, args=(source,), name="polyrank-messages", daemon=True).start()
    try:
        server.run()
    except Exception:
        logging.exception("The engine's process has failed")
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    run(int(sys.argv[1]), int(sys.argv[2]))
