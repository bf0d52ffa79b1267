"""Quotas that hold across processes.

A tenant's rates and open requests are counted in the database, in one short transaction for each decision. A tenant
without such limits costs no transaction.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

from sqlalchemy import Connection, delete, insert, select, update

from polyrank.errors import StorageError
from polyrank.store.database import writing
from polyrank.store.members import Members
from polyrank.store.schema import buckets, members, tickets
from polyrank.tenants.quotas import Account, Bucket, QuotaReservation, Quotas
from polyrank.tenants.settings import Tenant

logger = logging.getLogger(__name__)


class _SharedReservation(QuotaReservation):
    """A reservation that is counted in the database.

    Its transactions run in order on the quotas' thread, whether or not anybody waits for them.
    """

    def __init__(self, quotas: "SharedQuotas", account: Account) -> None:
        super().__init__(quotas, account)
        self._shared = quotas
        self._key = self.id
        limits = account.tenant.limits
        self._counted = bool(limits.max_concurrent or limits.max_queued)
        self._admitted = False
        self._snapshot = Account(self.owner)  # the tenant's buckets after the last transaction
        self._submit(self._admit)

    def headers(self) -> dict[str, str]:
        return self._snapshot.headers()

    async def confirm(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._last))

    def start(self) -> None:
        if self.queued and self.owner.limits.max_queued:
            self._submit(self._start)
        super().start()

    def _take(self, tokens: int) -> None:
        def take() -> None:
            with self._shared.account(self.owner) as (_, account):
                reserved = account.take(tokens)
            self._snapshot = account
            self._reserved = reserved

        if self.owner.limits.tokens_per_minute:
            self._submit(take)

    def _settle(self, tokens: int) -> None:
        def settle() -> None:
            if not (self._admitted and (self._counted or self._reserved)):
                return
            self._shared.unsettled.add(self._key)
            try:
                with self._shared.account(self.owner) as (_, account):
                    account.settle(self._reserved, tokens)
                self._snapshot = account
            except StorageError as error:
                logger.warning("A request's unused tokens cannot be given back: %s", error)

        self._submit(settle)

    def _submit(self, work: Callable[[], None]) -> None:
        self._last: Future[None] = self._shared.thread.submit(work)

    def _admit(self) -> None:
        with self._shared.account(self.owner) as (connection, account):
            query = select(tickets.c.queued).join(members, members.c.id == tickets.c.member)
            query = query.where(tickets.c.tenant == _name(self.owner), self._shared.members.alive)
            queued = connection.scalars(query).all() if self._counted else []
            account.check(len(queued), sum(queued))
            account.count_request()
            if self._counted:
                row = {"id": self._key, "member": self._shared.members.id, "tenant": _name(self.owner), "queued": True}
                connection.execute(insert(tickets), row)
        self._snapshot = account
        self._admitted = True

    def _start(self) -> None:
        with suppress(StorageError), writing(), self._shared.members.database.write(durable=False) as connection:
            connection.execute(update(tickets).where(tickets.c.id == self._key).values(queued=False))


def _name(tenant: Tenant) -> str:
    """Returns a tenant's key in the quota tables. A tenant that is deleted and made again gets a new one."""
    return f"{tenant.id} {tenant.created!r}"


class SharedQuotas(Quotas):
    """Quotas that count in the database once another process shares the state, and act as `Quotas` until then.

    Each process keeps its own server queue.
    """

    def __init__(self, most_queued: int, members: Members) -> None:
        super().__init__(most_queued)
        self.members = members
        self.thread = ThreadPoolExecutor(1, "polyrank-quotas")
        self.unsettled: set[str] = set()  # reservations that have ended; the next transaction deletes their rows

    def admit(self, tenant: Tenant) -> QuotaReservation:
        limits = tenant.limits
        limited = limits.requests_per_minute or limits.tokens_per_minute or limits.max_concurrent or limits.max_queued
        if not (limited and self.members.together):
            return super().admit(tenant)
        account = self._account_of(tenant)
        self._make_room(account)
        return _SharedReservation(self, account)

    def tidy(self) -> None:
        """Deletes the rows of reservations that ended while the database was unreachable.

        Otherwise the other processes would go on counting those requests.
        """

        def work() -> None:
            with suppress(StorageError), writing(), self.members.database.write(durable=False) as connection:
                self._delete_unsettled(connection)
                self.unsettled.clear()

        if self.unsettled:
            self.thread.submit(work)

    @contextmanager
    def account(self, tenant: Tenant) -> Iterator[tuple[Connection, Account]]:
        """Yields a tenant's account within a transaction, and must be called on `thread`.

        Changes that the block makes to the buckets are stored, unless it raises.
        """
        database = self.members.database
        name = _name(tenant)
        with writing(), database.write(durable=False) as connection:
            database.serialise(connection, f"tenant {name}")
            self._delete_unsettled(connection)
            query = select(buckets.c.requests, buckets.c.tokens, buckets.c.time)
            row = connection.execute(query.where(buckets.c.tenant == name)).first()
            # Stored times are by the database's clock, and buckets use this host's monotonic clock.
            clock_offset = connection.execute(select(database.now)).scalar_one() - time.monotonic()
            requests, tokens, stored = row or (0.0, 0.0, clock_offset)
            updated_at = min(stored - clock_offset, time.monotonic())
            account = Account(tenant, requests=Bucket(requests, updated_at), tokens=Bucket(tokens, updated_at))
            account.refill()
            yield connection, account
            account.refill()
            values = {"requests": account.requests.spent, "tokens": account.tokens.spent}
            values["time"] = account.tokens.at + clock_offset
            change = update(buckets).where(buckets.c.tenant == name) if row else insert(buckets).values(tenant=name)
            connection.execute(change.values(values))
        self.unsettled.clear()

    def _delete_unsettled(self, connection: Connection) -> None:
        if self.unsettled:
            connection.execute(delete(tickets).where(tickets.c.id.in_(self.unsettled)))
