"""Counts a tenant's upload or download of an adapter as one of its requests."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.requests import Request

from polyrank.server.http import caller_of, is_admin_route, once_admitted, quotas_of

Value = TypeVar("Value")


async def run_transfer(request: Request, transfer: Callable[[], Awaitable[Value]]) -> Value:
    """Runs a transfer under its tenant's quotas. It is aborted like any other request of that tenant.

    A tenant's transfers run one at a time, which bounds the disk space and the threads that they take.
    """
    if is_admin_route(request):
        return await transfer()
    tenant = caller_of(request).tenant
    reservation = quotas_of(request).admit(tenant)

    async def in_turn() -> Value:
        async with request.app.state.transfer_locks.setdefault((tenant.id, tenant.created), asyncio.Lock()):
            reservation.start()
            return await transfer()

    try:
        return await once_admitted(reservation, in_turn)
    finally:
        reservation.close()
        await reservation.confirm()
