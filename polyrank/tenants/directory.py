"""Tenants and their keys. Changes go to the database first; requests read a copy in memory, which follows it."""

import hashlib
import hmac
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from sqlalchemy import delete, insert, select, update

from polyrank.errors import ConfigError, ForbiddenError, NotFoundError, RequestError, validating_request
from polyrank.store import journal, schema
from polyrank.store.state import State, writing
from polyrank.tenants.scope import DEFAULT_TENANT, Scope
from polyrank.tenants.settings import ConfiguredTenant, Tenant, TenantSettings, check_id

_SETTINGS = set(TenantSettings.model_fields)
_MOST_BY_NAME = 500  # changed tenants; for more, all are read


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

    def __init__(self, state: State, purge: Callable[[str], object]) -> None:
        self._database, self._purge, self._lock = state.database, purge, threading.Lock()
        self._tenants: dict[str, Tenant] = {}
        self._keys: dict[str, Key] = {}  # by hash
        self._keys_of: dict[str, list[Key]] = {}
        self._epoch, self.shared = 0, state.shared
        with self._database.read() as connection:
            self._seen = journal.latest(connection)
        self._read(None)
        with self._changing():
            if DEFAULT_TENANT not in self._tenants:
                self.put(DEFAULT_TENANT, {})

    def refresh(self) -> None:
        """Take in every change that any process has committed. It costs one query if there is none."""
        with self._database.read() as connection:
            news = journal.since(connection, self._seen)
        if news:
            with self._lock:
                if changed := [each.name for each in news if each.kind == journal.TENANT and each.number > self._seen]:
                    self._read(changed if len(changed) < _MOST_BY_NAME else None)
                self._seen = max(self._seen, news[-1].number)

    def _read(self, names: Collection[str] | None) -> None:
        """Readers take no lock, so an entry that stays is never missing meanwhile."""
        tenants, keys = select(schema.tenants), select(schema.keys).order_by(schema.keys.c.created)
        if names is not None:
            tenants, keys = tenants.where(schema.tenants.c.id.in_(names)), keys.where(schema.keys.c.tenant.in_(names))
        keys_of = defaultdict[str, list[Key]](list)
        with self._database.read() as connection:
            found = {
                each.id: Tenant(id=each.id, created=each.created, **each.settings)
                for each in connection.execute(tenants)
            }
            for each in connection.execute(keys):
                keys_of[each.tenant].append(Key(**each._mapping))
        for name in {*found, *(self._tenants if names is None else names)}:
            old, new, own = self._tenants.get(name), found.get(name), {key.hash: key for key in keys_of[name]}
            self._epoch += bool(old and not (new and (new.sharing, new.created) == (old.sharing, old.created)))
            self._keys |= own
            for key in self._keys_of.get(name, ()):
                if key.hash not in own and self._keys.get(key.hash) is key:
                    del self._keys[key.hash]
            if new:
                self._tenants[name], self._keys_of[name] = new, keys_of[name]
            elif old:
                del self._tenants[name], self._keys_of[name]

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
        with self._changing():
            old = self._tenants.get(tenant)
            fields = (old or TenantSettings()).model_dump(include=_SETTINGS)
            with validating_request():
                given = TenantSettings.model_validate(changes).model_dump(exclude_unset=True)
            settings = fields | given | {"limits": fields["limits"] | given.get("limits", {})}
            new = Tenant(id=tenant, created=old.created if old else time.time(), **settings)
            if not old:
                self._purge(tenant)  # what a crash may have left of an earlier one
            self._write(
                tenant,
                update(schema.tenants).where(schema.tenants.c.id == tenant).values(settings=settings)
                if old
                else insert(schema.tenants).values(id=tenant, created=new.created, settings=settings),
            )
        return new, not old

    def get_or_create(self, tenant: str) -> Tenant:
        """For a gateway's users. A new one starts with the settings of the default tenant."""
        with self._changing():
            template = self.get(DEFAULT_TENANT).model_dump(include=_SETTINGS - {"suspended"})
            return self.find(tenant) or self.put(tenant, template)[0]

    def delete(self, tenant: str) -> Tenant:
        if tenant == DEFAULT_TENANT:
            raise RequestError("The default tenant cannot be deleted, but it can be suspended")
        with self._changing():
            found = self.get(tenant)
            self._write(
                tenant,
                delete(schema.keys).where(schema.keys.c.tenant == tenant),
                delete(schema.tenants).where(schema.tenants.c.id == tenant),
            )
            self._purge(tenant)
        return found

    def authenticate(self, offered: bytes) -> Key | None:
        """Only the hash steers the look-up, so its timing says nothing of any key."""
        key = self._keys.get(digest := hash_key(offered))
        return key if key and hmac.compare_digest(key.hash, digest) and key.valid else None

    def keys(self, tenant: str) -> list[Key]:
        return [key for key in self._keys_of.get(tenant, ()) if key.valid]

    def create_key(self, tenant: str, expire_others_in: float | None = None) -> tuple[Key, str]:
        """The key itself is given only here. To rotate, let the tenant's other keys expire after some seconds."""
        secret = f"pr-{secrets.token_urlsafe(32)}"
        with self._changing():
            self.get(tenant)
            others = self.keys(tenant) if expire_others_in is not None else []
            key, deadline = self._new_key(tenant, hash_key(secret.encode())), time.time() + (expire_others_in or 0)
            self._store_keys(key, *(replace(each, expires=min(each.expires or deadline, deadline)) for each in others))
        return key, secret

    def revoke_key(self, tenant: str, key_id: str) -> Key:
        with self._changing():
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
        with self._changing():
            for tenant, each in tenants.items():
                self.put(tenant, each.model_dump(include=_SETTINGS - ({"suspended"} - each.model_fields_set)))
            for key in [
                key for key in self._keys.copy().values() if key.configured and owners.get(key.hash) != key.tenant
            ]:
                self._write(key.tenant, delete(schema.keys).where(schema.keys.c.id == key.id))
            for digest in (each for each in owners if each not in self._keys):
                self._store_keys(replace(self._new_key(owners[digest], digest), configured=True))

    @staticmethod
    def _new_key(tenant: str, digest: str) -> Key:
        return Key(f"key-{secrets.token_hex(8)}", tenant, digest, time.time())

    def _store_keys(self, *keys: Key) -> None:
        """Of one tenant."""
        self._write(
            keys[0].tenant,
            *(delete(schema.keys).where(schema.keys.c.id == key.id) for key in keys),
            *(insert(schema.keys).values(asdict(key)) for key in keys),
        )

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._database.exclusive:
            self.refresh()
            yield

    def _write(self, tenant: str, *statements: Any) -> None:
        with writing(), self._database.write() as connection:
            for statement in statements:
                connection.execute(statement)
            journal.record(self._database, connection, journal.TENANT, tenant)
        self.refresh()
