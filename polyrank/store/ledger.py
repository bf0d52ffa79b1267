"""The ledger: a record of each request and of each administrative action."""

import bisect
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Table, insert, select

from polyrank.errors import RequestError, StorageError
from polyrank.fairness import FairExecutor
from polyrank.store import daily_totals, usage_queries
from polyrank.store.database import writing
from polyrank.store.periods import Period, day_of
from polyrank.store.schema import audit, requests
from polyrank.store.state import State
from polyrank.store.usage_queries import Row

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 1.0
READ_SECONDS = 30.0  # the longest that a query may take
_TOTAL_SECONDS = 10.0  # between rounds of totalling and pruning
_PAUSE_SECONDS = 0.05  # between batches, which leaves the database to other writers
_MOST_UNWRITTEN = 1_000_000  # while the disk is full
_READERS = 4

_Queued = tuple[Table, Mapping[str, Any]]  # a record, with its table


@dataclass(frozen=True)
class Tally:
    """A tenant's prompt and completion tokens in a period, counted in the records up to `number`.

    `own` is the part of the tenant's `Ledger.added_tokens` that had been written by then.
    """

    tokens: int
    number: int
    own: int = 0


def _billed_tokens(record: Mapping[str, Any]) -> int:
    return int(record["prompt_tokens"] + record["completion_tokens"])


def _still_unwritten(connection: Connection, batch: list[_Queued]) -> list[_Queued]:
    """Returns a batch without the records that a failed flush has written all the same.

    That happens when the connection is lost during a commit. Such records can only be the first of the batch.
    """

    def is_missing(position: int) -> bool:
        _, record = batch[position]
        return connection.scalar(select(requests.c.number).where(requests.c.id == record["id"])) is None

    positions = [position for position, (table, _) in enumerate(batch) if table is requests]
    written = bisect.bisect_left(positions, True, key=is_missing)
    return batch[positions[written - 1] + 1 :] if written else batch


class Ledger:
    """Writes and queries usage and audit records.

    It is safe to use from any thread. Requests are written in batches, so a crash loses those of the last
    `FLUSH_SECONDS`, unless the caller has flushed them. With `retention_days`, older usage records are pruned, and only
    their daily totals stay.

    A server runs queries on `query_threads`, and tallies on `tally_threads`. In each, a tenant has one at a time.
    """

    def __init__(self, state: State, retention_days: int | None = None) -> None:
        self.query_threads = FairExecutor(_READERS, "usage", per_tenant=1)
        self.tally_threads = FairExecutor(_READERS, "budgets", per_tenant=1)
        self.added_tokens: Counter[str] = Counter()  # by tenant, in all the records that this process has added
        self._written_tokens: Counter[str] = Counter()  # in those of them that are written
        self._database = state.database
        self._retention_days = retention_days
        self._unwritten: deque[_Queued] = deque()
        self._last_flush_failed = False
        self._flushing = threading.Lock()
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=work, name="polyrank-ledger", daemon=True)
            for work in (self._write_regularly, self._total_regularly)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closed.set()
        self.query_threads.close()
        self.tally_threads.close()
        for thread in self._threads:
            thread.join()
        self.flush()

    def add_request(self, record: Mapping[str, Any]) -> None:
        """Queues a usage record, without waiting for it to be written."""
        self.added_tokens[record["tenant"]] += _billed_tokens(record)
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
                    self._database.serialise(connection, "ledger")  # so that numbers become visible in rising order
                    new = _still_unwritten(connection, batch) if self._last_flush_failed else batch
                    for table in requests, audit:
                        if rows := [row for row_table, row in new if row_table is table]:
                            connection.execute(insert(table), rows)
            except StorageError as error:
                self._last_flush_failed = True
                self._unwritten.extendleft(reversed(batch))
                logger.error("%d usage and audit records wait to be written: %s", len(batch), error)
                return
            self._last_flush_failed = False
            for table, row in batch:
                if table is requests:
                    self._written_tokens[row["tenant"]] += _billed_tokens(row)

    def total_and_prune(self) -> None:
        """Brings the daily totals up to date, and prunes the records that are past their retention."""
        while daily_totals.total_next_batch(self._database):
            if self._closed.wait(_PAUSE_SECONDS):
                return
        if self._retention_days is not None:
            before_day = day_of(time.time()) - self._retention_days
            while daily_totals.prune_next_batch(self._database, before_day):
                if self._closed.wait(_PAUSE_SECONDS):
                    return

    def usage(self, period: Period, by: Sequence[str] = ("adapter",)) -> list[Row]:
        with self._reading() as snapshot:
            return usage_queries.totals(self._database, snapshot, period, by)

    def requests(self, period: Period, after: str | None, limit: int) -> list[Row]:
        with self._reading() as snapshot:
            return usage_queries.records(self._database, snapshot, period, after, limit)

    def actions(self, period: Period, after: int, limit: int) -> list[Row]:
        conditions = [*period.conditions(audit.c.tenant, audit.c.time), audit.c.id > min(after, 2**31 - 1)]
        with self._reading() as snapshot:
            rows = snapshot.execute(select(audit).where(*conditions).order_by(audit.c.id).limit(limit))
            return [dict(row) for row in rows.mappings()]

    def tally(self, period: Period, earlier: Tally | None) -> Tally:
        """Counts one tenant's tokens in a period. Given an `earlier` tally of it, only the newer records are read."""
        if earlier is None:
            with self._database.snapshot() as snapshot:
                rows = usage_queries.totals(self._database, snapshot, period, ())
                earlier = Tally(sum(map(_billed_tokens, rows)), usage_queries.last_number(snapshot))
        with self._flushing, self._database.snapshot() as snapshot:
            return Tally(
                tokens=earlier.tokens + usage_queries.tokens_after(snapshot, period, earlier.number),
                number=usage_queries.last_number(snapshot),
                own=self._written_tokens[period.tenant or ""],
            )

    @contextmanager
    def _reading(self) -> Iterator[Connection]:
        self.flush()
        try:
            with self._database.snapshot(READ_SECONDS) as snapshot:
                yield snapshot
        except TimeoutError as error:
            raise RequestError(
                f"Reading that takes more than {READ_SECONDS:g} s. Ask for a shorter period, or for whole days"
            ) from error

    def _write_regularly(self) -> None:
        while not self._closed.wait(FLUSH_SECONDS):
            self.flush()

    def _total_regularly(self) -> None:
        seconds = FLUSH_SECONDS
        while not self._closed.wait(seconds):
            seconds = _TOTAL_SECONDS
            try:
                self.total_and_prune()
            except StorageError as error:  # queries read the records themselves meanwhile
                logger.error("Usage cannot be totalled or pruned: %s", error)
