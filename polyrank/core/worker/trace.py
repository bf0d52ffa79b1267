"""Writes a Chrome trace of an engine's first steps."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from polyrank import tracing
from polyrank.core.config import EngineConfig
from polyrank.errors import ConfigError
from polyrank.kernels.base import Kernels

logger = logging.getLogger(__name__)


def check_trace_file(config: EngineConfig) -> None:
    try:
        if config.trace_file:
            Path(config.trace_file).write_text("")
    except OSError as error:
        raise ConfigError(f"--trace-file cannot be written: {error}") from error


def save_trace(config: EngineConfig, recording: tracing.Recording) -> None:
    assert config.trace_file
    with Path(config.trace_file).open("w") as file:
        recording.write(file)
    logger.info("The trace is in %s", config.trace_file)


class Trace:
    """Records the first `steps` steps, and then calls `save` on a thread of its own.

    It is used on the engine's thread. Kernels that do not time themselves are left to torch's profiler.
    """

    def __init__(self, steps: int, kernels: Kernels, save: Callable[[tracing.Recording], None]) -> None:
        self._save = save
        self._steps_left = steps
        self._stack = ExitStack()
        self._recording: tracing.Recording | None = None
        self._writer: threading.Thread | None = None
        activity = ProfilerActivity.CUDA if kernels.device.type == "cuda" else ProfilerActivity.CPU
        self._profiler = None if kernels.times_itself else torch.profiler.profile(activities=[activity])

    def start(self) -> None:
        self._recording = self._stack.enter_context(tracing.record())
        if self._profiler:
            self._stack.enter_context(self._profiler)

    def count_step(self) -> None:
        self._steps_left -= 1
        if not self._steps_left:
            self._stop()

    def close(self) -> None:
        self._stop()
        if self._writer:
            self._writer.join()

    def _stop(self) -> None:
        if self._recording and not self._writer:
            self._stack.close()
            self._writer = threading.Thread(target=self._write, args=(self._recording,), name="polyrank-trace")
            self._writer.start()

    def _write(self, recording: tracing.Recording) -> None:
        profiler = self._profiler.profiler if self._profiler else None
        if profiler and profiler.kineto_results:
            for event in profiler.kineto_results.events():
                track = f"{event.device_type().name} {event.device_resource_id()}"
                recording.add(event.name(), "kernel", event.start_ns(), event.end_ns(), track)
        self._save(recording)
