"""What the front end may have the engine core do between two steps."""

import logging
from collections.abc import Collection

import torch

from polyrank.core.scheduler.loop import EngineLoop
from polyrank.core.scheduler.preemption import preempt_all
from polyrank.core.worker.model_runner import ModelRunner
from polyrank.core.worker.sleep import KV_CACHE, WEIGHTS
from polyrank.errors import RequestError, UnavailableError

logger = logging.getLogger(__name__)


class Operations:
    """The control operations, which `CoreClient.control` runs by name.

    Each runs on the engine's thread with no step in flight. Its arguments and its result must pickle.
    """

    def __init__(self, loop: EngineLoop, runner: ModelRunner) -> None:
        self._loop = loop
        self._runner = runner
        self._sleeping = False
        self._released: set[str] = set()  # the parts of the device's memory that must come back before a step

    def evict_adapter(self, digest: str) -> None:
        self._loop.scheduler.adapters.evict(digest)

    def pin_adapters(self, digests: Collection[str]) -> None:
        self._loop.scheduler.pin(digests)

    def check_invariants(self) -> None:
        """Asserts that every page and slot has exactly one owner."""
        self._loop.scheduler.check()

    def defer_arrivals(self) -> None:
        """Starts a pause: requests that arrive from now on wait for its end."""
        self._loop.defers_arrivals = True

    def pause(self, mode: str, clear_cache: bool, sleep_level: int | None) -> bool:
        """Completes the pause. In the mode `wait`, it returns False as long as earlier requests are still running."""
        loop = self._loop
        if not loop.defers_arrivals:
            raise RequestError("The engine was resumed before this pause took effect")
        if mode == "wait" and not loop.paused and (loop.scheduler.running or loop.scheduler.waiting):
            return False
        loop.paused = True
        if mode == "abort":
            loop.abort_all("The request was aborted, because the server's operator has paused it")
        if clear_cache or sleep_level:
            self.reset_prefix_cache(reset_running=True)
        self._sleeping |= sleep_level is not None
        if sleep_level:
            self._release_memory()
        logger.info("The engine is %s. Requests wait", "asleep" if self._sleeping else "paused")
        return True

    def resume(self) -> None:
        if self._released:
            raise RequestError("The engine is asleep. Wake it up with /wake_up, which resumes it too")
        if self._loop.paused:
            logger.info("The engine has resumed")
        self._sleeping = False
        self._loop.resume()

    def wake_up(self, tags: Collection[str]) -> None:
        """Takes back these parts of the memory, and resumes if that leaves none. After a failure it holds none."""
        parts = self._released.intersection(tags)
        if parts and (shortage := self._restore_memory(parts)):
            self._release_memory()
            raise UnavailableError(f"The engine stays asleep, since too little device memory is free: {shortage}")
        if not self._released:
            self.resume()

    def is_paused(self) -> bool:
        return self._loop.defers_arrivals

    def is_sleeping(self) -> bool:
        return self._sleeping

    def reset_prefix_cache(self, reset_running: bool) -> bool:
        """Empties the KV cache and the encoder cache. Returns False if running requests are in the way."""
        scheduler = self._loop.scheduler
        if scheduler.running and not reset_running:
            return False
        if not self._released:  # or they are empty, and the runner's tensors have no memory
            preempt_all(scheduler)
            self._runner.reset()
            scheduler.forget_caches()
        return True

    def _release_memory(self) -> None:
        self._released = {WEIGHTS, KV_CACHE}
        self._loop.scheduler.forget_device_state()
        self._runner.release_memory()

    def _restore_memory(self, parts: set[str]) -> str | None:
        """Returns torch's message if memory runs out. The error itself would keep a failed pass's tensors."""
        try:
            self._runner.restore_memory(parts)
            if parts == self._released:
                self._runner.recapture()
        except torch.OutOfMemoryError as error:
            return str(error)
        self._released -= parts
        return None
