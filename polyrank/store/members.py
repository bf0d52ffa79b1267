"""Tracks the processes that share a state. Each has a row, with a heartbeat and what the others must know of it."""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from sqlalchemy import Row, delete, insert, select, update

from polyrank.errors import StorageError
from polyrank.store import journal
from polyrank.store.database import writing
from polyrank.store.schema import members, tickets
from polyrank.store.state import State

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
BEAT_SECONDS = 2.0
DEAD_SECONDS = 10.0  # without a heartbeat
_FORGOTTEN_SECONDS = 3600.0


class Members:
    """This process's view of those that share its state.

    `together` turns true once another process has been seen, and stays true. A temporary state has no members.
    """

    def __init__(self, state: State) -> None:
        self.id = f"{socket.gethostname()[:40]}-{os.getpid()}-{secrets.token_hex(3)}"
        self.database = state.database
        self.shared = state.shared
        self.together = state.remote
        self.latest: dict[str, int] = {}  # the number of the last change of each kind, as of the last tick
        self.alive = members.c.beat > self.database.now - DEAD_SECONDS
        self._followers: list[tuple[str, Callable[[], object]]] = []
        self._due: set[tuple[str, Callable[[], object]]] = set()
        self._closed = threading.Event()
        self._following = threading.Lock()
        self._threads = [
            threading.Thread(target=self._repeat, args=(work, seconds), name="polyrank-members", daemon=True)
            for work, seconds in ((self.say, BEAT_SECONDS), (self._tick, TICK_SECONDS))
            if self.shared
        ]
        with self.database.read() as connection:
            self._seen = journal.latest(connection)
        self._published: dict[str, Any] = {"seen": 0, "held": [], "reported": None}
        if self.shared:
            self._forget(members.c.beat < self.database.now - _FORGOTTEN_SECONDS)
            self.say()
            self.others()
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join()
        with suppress(StorageError):  # the others will miss its heartbeat
            self._forget(members.c.id == self.id)

    def follow(self, kind: str, follower: Callable[[], object]) -> None:
        """Registers a callback for a kind of change.

        It is called at the next tick, after each change of this kind, and at every tick for as long as it returns True.
        """
        with self._following:
            self._followers.append((kind, follower))
            self._due.add((kind, follower))

    def unfollow(self, kind: str, follower: Callable[[], object]) -> None:
        """Removes a callback, and returns once it is no longer running."""
        with self._following:
            self._followers.remove((kind, follower))

    def say(self, **columns: Any) -> None:
        """Sets columns of this process's row, which also counts as a heartbeat."""
        self._published |= {name: columns[name] for name in columns.keys() & self._published.keys()}
        values = {"beat": self.database.now, **columns}
        with writing(), self.database.write(durable=False) as connection:
            if not connection.execute(update(members).where(members.c.id == self.id).values(values)).rowcount:
                connection.execute(insert(members).values({"id": self.id, **self._published, **values}))

    def others(self, *columns: str) -> Sequence[Row[Any]]:
        """Returns the id and the given columns of each other live process."""
        if not self.shared:
            return ()
        query = select(members.c.id, *(members.c[name] for name in columns)).where(self.alive, members.c.id != self.id)
        with self.database.read() as connection:
            rows = connection.execute(query).all()
        self.together |= bool(rows)
        return rows

    def announce(self, kind: str) -> int:
        with writing(), self.database.write(durable=False) as connection:
            return journal.record(self.database, connection, kind)

    def _forget(self, condition: Any) -> None:
        with writing(), self.database.write(durable=False) as connection:
            connection.execute(delete(members).where(condition))
            connection.execute(delete(tickets).where(tickets.c.member.not_in(select(members.c.id))))

    def _tick(self) -> None:
        if not self.together:
            self.others()
        with self.database.read() as connection:
            changed = {change.kind: change.number for change in journal.since(connection, self._seen)}
        self.latest = self.latest | changed
        self._seen = max([self._seen, *changed.values()])
        with self._following:
            self._due.update((kind, follower) for kind, follower in self._followers if kind in changed)
            for kind, follower in self._followers:
                if (kind, follower) in self._due and follower() is not True:
                    self._due.remove((kind, follower))

    def _repeat(self, work: Callable[[], None], seconds: float) -> None:
        quiet_until = 0.0
        while not self._closed.wait(seconds):
            try:
                work()
            except Exception as error:  # whatever it is, the next try may get through
                if time.monotonic() > quiet_until:
                    logger.error("The shared state cannot be followed: %s", error.__cause__ or error)
                    quiet_until = time.monotonic() + 60
