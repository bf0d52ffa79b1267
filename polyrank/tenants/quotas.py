"""Admission control: each tenant's rate and concurrency limits, and the server's queue. For use on one event loop."""

import math
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from polyrank.errors import ForbiddenError, LimitError, PolyrankError
from polyrank.tenants.directory import Directory
from polyrank.tenants.settings import Tenant

AdapterKey = tuple[str | None, str]  # owner, and `name` or `name@version`


@dataclass
class Bucket:
    """A token bucket that holds a minute's allowance and refills evenly.

    `spent` may exceed the allowance once an answer's true length is known.
    """

    spent: float = 0.0
    at: float = 0.0

    def left(self, per_minute: int) -> float:
        now = time.monotonic()
        self.spent = max(0.0, self.spent - (now - self.at) * per_minute / 60)
        self.at = now
        return per_minute - self.spent

    def seconds_until(self, amount: float, per_minute: int) -> float:
        return max(0.0, (amount - self.left(per_minute)) * 60 / per_minute)


@dataclass
class Account:
    """One tenant's rate buckets and open requests."""

    tenant: Tenant  # as at its latest request
    requests: Bucket = field(default_factory=Bucket)
    tokens: Bucket = field(default_factory=Bucket)
    reservations: dict["QuotaReservation", None] = field(default_factory=dict)
    queued: dict["QuotaReservation", None] = field(default_factory=dict)  # those with no token yet, oldest first

    def headers(self) -> dict[str, str]:
        """Returns OpenAI's rate limit headers."""
        limits = self.tenant.limits
        headers = {}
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
        """Raises unless the tenant may start another request, with `present` open and `queued` of those waiting."""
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
        if self.tenant.limits.requests_per_minute:
            self.requests.spent += 1

    def take(self, tokens: int) -> int:
        """Reserves tokens, and returns how many were reserved. More than a minute's allowance needs a full bucket."""
        limit = self.tenant.limits.tokens_per_minute
        if not limit:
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
    """One request's claim on its tenant's quotas, from admission until `close`.

    Its holder sets `on_cancel`, to be told when the request must stop.
    """

    def __init__(self, quotas: "Quotas", account: Account) -> None:
        self.id = uuid.uuid4().hex
        self.arrived = time.time()
        self.tenant = account.tenant.id
        self.error: PolyrankError | None = None
        self.on_cancel: Callable[[PolyrankError], object] = lambda error: None
        self.progress: Callable[[], Mapping[str, int]] = dict
        self.adapters: set[AdapterKey] = set()
        self._versions: set[AdapterKey] = set()
        self._quotas = quotas
        self._account = account
        self._suspended: set[AdapterKey] = set()  # since it arrived
        self._reserved = 0
        self._finished = False
        self.owner = account.tenant
        account.reservations[self] = account.queued[self] = None
        quotas.queued += 1

    @property
    def queued(self) -> bool:
        return self in self._account.queued

    def headers(self) -> dict[str, str]:
        return self._account.headers()

    async def confirm(self) -> None:
        """Waits for the last call to take effect.

        Where limits are shared with other processes, a refusal is raised only here.
        """

    def reserve(self, tokens: int, adapters: Iterable[AdapterKey]) -> None:
        """Reserves tokens and notes the request's adapters, each as `name@version`, once both are known."""
        self._versions = set(adapters)
        self.adapters = {(owner, selector.partition("@")[0]) for owner, selector in self._versions}
        self.suspend_adapters(())
        if self.error:
            raise self.error
        self._take(tokens)

    def start(self) -> None:
        """Takes the request out of the queue, as when its first token has come."""
        if self.queued:
            del self._account.queued[self]
            self._quotas.queued -= 1

    def suspend_adapters(self, adapters: Iterable[AdapterKey]) -> None:
        self._suspended.update(adapters)
        for _, name in (self.adapters | self._versions) & self._suspended:
            self.cancel(ForbiddenError(f"The adapter {name!r} is suspended", "model"))

    def cancel(self, error: PolyrankError) -> None:
        if not self.error:
            self.error = error
            self.start()
            self.on_cancel(error)

    def finish(self, tokens: int) -> None:
        """Says how many tokens the request really used. It stays among its tenant's open ones until `close`."""
        if self._finished:
            return
        self._finished = True
        self.start()
        # Break the reference cycle: these callbacks hold the request, which holds this reservation.
        self.progress = dict
        self.on_cancel = lambda error: None
        self._settle(tokens)

    def close(self, tokens: int = 0) -> None:
        del self._account.reservations[self]
        self.finish(tokens)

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
        return iter([reservation for account in self._accounts.values() for reservation in account.reservations])

    def admit(self, tenant: Tenant) -> QuotaReservation:
        account = self._account_of(tenant)
        account.check(len(account.reservations), len(account.queued))
        self._make_room(account)
        account.count_request()
        return QuotaReservation(self, account)

    def cancel_inactive(self, tenants: Directory) -> None:
        """Cancels the requests of tenants that have been suspended or deleted."""
        for reservation in self:
            try:
                tenants.check_active(reservation.owner)
            except ForbiddenError as error:
                reservation.cancel(error.with_traceback(None))  # which would refer to the reservation

    def _account_of(self, tenant: Tenant) -> Account:
        account = self._accounts.setdefault((tenant.id, tenant.created), Account(tenant))
        account.tenant = tenant
        return account

    def _make_room(self, arriving: Account) -> None:
        """Sheds a request if the server's queue is full.

        The tenant with the longest queue for its weight loses its newest request, which may be the arriving one.
        """
        if self.queued < self._most_queued:
            return
        waiting = (account for account in self._accounts.values() if account.queued)
        heaviest = max(waiting, key=lambda account: len(account.queued) / account.tenant.weight)
        if len(heaviest.queued) / heaviest.tenant.weight <= (len(arriving.queued) + 1) / arriving.tenant.weight:
            raise arriving.refusal("server_full", "The server is full")
        newest = next(reversed(heaviest.queued))
        newest.cancel(heaviest.refusal("server_full", "The server is full"))
