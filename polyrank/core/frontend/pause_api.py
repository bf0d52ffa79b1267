"""The methods of `Engine` with which a training loop stops it, and borrows its device."""

import time
from collections.abc import Collection
from typing import Literal, get_args

from polyrank.core.engine_core.client import CoreClient
from polyrank.errors import RequestError

PauseMode = Literal["abort", "wait", "keep"]
WakeTag = Literal["weights", "kv_cache", "scheduling"]

_POLL_SECONDS = 0.05


class PauseApi:
    """A base class of `Engine`. These methods act on all tenants' requests."""

    _core: CoreClient

    def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        """Run no step until `resume`. New requests wait, and adapters can be added and removed.

        Open requests are ended (`abort`), are finished first (`wait`), or go on after `resume` (`keep`).
        """
        self._pause(mode, clear_cache, sleep_level=None)

    def resume(self) -> None:
        self._core.control("resume").result()

    def is_paused(self) -> bool:
        return bool(self._core.control("is_paused").result())

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Pause, and give the device's memory back until `wake_up`. A GPU's weights move to host memory.

        Level 0 frees nothing. Level 2 is the same as 1, since the base weights could not be sent again.
        """
        if level not in (0, 1, 2):
            raise RequestError("level must be 0, 1 or 2", "level")
        self._pause(mode, clear_cache=False, sleep_level=level)

    def wake_up(self, tags: Collection[WakeTag] = ()) -> None:
        """Take back the memory, or only the parts that `tags` names. The engine resumes once it has all of it."""
        known = get_args(WakeTag)
        if not set(tags) <= set(known):
            raise RequestError(f"tags must be among {', '.join(known)}", "tags")
        self._core.control("wake_up", tuple(tags) or known).result()

    def is_sleeping(self) -> bool:
        return bool(self._core.control("is_sleeping").result())

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Empty the prefix cache. While requests run it returns False, unless they may be computed again."""
        return bool(self._core.control("reset_prefix_cache", reset_running_requests).result())

    def _pause(self, mode: PauseMode, clear_cache: bool, sleep_level: int | None) -> None:
        if mode not in get_args(PauseMode):
            raise RequestError(f"mode must be one of {', '.join(get_args(PauseMode))}", "mode")
        self._core.tell("defer_arrivals")
        while not self._core.control("pause", mode, clear_cache, sleep_level).result():
            time.sleep(_POLL_SECONDS)
