"""Tenants and their keys. Changes go to the database first; requests read only the copy in memory."""

import hashlib
import hmac
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from sqlalchemy import delete, insert, select, update

from polyrank.errors import ConfigError, ForbiddenError, NotFoundError, RequestError, validating_request
from polyrank.store import schema
from polyrank.store.state import State, writing
from polyrank.tenants.scope import DEFAULT_TENANT, Scope
from polyrank.tenants.settings import ConfiguredTenant, Tenant, TenantSettings, check_id

_SETTINGS = set(TenantSettings.model_fields)


def hash_key(key: bytes) -> str:
    """Keys are long and random, so a fast hash is enough."""
    return hashlib.sha256(key).hexdigest()


@dataclass(frozen=True)
class Key:
    """A revoked key stays, expired, so that a --config file that still lists it does not bring it back."""

    id: str
    tenant: str
    hash: str
    created: float
    expires: float | None = None
    configured: bool = False

    @property
    def valid(self) -> bool:
        return self.expires is None or time.time() < self.expires


class Directory:
    """Safe to use from any thread. `purge` deletes what else a tenant owns."""

    def __init__(self, state: State, purge: Callable[[str], None]) -> None:
        self._database, self._purge, self._lock, self._epoch = state.database, purge, threading.RLock(), 0
        with self._database.read() as connection:
            rows = connection.execute(select(schema.tenants))
            self._tenants = {each.id: Tenant(id=each.id, created=each.created, **each.settings) for each in rows}
            self._keys = {each.hash: Key(**each._mapping) for each in connection.execute(select(schema.keys))}
        if DEFAULT_TENANT not in self._tenants:
            self.put(DEFAULT_TENANT, {})

    @property
    def has_keys(self) -> bool:
        """Revoked ones count: revoking the last key must not open the server."""
        return bool(self._keys)

    def find(self, tenant: str) -> Tenant | None:
        return self._tenants.get(tenant)

    def get(self, tenant: str) -> Tenant:
        if (found := self.find(tenant)) is None:
            raise NotFoundError(f"No tenant has the id {tenant[:128]!r}", "tenant")
        return found

    def all(self) -> list[Tenant]:
        return sorted(self._tenants.copy().values(), key=lambda each: each.id)

    def scope(self, tenant: str, salt: str | None) -> Scope:
        if (found := self.get(tenant)).suspended:
            raise ForbiddenError(f"The tenant {tenant!r} is suspended")
        return Scope(tenant, salt, found.weight, found.sharing, found.created, self._epoch)

    def put(self, tenant: str, changes: Mapping[str, Any]) -> tuple[Tenant, bool]:
        """Settings and limits that are not named stay as they are. Also returns whether the tenant is new."""
        check_id(tenant)
        with self._lock:
            old = self._tenants.get(tenant)
            fields = (old or TenantSettings()).model_dump(include=_SETTINGS)
            with validating_request():
                given = TenantSettings.model_validate(changes).model_dump(exclude_unset=True)
            settings = fields | given | {"limits": fields["limits"] | given.get("limits", {})}
            new = Tenant(id=tenant, created=old.created if old else time.time(), **settings)
            if not old:
                self._purge(tenant)  # what a crash may have left of an earlier one
            self._write(
                update(schema.tenants).where(schema.tenants.c.id == tenant).values(settings=settings)
                if old
                else insert(schema.tenants).values(id=tenant, created=new.created, settings=settings)
            )
            self._epoch += bool(old and old.sharing != new.sharing)
            self._tenants[tenant] = new
        return new, not old

    def get_or_create(self, tenant: str) -> Tenant:
        """For a gateway's users. A new one starts with the settings of the default tenant."""
        with self._lock:
            template = self.get(DEFAULT_TENANT).model_dump(include=_SETTINGS - {"suspended"})
            return self.find(tenant) or self.put(tenant, template)[0]

    def delete(self, tenant: str) -> Tenant:
        if tenant == DEFAULT_TENANT:
            raise RequestError("The default tenant cannot be deleted, but it can be suspended")
        with self._lock:
            found = self.get(tenant)
            self._write(
                delete(schema.keys).where(schema.keys.c.tenant == tenant),
                delete(schema.tenants).where(schema.tenants.c.id == tenant),
            )
            self._keys = {digest: key for digest, key in self._keys.items() if key.tenant != tenant}
            del self._tenants[tenant]
            self._epoch += 1
            self._purge(tenant)
        return found

    def authenticate(self, offered: bytes) -> Key | None:
        """Only the hash steers the look-up, so its timing says nothing of any key."""
        key = self._keys.get(digest := hash_key(offered))
        return key if key and hmac.compare_digest(key.hash, digest) and key.valid else None

    def keys(self, tenant: str) -> list[Key]:
        return [key for key in self._keys.copy().values() if key.tenant == tenant and key.valid]

    def create_key(self, tenant: str, expire_others_in: float | None = None) -> tuple[Key, str]:
        """The key itself is given only here. To rotate, let the tenant's other keys expire after some seconds."""
        secret = f"pr-{secrets.token_urlsafe(32)}"
        with self._lock:
            self.get(tenant)
            others = self.keys(tenant) if expire_others_in is not None else []
            key, deadline = self._new_key(tenant, hash_key(secret.encode())), time.time() + (expire_others_in or 0)
            self._store_keys(key, *(replace(each, expires=min(each.expires or deadline, deadline)) for each in others))
        return key, secret

    def revoke_key(self, tenant: str, key_id: str) -> Key:
        with self._lock:
            if not (key := next((each for each in self.keys(tenant) if each.id == key_id), None)):
                raise NotFoundError(f"The tenant has no key with the id {key_id[:40]!r}")
            self._store_keys(key := replace(key, expires=0.0))
        return key

    def configure(self, tenants: Mapping[str, ConfiguredTenant]) -> None:
        """The file's settings replace the stored ones, and its keys those that an earlier file gave. A suspension
        stays unless the file speaks of it."""
        owners: dict[str, str] = {}
        for tenant, each in tenants.items():
            for digest in (*(hash_key(key.encode()) for key in each.keys), *each.key_hashes):
                if owners.setdefault(digest, tenant) != tenant:
                    raise ConfigError(f"The tenants {owners[digest]!r} and {tenant!r} have the same key")
        with self._lock:
            for tenant, each in tenants.items():
                self.put(tenant, each.model_dump(include=_SETTINGS - ({"suspended"} - each.model_fields_set)))
            for key in [key for key in self._keys.values() if key.configured and owners.get(key.hash) != key.tenant]:
                self._write(delete(schema.keys).where(schema.keys.c.id == key.id))
                del self._keys[key.hash]
            new = (self._new_key(tenant, digest) for digest, tenant in owners.items() if digest not in self._keys)
            self._store_keys(*(replace(key, configured=True) for key in new))

    @staticmethod
    def _new_key(tenant: str, digest: str) -> Key:
        return Key(f"key-{secrets.token_hex(8)}", tenant, digest, time.time())

    def _store_keys(self, *keys: Key) -> None:
        self._write(
            *(delete(schema.keys).where(schema.keys.c.id == key.id) for key in keys),
            *(insert(schema.keys).values(asdict(key)) for key in keys),
        )
        self._keys.update({key.hash: key for key in keys})

    def _write(self, *statements: Any) -> None:
        with writing(), self._database.write() as connection:
            for statement in statements:
                connection.execute(statement)
