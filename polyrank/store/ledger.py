"""The ledger: a record of each request and of each administrative action. Records are never deleted."""

import logging
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Table, func, insert, select

from polyrank.errors import StorageError
from polyrank.store.schema import audit, requests
from polyrank.store.state import State, writing

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 1.0
_MOST_UNWRITTEN = 1_000_000  # while the disk is full
_TOTALS = ("prompt_tokens", "cached_tokens", "completion_tokens")

Row = dict[str, Any]


@dataclass(frozen=True)
class Period:
    """A span of Unix time, from `start` up to but not including `end`, for one tenant or all."""

    tenant: str | None = None
    start: float | None = None
    end: float | None = None

    def conditions(self, table: Table) -> list[Any]:
        conditions = []
        if self.tenant is not None:
            conditions.append(table.c.tenant == self.tenant)
        if self.start is not None:
            conditions.append(table.c.time >= self.start)
        if self.end is not None:
            conditions.append(table.c.time < self.end)
        return conditions


class Ledger:
    """Writes and queries usage and audit records.

    It is safe to use from any thread. Requests are written in batches, so a crash loses those of the last
    `FLUSH_SECONDS`, unless the caller has flushed them.
    """

    def __init__(self, state: State) -> None:
        self._database = state.database
        self._unwritten: deque[tuple[Table, Mapping[str, Any]]] = deque()
        self._flushing = threading.Lock()
        self._closed = threading.Event()
        self._writer = threading.Thread(target=self._write_regularly, name="polyrank-ledger", daemon=True)
        self._writer.start()

    def close(self) -> None:
        self._closed.set()
        self._writer.join()
        self.flush()

    def add_request(self, record: Mapping[str, Any]) -> None:
        """Queues a usage record, without waiting for it to be written."""
        if len(self._unwritten) < _MOST_UNWRITTEN:
            self._unwritten.append((requests, record))
        else:
            logger.error("A usage record cannot be kept: %s", dict(record))

    def add_action(self, record: Mapping[str, Any]) -> None:
        self._unwritten.append((audit, record))
        self.flush()

    def flush(self) -> None:
        """Writes the queued records. Those that cannot be written are kept for the next flush."""
        with self._flushing:
            batch = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
            if not batch:
                return
            try:
                with writing(), self._database.write() as connection:
                    self._database.serialise(connection, "ledger")  # or a paging reader could skip a record
                    for table in requests, audit:
                        if rows := [row for row_table, row in batch if row_table is table]:
                            connection.execute(insert(table), rows)
            except StorageError as error:
                self._unwritten.extendleft(reversed(batch))
                logger.error("%d usage and audit records wait to be written: %s", len(batch), error)

    def usage(self, period: Period, by_version: bool = False) -> list[Row]:
        keys = [requests.c.tenant, requests.c.adapter]
        if by_version:
            keys.append(requests.c.version)
        totals = (func.sum(requests.c[name]).label(name) for name in _TOTALS)
        query = select(*keys, func.count().label("requests"), *totals).where(*period.conditions(requests))
        return self._rows(query.group_by(*keys).order_by(*keys))

    def requests(self, period: Period, after: str | None, limit: int) -> list[Row]:
        """Returns usage records in the order in which their requests ended.

        The cursor `after` is a record's id, because its number would reveal how much traffic other tenants have.
        """
        known = select(requests.c.number).where(requests.c.id == after, *Period(period.tenant).conditions(requests))
        conditions = period.conditions(requests)
        if after:
            conditions.append(requests.c.number > known.scalar_subquery())
        columns = (column for column in requests.c if column.name != "number")
        return self._rows(select(*columns).where(*conditions).order_by(requests.c.number).limit(limit))

    def actions(self, period: Period, after: int, limit: int) -> list[Row]:
        return self._rows(
            select(audit)
            .where(*period.conditions(audit), audit.c.id > min(after, 2**31 - 1))
            .order_by(audit.c.id)
            .limit(limit)
        )

    def _rows(self, query: Any) -> list[Row]:
        self.flush()
        with self._database.read() as connection:
            return [dict(row) for row in connection.execute(query).mappings()]

    def _write_regularly(self) -> None:
        while not self._closed.wait(FLUSH_SECONDS):
            self.flush()
