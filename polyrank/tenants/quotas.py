"""Admission: each tenant's rates and requests in flight, and the server's queue. For use on one event loop."""

import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from polyrank.errors import ForbiddenError, LimitError, PolyrankError
from polyrank.tenants.settings import Tenant

AdapterKey = tuple[str | None, str]  # owner and name


@dataclass
class _Bucket:
    """It holds a minute's worth, and refills evenly. `spent` may exceed that once an answer's true length is known."""

    spent: float = 0.0
    at: float = 0.0

    def left(self, per_minute: int) -> float:
        now = time.monotonic()
        self.spent, self.at = max(0.0, self.spent - (now - self.at) * per_minute / 60), now
        return per_minute - self.spent

    def seconds_until(self, amount: float, per_minute: int) -> float:
        return max(0.0, (amount - self.left(per_minute)) * 60 / per_minute)


@dataclass
class _Account:
    tenant: Tenant  # as at its latest request
    requests: _Bucket = field(default_factory=_Bucket)
    tokens: _Bucket = field(default_factory=_Bucket)
    tickets: dict["Ticket", None] = field(default_factory=dict)
    queued: dict["Ticket", None] = field(default_factory=dict)  # those with no token yet, oldest first

    def headers(self) -> dict[str, str]:
        """OpenAI's."""
        limits, headers = self.tenant.limits, {}
        for name, limit in ("requests", limits.requests_per_minute), ("tokens", limits.tokens_per_minute):
            if limit:
                bucket: _Bucket = getattr(self, name)
                headers[f"x-ratelimit-limit-{name}"] = str(limit)
                headers[f"x-ratelimit-remaining-{name}"] = str(max(0, int(bucket.left(limit))))
                headers[f"x-ratelimit-reset-{name}"] = f"{round(bucket.seconds_until(limit, limit), 3):g}s"
        return headers

    def refusal(self, limit: str, message: str, seconds: float = 1.0) -> LimitError:
        return LimitError(message, {"retry-after": str(max(1, math.ceil(seconds))), **self.headers()}, limit)


class Ticket:
    """One request, from its admission until `close`. Its holder sets `on_cancel`, to be told when it must stop."""

    def __init__(self, quotas: "Quotas", account: _Account) -> None:
        self.id, self.arrived, self.tenant = uuid.uuid4().hex, time.time(), account.tenant.id
        self.error: PolyrankError | None = None
        self.on_cancel: Callable[[PolyrankError], object] = lambda error: None
        self.progress: Callable[[], Mapping[str, int]] = dict
        self.adapters: set[AdapterKey] = set()
        self._quotas, self._account = quotas, account
        self._suspended: set[AdapterKey] = set()  # since it arrived
        self._reserved = 0

    @property
    def queued(self) -> bool:
        return self in self._account.queued

    def headers(self) -> dict[str, str]:
        return self._account.headers()

    def reserve(self, tokens: int, adapters: Iterable[AdapterKey]) -> None:
        """Once it is known what it needs. More than a minute's tokens need a full bucket."""
        self.adapters = set(adapters)
        self.suspend_adapters(())
        if self.error:
            raise self.error
        account, limit = self._account, self._account.tenant.limits.tokens_per_minute
        if limit and (seconds := account.tokens.seconds_until(min(tokens, limit), limit)):
            message = f"The limit of {limit:,} tokens a minute leaves no room for {tokens:,}"
            raise account.refusal("tokens_per_minute", message, seconds)
        self._reserved = tokens if limit else 0
        account.tokens.spent += self._reserved

    def start(self) -> None:
        """Its first token has come."""
        if self.queued:
            del self._account.queued[self]
            self._quotas.queued -= 1

    def suspend_adapters(self, adapters: Iterable[AdapterKey]) -> None:
        self._suspended.update(adapters)
        for _, name in self.adapters & self._suspended:
            self.cancel(ForbiddenError(f"The adapter {name!r} is suspended", "model"))

    def cancel(self, error: PolyrankError) -> None:
        if not self.error:
            self.error = error
            self.start()
            self.on_cancel(error)

    def close(self, tokens: int = 0) -> None:
        """With the tokens that it did use."""
        self.start()
        del self._account.tickets[self]
        self.progress, self.on_cancel = dict, lambda error: None  # they hold the request, which holds this
        if self._reserved:
            self._account.tokens.spent = max(0.0, self._account.tokens.spent + tokens - self._reserved)


class Quotas:
    def __init__(self, most_queued: int) -> None:
        self.queued = 0
        self._most_queued = most_queued
        self._accounts: dict[tuple[str, float], _Account] = {}

    def __iter__(self) -> Iterator[Ticket]:
        return iter([ticket for account in self._accounts.values() for ticket in account.tickets])

    def admit(self, tenant: Tenant) -> Ticket:
        account, limits = self._accounts.setdefault((tenant.id, tenant.created), _Account(tenant)), tenant.limits
        account.tenant = tenant
        for limit, present, what in (
            (limits.max_concurrent, account.tickets, "concurrent"),
            (limits.max_queued, account.queued, "queued"),
        ):
            if limit and len(present) >= limit:
                raise account.refusal(f"max_{what}", f"The limit of {limit:,} {what} requests is reached")
        for limit, bucket, what in (
            (limits.requests_per_minute, account.requests, "requests"),
            (limits.tokens_per_minute, account.tokens, "tokens"),
        ):
            if limit and (seconds := bucket.seconds_until(1, limit)):
                raise account.refusal(
                    f"{what}_per_minute", f"The limit of {limit:,} {what} a minute is reached", seconds
                )
        if self.queued >= self._most_queued:
            self._shed(account)
        account.requests.spent += bool(limits.requests_per_minute)
        ticket = Ticket(self, account)
        account.tickets[ticket] = account.queued[ticket] = None
        self.queued += 1
        return ticket

    def _shed(self, arriving: _Account) -> None:
        """The tenant with the longest queue for its weight loses its newest request, which may be the arriving one."""
        waiting = (each for each in self._accounts.values() if each.queued)
        heaviest = max(waiting, key=lambda each: len(each.queued) / each.tenant.weight)
        if len(heaviest.queued) / heaviest.tenant.weight <= (len(arriving.queued) + 1) / arriving.tenant.weight:
            raise arriving.refusal("server_full", "The server is full")
        next(reversed(heaviest.queued)).cancel(heaviest.refusal("server_full", "The server is full"))
