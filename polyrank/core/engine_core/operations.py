"""What the front end may have the engine core do between two steps."""

from collections.abc import Collection

from polyrank.core.scheduler.loop import EngineLoop


class Operations:
    """The control operations, which `CoreClient.control` runs by name.

    Each runs on the engine's thread with no step in flight. Its arguments and its result must pickle.
    """

    def __init__(self, loop: EngineLoop) -> None:
        self._loop = loop

    def evict_adapter(self, digest: str) -> None:
        self._loop.scheduler.adapters.evict(digest)

    def pin_adapters(self, digests: Collection[str]) -> None:
        self._loop.scheduler.pin(digests)

    def check_invariants(self) -> None:
        """Asserts that every page and slot has exactly one owner."""
        self._loop.scheduler.check()
