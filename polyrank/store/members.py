"""The processes that share a store. Each has a row, with a heartbeat and with what the others must know of it."""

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
from polyrank.store.schema import members, tickets
from polyrank.store.state import State, writing

logger = logging.getLogger(__name__)

TICK_SECONDS, BEAT_SECONDS = 0.25, 2.0
DEAD_SECONDS = 10.0  # without a heartbeat
_FORGOTTEN_SECONDS = 3600.0


class Members:
    """`together` turns true once another process has been seen, and stays so. A temporary state has no members."""

    def __init__(self, state: State) -> None:
        self.id = f"{socket.gethostname()[:40]}-{os.getpid()}-{secrets.token_hex(3)}"
        self.database, self.shared, self.together = state.database, state.shared, state.remote
        self.latest: dict[str, int] = {}  # the number of the last change of each kind, as of the last tick
        self.alive = members.c.beat > self.database.now - DEAD_SECONDS
        self._followers: list[tuple[str, Callable[[], object]]] = []
        self._due: set[tuple[str, Callable[[], object]]] = set()
        self._closed, self._following = threading.Event(), threading.Lock()
        self._threads = [
            threading.Thread(target=self._repeat, args=each, name="polyrank-members", daemon=True)
            for each in ((self.say, BEAT_SECONDS), (self._tick, TICK_SECONDS))
            if self.shared
        ]
        with self.database.read() as connection:
            self._seen = journal.latest(connection)
        self._said: dict[str, Any] = {"seen": 0, "held": [], "reported": None}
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
        """It is called at the next tick, after each change of this kind, and for as long as it returns True."""
        with self._following:
            self._followers.append((kind, follower))
            self._due.add((kind, follower))

    def unfollow(self, kind: str, follower: Callable[[], object]) -> None:
        """Returns once it is no longer running."""
        with self._following:
            self._followers.remove((kind, follower))

    def say(self, **columns: Any) -> None:
        """Set columns of this process's row. It counts as a heartbeat."""
        self._said |= {name: columns[name] for name in columns.keys() & self._said.keys()}
        values = {"beat": self.database.now, **columns}
        with writing(), self.database.write(durable=False) as connection:
            if not connection.execute(update(members).where(members.c.id == self.id).values(values)).rowcount:
                connection.execute(insert(members).values({"id": self.id, **self._said, **values}))

    def others(self, *columns: str) -> Sequence[Row[Any]]:
        """Those that are alive."""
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
            news = {each.kind: each.number for each in journal.since(connection, self._seen)}
        self.latest, self._seen = self.latest | news, max([self._seen, *news.values()])
        with self._following:
            self._due.update(each for each in self._followers if each[0] in news)
            for each in self._followers:
                if each in self._due and each[1]() is not True:
                    self._due.remove(each)

    def _repeat(self, work: Callable[[], None], seconds: float) -> None:
        quiet_until = 0.0
        while not self._closed.wait(seconds):
            try:
                work()
            except Exception as error:  # whatever it is, the next try may get through
                if time.monotonic() > quiet_until:
                    logger.error("The shared state cannot be followed: %s", error.__cause__ or error)
                    quiet_until = time.monotonic() + 60
