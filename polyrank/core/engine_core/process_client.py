"""The front end's client of an engine core that runs in a child process. `process_main.py` has the other side."""

import asyncio
import copy
import dataclasses
import itertools
import logging
import socket
import threading
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from polyrank import tracing
from polyrank.core.config import EngineConfig
from polyrank.core.distributed import workers
from polyrank.core.engine_core.channel import Channel, Outbox
from polyrank.core.engine_core.client import CoreClient
from polyrank.core.engine_core.core import CoreInfo, CoreStats
from polyrank.core.engine_core.messages import Call, Handle
from polyrank.core.engine_core.outputs import OutputSink
from polyrank.core.scheduler.output import StepOutputs, Token
from polyrank.core.scheduler.sequence import Report, Sequence
from polyrank.core.scheduler.watchdog import Watchdog
from polyrank.core.worker.trace import save_trace
from polyrank.errors import UnavailableError
from polyrank.lora.adapter import Packed
from polyrank.models.checkpoint import Checkpoint
from polyrank.multimodal.item import MediaItem
from polyrank.structure.constraint import Constraint, Grammars

logger = logging.getLogger(__name__)

PROGRAM = "polyrank.core.engine_core.process_main"
_CLOSE_SECONDS = 10  # for the core to end its step and exit; after that it is killed
_LOOK_SECONDS = 2  # for an answer that waits for no step
_LEAST_SILENCE_SECONDS = 5  # so that a small --stall-seconds does not take a late status for a stall


class _Submitted(NamedTuple):
    """What the front end keeps of a sequence until it ends."""

    report: Report
    media: list[Future[Handle]]


class ProcessClient(CoreClient):
    """Starts the core's process at once, so that its imports overlap the front end's own start.

    Weights, media and tokenizers go over a channel of their own, so that no request waits behind them.
    """

    def __init__(self, program: str = PROGRAM) -> None:
        super().__init__()
        commands, their_commands = socket.socketpair()
        bulk, their_bulk = socket.socketpair()
        with their_commands, their_bulk:
            self.process = workers.start_process(program, their_commands.fileno(), their_bulk.fileno())
        self._channel = Channel(commands)
        self._commands = Outbox(self._channel)
        self._bulk = Outbox(Channel(bulk))
        self._numbers = itertools.count()
        self._lock = threading.Lock()  # a question is either refused, or pending before the reader fails them all
        self._close_lock = threading.Lock()
        self._pending: dict[int, tuple[Future[Any], bool]] = {}  # and whether the answer is a handle
        self._submitted: dict[int, _Submitted] = {}
        self._media: weakref.WeakValueDictionary[tuple[bytes, bytes], Future[Handle]] = weakref.WeakValueDictionary()
        self._stop_reason: str | None = None
        self._core_problem: str | None = None
        self._watchdog: Watchdog | None = None
        self._last_stats: CoreStats
        self._trace = ExitStack()
        self._finish_trace: Callable[[list[tracing.Span]], None]
        self._reader = threading.Thread(target=self._read, name="polyrank-outputs", daemon=True)
        self._reader.start()

    def start(self, config: EngineConfig, checkpoint: Checkpoint, length: int) -> CoreInfo:
        log_level = logging.getLogger("polyrank").getEffectiveLevel()
        info: CoreInfo = self._ask("start", config, length, torch.get_num_threads(), log_level).result()
        info.layout.rename = checkpoint.family.rename
        seconds = max(config.stall_seconds, _LEAST_SILENCE_SECONDS)
        self._watchdog = Watchdog(seconds, self.outputs.fail_all, "its process has been silent for")
        self._watchdog.restart()
        if config.trace_file:
            self._finish_trace = partial(self._save_trace, config, self._trace.enter_context(tracing.record()))
        logger.info("The scheduler and the model run in process %d", self.process.pid)
        return info

    def close(self) -> None:
        with self._close_lock:
            self._stop("The engine was closed")
            self._commands.put((None, "close", ()))
            if self._watchdog:  # otherwise it has no model, and may be too busy importing to read that
                self._reader.join(_CLOSE_SECONDS)
            self.process.kill()
            self._reader.join()
            self._commands.close()
            self._bulk.close()
            self._trace.close()

    @property
    def problem(self) -> str | None:
        silence = self._watchdog.reason if self._watchdog and self._watchdog.stalled else None
        return self._stop_reason or self._core_problem or silence

    async def submit(self, sequences: list[Sequence], sink: OutputSink) -> None:
        first = sequences[0]
        media = [self._keep_media(first.scope.key, item) for item in first.media]
        handles: list[Any] = [await asyncio.wrap_future(kept) for kept in media]
        items = tuple(dataclasses.replace(item, data=data) for item, data in zip(first.media, handles, strict=True))
        prompt = first.tokens
        for sequence in sequences:
            if sequence.tokens == prompt:  # so that it crosses once for all `n` answers
                sequence.tokens = cast(list[int], Call(list, prompt))
            sequence.media = items
            self._submitted[sequence.id] = _Submitted(sequence.report, media)
        for fork in sequences[1:]:  # their prompt is the first's, which thus crosses only once
            fork.tokens = cast(list[int], Call(list, first.tokens))
        self.outputs.open((sequence.id for sequence in sequences), sink)
        self.check_alive()  # a failure after this finds the sequences open
        self._commands.put((None, "submit", (sequences,)))

    def abort(self, sequence: int) -> None:
        self.outputs.forget(sequence)
        self._commands.put((None, "abort", (sequence,)))
        self._submitted.pop(sequence, None)

    def set_held(self, sequences: list[int], held: bool) -> None:
        self._commands.put((None, "set_held", (sequences, held)))

    def control(self, name: str, *arguments: Any) -> Future[Any]:
        return self._ask("control", name, *arguments)

    def stats(self) -> CoreStats:
        """A core that is dead or does not answer has its last figures, as it would on a thread."""
        with suppress(UnavailableError, TimeoutError):
            self._last_stats = self._ask("stats").result(_LOOK_SECONDS)
        return copy.deepcopy(self._last_stats)

    def on_device(self, digests: Collection[str]) -> set[str]:
        try:
            return set(self._ask("on_device", digests).result(_LOOK_SECONDS))
        except TimeoutError:
            raise UnavailableError("The engine's process does not answer") from None

    def keep_weights(self, packed: Packed) -> Packed:
        return cast(Packed, self._keep(packed).result())

    def grammars(self, describe: Callable[[], str], end_tokens: Collection[int]) -> Grammars:
        return _RemoteGrammars(self, describe, end_tokens)

    def _keep(self, value: object) -> Future[Handle]:
        """Sends a value, which the core's process then keeps for as long as its handle lives."""
        return self._ask("keep", value, bulk=True, handle=True)

    def _keep_media(self, scope: bytes, item: MediaItem) -> Future[Handle]:
        """The open requests of a scope share one copy of an item."""
        kept = self._media.get((scope, item.digest))
        if kept is None:
            kept = self._media[scope, item.digest] = self._keep(item.data)
        return kept

    def _ask(self, name: str, *arguments: Any, bulk: bool = False, handle: bool = False) -> Future[Any]:
        """Calls a method of `CoreServer`. With `handle`, the core keeps the result, and the future gets its handle."""
        number = next(self._numbers)
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # others may wait for it too
        with self._lock:
            if self._stop_reason:
                answer.set_exception(UnavailableError(self._stop_reason))
                return answer
            self._pending[number] = answer, handle
        (self._bulk if bulk else self._commands).put(((number, handle), name, arguments))
        return answer

    def _stop(self, reason: str) -> bool:
        """Refuses all that comes from now on. Returns whether this is the first reason to."""
        with self._lock:
            first = not self._stop_reason
            self._stop_reason = self._stop_reason or reason
        return first

    def _read(self) -> None:
        try:
            while True:
                self._dispatch(*self._channel.receive())
        except EOFError:
            pass
        except Exception:
            logger.exception("A message from the engine's process could not be read")
            self.process.kill()
        reason = f"The engine has died: its process ended with the status {self.process.wait()}"
        if self._stop(reason):
            self.lost = reason
            logger.error("%s", reason)
        if self._watchdog:
            self._watchdog.close()
        assert self._stop_reason
        self.outputs.fail_all(self._stop_reason)
        while self._pending:
            _, (answer, _) = self._pending.popitem()
            answer.set_exception(UnavailableError(self._stop_reason))

    def _dispatch(self, name: str, arguments: tuple[Any, ...]) -> None:
        getattr(self, f"_on_{name}")(*arguments)

    def _on_answer(self, number: int, value: Any, error: Exception | None) -> None:
        answer, is_handle = self._pending.pop(number)
        if error:
            return answer.set_exception(error)
        if is_handle:
            value = Handle(number)
            weakref.finalize(value, self._commands.put, (None, "drop", (number,))).atexit = False
        return answer.set_result(value)

    def _on_scores(self, number: int, scores: list[Token]) -> None:
        submitted = self._submitted.get(number)
        if submitted and submitted.report.scores is not None:
            submitted.report.scores += scores

    def _on_outputs(self, outputs: StepOutputs, starts: dict[int, float | None]) -> None:
        for number, started in starts.items():
            if submitted := self._submitted.get(number):
                submitted.report.started = started
        for output in outputs.others:
            if output.finish:
                self._submitted.pop(output.sequence, None)
        self.outputs.deliver(outputs)

    def _on_status(self, problem: str | None, stats: CoreStats) -> None:
        self._core_problem = problem
        self._last_stats = stats
        if self._watchdog:
            self._watchdog.restart()

    def _on_failure(self, reason: str) -> None:
        self._core_problem = reason
        self.outputs.fail_all(reason)

    def _on_log(self, record: logging.LogRecord) -> None:
        target = logging.getLogger(record.name)
        if target.isEnabledFor(record.levelno):
            target.handle(record)

    def _on_trace(self, spans: list[tracing.Span]) -> None:
        self._finish_trace(spans)

    def _save_trace(self, config: EngineConfig, own: tracing.Recording, spans: list[tracing.Span]) -> None:
        """Writes one trace with the spans of both processes, on a thread of its own."""
        self._trace.close()
        for span in spans:
            own.add(*span)
        writer = threading.Thread(target=save_trace, args=(config, own), name="polyrank-trace")
        writer.start()
        self._trace.callback(writer.join)


class _RemoteConstraint(Call):
    """Arrives in the core's process as a new `Constraint`, at the start of a grammar that was compiled there."""

    def fresh(self) -> "_RemoteConstraint":
        return _RemoteConstraint(Constraint.fresh, self)

    def with_ends(self, tokens: Collection[int]) -> "_RemoteConstraint":
        return _RemoteConstraint(Constraint.with_ends, self, tokens)


class _RemoteGrammars(Grammars):
    """Writes grammars in the front end, but compiles them in the core's process, since matchers do not pickle."""

    def __init__(self, client: ProcessClient, describe: Callable[[], str], end_tokens: Collection[int]) -> None:
        super().__init__(describe, end_tokens)
        self._client = client
        self._remote: Handle | None = None

    def special_token(self, text: str, field: str) -> int | None:
        return cast(int | None, self._client._ask("special_token", self._opened(), text, field).result())

    def compile(self, grammar: str, scope: bytes, field: str) -> Constraint:
        compiled = self._client._ask("compile_grammar", self._opened(), grammar, scope, field, handle=True).result()
        return cast(Constraint, _RemoteConstraint(Constraint.fresh, compiled))

    def _opened(self) -> Handle:
        with self._lock:
            if not self._remote:
                describe = partial(str, self._describe())
                self._remote = self._client._keep(Call(Grammars, describe, self._end_tokens)).result()
            return self._remote
