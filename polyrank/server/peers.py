"""Coordinates the servers that share a state.

Each server cancels the requests of tenants and adapters that another has suspended, and reports its metrics and open
requests when another asks.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from polyrank.core.engine import Engine
from polyrank.errors import StorageError
from polyrank.store import journal
from polyrank.store.members import TICK_SECONDS
from polyrank.tenants.shared_quotas import SharedQuotas

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 2.0  # how long to wait for a process's new report before using its last one

Report = dict[str, Any]


class Peers:
    """This server's link to the others.

    `report` describes this process, and is called only when a report is asked for.
    """

    def __init__(self, engine: Engine, quotas: SharedQuotas, report: Callable[[], Awaitable[Report]]) -> None:
        self._engine = engine
        self._members = engine.members
        self._quotas = quotas
        self._report = report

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
        """Returns the report of every live server, by the server's id."""
        members = self._members
        deadline = time.monotonic() + _REPORT_SECONDS

        def late(number: int) -> bool:
            return any(
                member.reported is not None and member.reported < number for member in members.others("reported")
            )

        try:
            number = await asyncio.to_thread(members.announce, journal.REPORTS)
            while await asyncio.to_thread(late, number) and time.monotonic() < deadline:
                await asyncio.sleep(TICK_SECONDS / 4)
            others = await asyncio.to_thread(members.others, "report")
        except StorageError as error:  # still report this server's figures, which matter most in an outage
            logger.warning("The other servers cannot be asked: %s", error)
            others = ()
        return {member.id: member.report for member in others if member.report} | {members.id: await self._report()}

    async def _follow(self) -> None:
        members = self._members
        done: dict[str, int] = {}
        handlers = {
            journal.TENANT: self._stop_tenants,
            journal.ADAPTERS: self._stop_adapters,
            journal.REPORTS: self._publish_report,
        }
        while True:
            await asyncio.sleep(TICK_SECONDS / 2)
            self._quotas.tidy()
            for kind, handler in handlers.items():
                number = members.latest.get(kind, 0)
                if members.together and number != done.get(kind, 0):
                    try:
                        await handler(number)
                        done[kind] = number
                    except StorageError:  # `Members` logs it
                        await asyncio.sleep(1)

    async def _stop_tenants(self, _: int) -> None:
        tenants = self._engine.tenants
        await asyncio.to_thread(tenants.refresh)
        self._quotas.cancel_inactive(tenants)

    async def _stop_adapters(self, _: int) -> None:
        if reservations := list(self._quotas):
            suspended = await asyncio.to_thread(self._engine.suspended_adapters)
            for reservation in reservations:
                reservation.suspend_adapters(suspended)

    async def _publish_report(self, number: int) -> None:
        await asyncio.to_thread(self._members.say, reported=number, report=await self._report())
