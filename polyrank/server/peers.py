"""A server's dealings with the others on its state: it stops what they suspend, and they report to each other."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from polyrank.core.engine import Engine
from polyrank.errors import ForbiddenError, StorageError
from polyrank.store import journal
from polyrank.store.members import TICK_SECONDS
from polyrank.tenants.shared_quotas import SharedQuotas

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 2.0  # after which a process's last report stands in for a new one

Report = dict[str, Any]


class Peers:
    """`report` describes this process. It is called only when another asks."""

    def __init__(self, engine: Engine, quotas: SharedQuotas, report: Callable[[], Awaitable[Report]]) -> None:
        self._engine, self._members, self._quotas, self._report = engine, engine.members, quotas, report

    @asynccontextmanager
    async def following(self, _: object = None) -> AsyncIterator[None]:
        if not self._members.shared:
            yield
            return
        await asyncio.to_thread(self._members.say, reported=0)
        task = asyncio.create_task(self._follow())
        try:
            yield
        finally:
            task.cancel()

    async def reports(self) -> dict[str, Report]:
        """Of every server that is alive, by its id."""
        members, deadline = self._members, time.monotonic() + _REPORT_SECONDS

        def late(number: int) -> bool:
            return any(each.reported is not None and each.reported < number for each in members.others("reported"))

        try:
            number = await asyncio.to_thread(members.announce, journal.REPORTS)
            while await asyncio.to_thread(late, number) and time.monotonic() < deadline:
                await asyncio.sleep(TICK_SECONDS / 4)
            others = await asyncio.to_thread(members.others, "report")
        except StorageError as error:  # which is when this one's figures are wanted most
            logger.warning("The other servers cannot be asked: %s", error)
            others = ()
        return {each.id: each.report for each in others if each.report} | {members.id: await self._report()}

    async def _follow(self) -> None:
        members, done = self._members, dict[str, int]()
        duties = {journal.TENANT: self._stop_tenants, journal.ADAPTERS: self._stop_adapters, journal.REPORTS: self._say}
        while True:
            await asyncio.sleep(TICK_SECONDS / 2)
            self._quotas.tidy()
            for kind, duty in duties.items():
                if members.together and (number := members.latest.get(kind, 0)) != done.get(kind, 0):
                    try:
                        await duty(number)
                        done[kind] = number
                    except StorageError:  # `Members` logs it
                        await asyncio.sleep(1)

    async def _stop_tenants(self, _: int) -> None:
        await asyncio.to_thread((tenants := self._engine.tenants).refresh)
        for ticket in self._quotas:
            tenant = tenants.find(ticket.tenant)
            if not tenant or tenant.created != ticket.owner.created:
                ticket.cancel(ForbiddenError(f"The tenant {ticket.tenant!r} is deleted"))
            elif tenant.suspended:
                ticket.cancel(ForbiddenError(f"The tenant {ticket.tenant!r} is suspended"))

    async def _stop_adapters(self, _: int) -> None:
        if tickets := list(self._quotas):
            suspended = await asyncio.to_thread(self._engine.suspended_adapters)
            for ticket in tickets:
                ticket.suspend_adapters(suspended)

    async def _say(self, number: int) -> None:
        await asyncio.to_thread(self._members.say, reported=number, report=await self._report())
