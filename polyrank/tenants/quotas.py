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
class Bucket:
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
class Account:
    tenant: Tenant  # as at its latest request
    requests: Bucket = field(default_factory=Bucket)
    tokens: Bucket = field(default_factory=Bucket)
    tickets: dict["QuotaReservation", None] = field(default_factory=dict)
    queued: dict["QuotaReservation", None] = field(default_factory=dict)  # those with no token yet, oldest first

    def headers(self) -> dict[str, str]:
        """OpenAI's."""
        limits, headers = self.tenant.limits, {}
        for name, limit in ("requests", limits.requests_per_minute), ("tokens", limits.tokens_per_minute):
            if limit:
                bucket: Bucket = getattr(self, name)
                headers[f"x-ratelimit-limit-{name}"] = str(limit)
                headers[f"x-ratelimit-remaining-{name}"] = str(max(0, int(bucket.left(limit))))
                headers[f"x-ratelimit-reset-{name}"] = f"{round(bucket.seconds_until(limit, limit), 3):g}s"
        return headers

    def refill(self) -> None:
        limits = self.tenant.limits
        for bucket, limit in (self.requests, limits.requests_per_minute), (self.tokens, limits.tokens_per_minute):
            bucket.left(limit or 0)

    def check(self, present: int, queued: int) -> None:
        """Raises unless the tenant may have another request beside so many."""
        limits = self.tenant.limits
        for limit, count, what in (limits.max_concurrent, present, "concurrent"), (limits.max_queued, queued, "queued"):
            if limit and count >= limit:
                raise self.refusal(f"max_{what}", f"The limit of {limit:,} {what} requests is reached")
        for limit, bucket, what in (
            (limits.requests_per_minute, self.requests, "requests"),
            (limits.tokens_per_minute, self.tokens, "tokens"),
        ):
            if limit and (seconds := bucket.seconds_until(1, limit)):
                raise self.refusal(f"{what}_per_minute", f"The limit of {limit:,} {what} a minute is reached", seconds)

    def count_request(self) -> None:
        self.requests.spent += bool(self.tenant.limits.requests_per_minute)

    def take(self, tokens: int) -> int:
        """Returns how many were reserved. More than a minute's tokens need a full bucket."""
        if not (limit := self.tenant.limits.tokens_per_minute):
            return 0
        if seconds := self.tokens.seconds_until(min(tokens, limit), limit):
            message = f"The limit of {limit:,} tokens a minute leaves no room for {tokens:,}"
            raise self.refusal("tokens_per_minute", message, seconds)
        self.tokens.spent += tokens
        return tokens

    def settle(self, reserved: int, used: int) -> None:
        if reserved:
            self.tokens.spent = max(0.0, self.tokens.spent + used - reserved)

    def refusal(self, limit: str, message: str, seconds: float = 1.0) -> LimitError:
        return LimitError(message, {"retry-after": str(max(1, math.ceil(seconds))), **self.headers()}, limit)


class QuotaReservation:
    """One request, from its admission until `close`. Its holder sets `on_cancel`, to be told when it must stop."""

    def __init__(self, quotas: "Quotas", account: Account) -> None:
        self.id, self.arrived, self.tenant = uuid.uuid4().hex, time.time(), account.tenant.id
        self.error: PolyrankError | None = None
        self.on_cancel: Callable[[PolyrankError], object] = lambda error: None
        self.progress: Callable[[], Mapping[str, int]] = dict
        self.adapters: set[AdapterKey] = set()
        self._quotas, self._account = quotas, account
        self._suspended: set[AdapterKey] = set()  # since it arrived
        self._reserved, self.owner = 0, account.tenant
        account.tickets[self] = account.queued[self] = None
        quotas.queued += 1

    @property
    def queued(self) -> bool:
        return self in self._account.queued

    def headers(self) -> dict[str, str]:
        return self._account.headers()

    async def confirm(self) -> None:
        """Where limits are shared with other processes, the last call takes effect, or is refused, only here."""

    def reserve(self, tokens: int, adapters: Iterable[AdapterKey]) -> None:
        """Once it is known what it needs."""
        self.adapters = set(adapters)
        self.suspend_adapters(())
        if self.error:
            raise self.error
        self._take(tokens)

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
        self._settle(tokens)

    def _take(self, tokens: int) -> None:
        self._reserved = self._account.take(tokens)

    def _settle(self, tokens: int) -> None:
        self._account.settle(self._reserved, tokens)


class Quotas:
    def __init__(self, most_queued: int) -> None:
        self.queued = 0
        self._most_queued = most_queued
        self._accounts: dict[tuple[str, float], Account] = {}

    def __iter__(self) -> Iterator[QuotaReservation]:
        return iter([ticket for account in self._accounts.values() for ticket in account.tickets])

    def admit(self, tenant: Tenant) -> QuotaReservation:
        account = self._account_of(tenant)
        account.check(len(account.tickets), len(account.queued))
        self._make_room(account)
        account.count_request()
        return QuotaReservation(self, account)

    def _account_of(self, tenant: Tenant) -> Account:
        account = self._accounts.setdefault((tenant.id, tenant.created), Account(tenant))
        account.tenant = tenant
        return account

    def _make_room(self, arriving: Account) -> None:
        """The tenant with the longest queue for its weight loses its newest request, which may be the arriving one."""
        if self.queued < self._most_queued:
            return
        waiting = (each for each in self._accounts.values() if each.queued)
        heaviest = max(waiting, key=lambda each: len(each.queued) / each.tenant.weight)
        if len(heaviest.queued) / heaviest.tenant.weight <= (len(arriving.queued) + 1) / arriving.tenant.weight:
            raise arriving.refusal("server_full", "The server is full")
        next(reversed(heaviest.queued)).cancel(heaviest.refusal("server_full", "The server is full"))
