"""Withdrawals of access, which are revoked keys and suspended tenants, on their way from memory to the database."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from polyrank.errors import StorageError
from polyrank.store.reserve import Reserve
from polyrank.tenants.settings import Tenant

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Withdrawal:
    """The revocation of one of a tenant's keys or, with no `key`, the tenant's suspension."""

    tenant: str
    created: float  # the tenant's, as it may be deleted and made again
    key: str | None = None


class Withdrawals:
    """The withdrawals that apply in this process, but that the database does not have yet.

    `write` stores and discards them all, or raises a `StorageError`. Calls of `add` and `discard` must not overlap.
    """

    def __init__(self, write: Callable[[], None], reserve: Reserve) -> None:
        self._write = write
        self._reserve = reserve
        self._unstored: frozenset[Withdrawal] = frozenset()
        self._closed = threading.Event()
        self._starting = threading.Lock()
        self._retrier: threading.Thread | None = None

    def __iter__(self) -> Iterator[Withdrawal]:
        return iter(self._unstored)

    def of(self, tenant: Tenant) -> list[Withdrawal]:
        return [found for found in self._unstored if (found.tenant, found.created) == (tenant.id, tenant.created)]

    def add(self, withdrawal: Withdrawal) -> None:
        self._unstored |= {withdrawal}

    def discard(self, withdrawal: Withdrawal) -> None:
        self._unstored -= {withdrawal}

    def store(self) -> None:
        """Stores the withdrawals, with the help of the disk's reserve if need be. Failing that, it keeps trying."""
        with suppress(StorageError):
            self._write()
            return
        self._reserve.release()
        try:
            self._write()
        except StorageError as error:
            logger.error("Revoked keys and suspensions apply in this process alone until they are stored: %s", error)
            with self._starting:
                if not self._retrier:
                    self._retrier = threading.Thread(target=self._retry, name="polyrank-withdrawals", daemon=True)
                    self._retrier.start()

    def close(self) -> None:
        self._closed.set()
        if self._retrier:
            self._retrier.join()
        self._try_again()
        for withdrawal in self._unstored:
            action = f"Revoke the key {withdrawal.key} of" if withdrawal.key else "Suspend"
            logger.error("%s the tenant %r again, as that was never stored", action, withdrawal.tenant)

    def _retry(self) -> None:
        while not self._closed.wait(RETRY_SECONDS):
            self._try_again()

    def _try_again(self) -> None:
        if self._unstored:
            with suppress(StorageError):  # `store` has logged it
                self._write()
                logger.info("The revoked keys and suspensions are now stored")
