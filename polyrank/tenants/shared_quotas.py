"""Limits that hold across processes. A tenant's rates and open requests are then counted in the database, in one
short transaction for each decision; a tenant without such limits costs none."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from sqlalchemy import Connection, delete, insert, select, update

from polyrank.errors import StorageError
from polyrank.store.members import Members
from polyrank.store.schema import buckets, members, tickets
from polyrank.store.state import writing
from polyrank.tenants.quotas import Account, Bucket, QuotaReservation, Quotas
from polyrank.tenants.settings import Tenant

logger = logging.getLogger(__name__)


class _SharedReservation(QuotaReservation):
    """Its transactions run in order on the quotas' thread, whether or not anybody waits for them."""

    def __init__(self, quotas: "SharedQuotas", account: Account) -> None:
        super().__init__(quotas, account)
        self._shared, self._key, limits = quotas, self.id, account.tenant.limits
        self._counted, self._admitted = bool(limits.max_concurrent or limits.max_queued), False
        self._view = Account(self.owner)  # the tenant's buckets after the last transaction
        self._later(self._admit)

    def headers(self) -> dict[str, str]:
        return self._view.headers()

    async def confirm(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._last))

    def start(self) -> None:
        if self.queued and self.owner.limits.max_queued:
            self._later(self._start)
        super().start()

    def _take(self, tokens: int) -> None:
        def take() -> None:
            with self._shared.account(self.owner) as (_, account):
                reserved = account.take(tokens)
            self._view, self._reserved = account, reserved

        if self.owner.limits.tokens_per_minute:
            self._later(take)

    def _settle(self, tokens: int) -> None:
        def settle() -> None:
            if not (self._admitted and (self._counted or self._reserved)):
                return
            self._shared.unsettled.add(self._key)
            try:
                with self._shared.account(self.owner) as (_, account):
                    account.settle(self._reserved, tokens)
                self._view = account
            except StorageError as error:
                logger.warning("A request's unused tokens cannot be given back: %s", error)

        self._later(settle)

    def _later(self, work: Callable[[], None]) -> None:
        self._last: Future[None] = self._shared.thread.submit(work)

    def _admit(self) -> None:
        with self._shared.account(self.owner) as (connection, account):
            theirs = select(tickets.c.queued).join(members, members.c.id == tickets.c.member)
            theirs = theirs.where(tickets.c.tenant == _name(self.owner), self._shared.members.alive)
            queued = connection.scalars(theirs).all() if self._counted else []
            account.check(len(queued), sum(queued))
            account.count_request()
            if self._counted:
                row = {"id": self._key, "member": self._shared.members.id, "tenant": _name(self.owner), "queued": True}
                connection.execute(insert(tickets), row)
        self._view, self._admitted = account, True

    def _start(self) -> None:
        with suppress(StorageError), writing(), self._shared.members.database.write(durable=False) as connection:
            connection.execute(update(tickets).where(tickets.c.id == self._key).values(queued=False))


def _name(tenant: Tenant) -> str:
    """One that is deleted and made again starts afresh."""
    return f"{tenant.id} {tenant.created!r}"


class SharedQuotas(Quotas):
    """As `Quotas` for as long as the process is alone. The server's queue is each process's own."""

    def __init__(self, most_queued: int, members: Members) -> None:
        super().__init__(most_queued)
        self.members, self.thread = members, ThreadPoolExecutor(1, "polyrank-quotas")
        self.unsettled: set[str] = set()  # tickets that have ended; the next transaction deletes their rows

    def admit(self, tenant: Tenant) -> QuotaReservation:
        limits = tenant.limits
        limited = limits.requests_per_minute or limits.tokens_per_minute or limits.max_concurrent or limits.max_queued
        if not (limited and self.members.together):
            return super().admit(tenant)
        self._make_room(account := self._account_of(tenant))
        return _SharedReservation(self, account)

    def tidy(self) -> None:
        """After the database has been away, or the other processes would go on counting requests that have ended."""

        def work() -> None:
            with suppress(StorageError), writing(), self.members.database.write(durable=False) as connection:
                self._delete_unsettled(connection)
                self.unsettled.clear()

        if self.unsettled:
            self.thread.submit(work)

    @contextmanager
    def account(self, tenant: Tenant) -> Iterator[tuple[Connection, Account]]:
        """On `thread`. What the block does to the buckets is stored, unless it raises."""
        database, name = self.members.database, _name(tenant)
        with writing(), database.write(durable=False) as connection:
            database.serialise(connection, f"tenant {name}")
            self._delete_unsettled(connection)
            query = select(buckets.c.requests, buckets.c.tokens, buckets.c.time)
            row = connection.execute(query.where(buckets.c.tenant == name)).first()
            ahead = connection.execute(select(database.now)).scalar_one() - time.monotonic()  # of this host's clock
            requests, tokens, stored = row or (0.0, 0.0, ahead)
            then = min(stored - ahead, time.monotonic())
            (account := Account(tenant, Bucket(requests, then), Bucket(tokens, then))).refill()
            yield connection, account
            account.refill()
            values = {"requests": account.requests.spent, "tokens": account.tokens.spent}
            values["time"] = account.tokens.at + ahead
            change = update(buckets).where(buckets.c.tenant == name) if row else insert(buckets).values(tenant=name)
            connection.execute(change.values(values))
        self.unsettled.clear()

    def _delete_unsettled(self, connection: Connection) -> None:
        if self.unsettled:
            connection.execute(delete(tickets).where(tickets.c.id.in_(self.unsettled)))
