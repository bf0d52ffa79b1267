"""The program of an engine core with no model: each step takes a set time, and gives every sequence a token."""

import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from polyrank.core.engine_core import process_main
from polyrank.core.engine_core.core import CoreInfo, EngineCore
from polyrank.core.engine_core.operations import Operations
from polyrank.core.scheduler.output import RunnerOutput, SchedulerOutput


class _Device(Operations):
    """Stands in for the runner's steps. The control operation `set_pace` says how long they take."""

    _step_seconds = 0.0
    _last_end = 0.0
    _steps = 0

    def set_pace(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds

    def launch(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        self._steps += 1
        sampled = RunnerOutput.repeating(step, ord("a") + self._steps % 26)
        time.sleep(max(0.0, self._last_end + self._step_seconds - time.monotonic()))
        self._last_end = time.monotonic()
        return lambda: sampled


class _StubCore(EngineCore):
    def start(self, *arguments: Any, **keywords: Any) -> CoreInfo:
        info = super().start(*arguments, **keywords)
        self._operations = device = _Device(self.loop, self._runner)
        self.loop.runner.launch = device.launch  # type: ignore[method-assign]
        return info


def run(commands: int, bulk: int) -> NoReturn:
    process_main.run(commands, bulk, _StubCore())


if __name__ == "__main__":
    run(int(sys.argv[1]), int(sys.argv[2]))
