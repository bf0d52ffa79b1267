"""The front end's interface to the engine core, and its implementation for a core in the same process."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

from polyrank.core.config import EngineConfig
from polyrank.core.engine_core.core import CoreInfo, CoreStats, EngineCore
from polyrank.core.engine_core.outputs import OutputRouter, OutputSink
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.worker.trace import save_trace
from polyrank.errors import UnavailableError
from polyrank.lora.adapter import Packed
from polyrank.models.checkpoint import Checkpoint
from polyrank.structure.constraint import Grammars

logger = logging.getLogger(__name__)


def _log_failure(name: str, outcome: Future[Any]) -> None:
    error = outcome.exception()
    if error and not isinstance(error, UnavailableError):
        logger.error("The operation %s failed", name, exc_info=error)


class CoreClient(ABC):
    """All that the front end can do with the engine core. Once started, it is safe to use from any thread."""

    lost: str | None = None  # why the core's process has ended, if it had one and was not asked to

    def __init__(self) -> None:
        self.outputs = OutputRouter(self.abort)

    @abstractmethod
    def start(self, config: EngineConfig, checkpoint: Checkpoint, length: int) -> CoreInfo:
        """Loads the model, for sequences of up to `length` tokens. `close` must follow even if this raises."""

    @abstractmethod
    def close(self) -> None:
        """Fails the open requests and frees the device. It may be called more than once."""

    @property
    @abstractmethod
    def problem(self) -> str | None:
        """Why the core takes no requests now: it is closed, dead or stalled."""

    def check_alive(self) -> None:
        if problem := self.problem:
            raise UnavailableError(problem)

    @abstractmethod
    async def submit(self, sequences: list[Sequence], sink: OutputSink) -> None:
        """Queues the sequences of one request. Each must be aborted unless an output has finished it.

        From here on, the caller may read only a sequence's `report`, and only once an output has come for it.
        """

    @abstractmethod
    def abort(self, sequence: int) -> None: ...

    @abstractmethod
    def set_held(self, sequences: list[int], held: bool) -> None:
        """Stops sequences whose reader has fallen behind, or lets them go on."""

    @abstractmethod
    def control(self, name: str, *arguments: Any) -> Future[Any]:
        """Runs a method of `Operations` between two steps, after all that has been submitted or aborted so far.

        The future fails with an `UnavailableError` if the core stops first.
        """

    def tell(self, name: str, *arguments: Any) -> None:
        """Starts a control operation that nobody waits for."""
        self.control(name, *arguments).add_done_callback(partial(_log_failure, name))

    @abstractmethod
    def stats(self) -> CoreStats:
        """Reads the core's figures, without waiting for a step."""

    @abstractmethod
    def on_device(self, digests: Collection[str]) -> set[str]:
        """Returns those of the adapters that are on the device, without waiting for a step."""

    @abstractmethod
    def keep_weights(self, packed: Packed) -> Packed:
        """Moves an adapter's weights to the core's process. The result is only good for `Sequence.weights`."""

    @abstractmethod
    def grammars(self, describe: Callable[[], str], end_tokens: Collection[int]) -> Grammars:
        """Returns a grammar compiler whose constraints this core can follow."""


class ThreadClient(CoreClient):
    """Runs the engine core on a thread of this process."""

    def __init__(self) -> None:
        super().__init__()
        self.core = EngineCore()
        self._resources = ExitStack()
        self._started = False

    def start(self, config: EngineConfig, checkpoint: Checkpoint, length: int) -> CoreInfo:
        info = self.core.start(config, checkpoint, length, self.outputs, partial(save_trace, config), self._resources)
        self._started = True
        return info

    def close(self) -> None:
        if self._started:
            self.core.loop.close()  # so that a second caller waits for the engine's thread too
        self._resources.close()

    @property
    def problem(self) -> str | None:
        return self.core.loop.problem

    async def submit(self, sequences: list[Sequence], sink: OutputSink) -> None:
        self.outputs.open((sequence.id for sequence in sequences), sink)
        self.check_alive()  # a failure after this finds the sequences open
        self.core.loop.submit(sequences)

    def abort(self, sequence: int) -> None:
        self.outputs.forget(sequence)
        self.core.loop.abort(sequence)

    def set_held(self, sequences: list[int], held: bool) -> None:
        self.core.loop.set_held(sequences, held)

    def control(self, name: str, *arguments: Any) -> Future[Any]:
        return self.core.control(name, *arguments)

    def stats(self) -> CoreStats:
        return self.core.stats()

    def on_device(self, digests: Collection[str]) -> set[str]:
        return self.core.on_device(digests)

    def keep_weights(self, packed: Packed) -> Packed:
        return packed

    def grammars(self, describe: Callable[[], str], end_tokens: Collection[int]) -> Grammars:
        return Grammars(describe, end_tokens)
