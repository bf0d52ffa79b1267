"""Tenants and their keys. Requests read a copy in memory, which follows the database.

Changes go to the database first, except those that take access away. Those must work even when the disk is full.
"""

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
from polyrank.store.database import writing
from polyrank.store.state import State
from polyrank.tenants.scope import DEFAULT_TENANT, Scope
from polyrank.tenants.settings import ConfiguredTenant, Tenant, TenantSettings, check_id
from polyrank.tenants.withdrawals import Withdrawal, Withdrawals

_SETTINGS = set(TenantSettings.model_fields)
_MOST_BY_NAME = 500  # when this many tenants have changed, all are reloaded


def hash_key(key: bytes) -> str:
    """Returns the hash under which a key is stored. Keys are long and random, so a fast hash is enough."""
    return hashlib.sha256(key).hexdigest()


@dataclass(frozen=True)
class Key:
    """A tenant's API key, stored as its hash.

    A revoked key is kept as an expired one, so that a --config file that still lists it does not bring it back.
    """

    id: str
    tenant: str
    hash: str
    created: float
    expires: float | None = None
    configured: bool = False
    label: str | None = None

    @property
    def valid(self) -> bool:
        return self.expires is None or time.time() < self.expires


def _merged(old: TenantSettings, given: Mapping[str, Any]) -> dict[str, Any]:
    fields = old.model_dump(include=_SETTINGS)
    return {**fields, **given, "limits": fields["limits"] | given.get("limits", {})}


def _stored_settings(tenant: Tenant) -> dict[str, Any]:
    """Returns the settings to store. Defaults are left out, as an earlier release refuses those it does not know."""
    return tenant.model_dump(include=_SETTINGS, exclude_defaults=True)


class Directory:
    """The tenants and their keys.

    It is safe to use from any thread. `purge` deletes everything else that a tenant owns.
    """

    def __init__(self, state: State, purge: Callable[[str], object]) -> None:
        self._database = state.database
        self._purge = purge
        self._lock = threading.Lock()
        self._tenants: dict[str, Tenant] = {}
        self._keys: dict[str, Key] = {}  # by hash
        self._keys_of: dict[str, list[Key]] = {}
        self._epoch = 0
        self._reserve = state.reserve
        self._withdrawals = Withdrawals(self._store_withdrawals, state.reserve)
        self.shared = state.shared
        with self._database.read() as connection:
            self._seen = journal.latest(connection)
        self._read(None)
        with self._changing():
            if DEFAULT_TENANT not in self._tenants:
                self.put(DEFAULT_TENANT, {})

    def close(self) -> None:
        self._withdrawals.close()

    def refresh(self) -> None:
        """Loads every change that any process has committed. It costs one query if there is none."""
        with self._database.read() as connection:
            changes = journal.since(connection, self._seen)
        if changes:
            with self._lock:
                changed = [
                    change.name for change in changes if change.kind == journal.TENANT and change.number > self._seen
                ]
                if changed:
                    self._read(changed if len(changed) < _MOST_BY_NAME else None)
                self._seen = max(self._seen, changes[-1].number)

    def _read(self, names: Collection[str] | None) -> None:
        """Reloads the named tenants and their keys, or all of them for None.

        Readers take no lock, so an entry that survives the reload must never be missing during it.
        """
        tenants = select(schema.tenants)
        keys = select(schema.keys).order_by(schema.keys.c.created)
        if names is not None:
            tenants = tenants.where(schema.tenants.c.id.in_(names))
            keys = keys.where(schema.keys.c.tenant.in_(names))
        keys_of = defaultdict[str, list[Key]](list)
        with self._database.read() as connection:
            found = {
                row.id: Tenant(id=row.id, created=row.created, **row.settings) for row in connection.execute(tenants)
            }
            for row in connection.execute(keys):
                keys_of[row.tenant].append(Key(**row._mapping))
        for name in {*found, *(self._tenants if names is None else names)}:
            self._publish(name, found.get(name), keys_of[name])

    def _publish(self, name: str, new: Tenant | None, keys: list[Key]) -> None:
        """Puts a tenant and its keys into memory, as changed by any withdrawals that the database does not have yet."""
        if new:
            withdrawn = {withdrawal.key for withdrawal in self._withdrawals.of(new)}
            keys = [replace(key, expires=0.0) if key.id in withdrawn else key for key in keys]
            if None in withdrawn:
                new = new.model_copy(update={"suspended": True})
        old = self._tenants.get(name)
        own = {key.hash: key for key in keys}
        if old and (not new or (new.sharing, new.created) != (old.sharing, old.created)):
            self._epoch += 1
        self._keys |= own
        for key in self._keys_of.get(name, ()):
            if key.hash not in own and self._keys.get(key.hash) is key:
                del self._keys[key.hash]
        if new:
            self._tenants[name] = new
            self._keys_of[name] = keys
        elif old:
            del self._tenants[name], self._keys_of[name]

    @property
    def has_keys(self) -> bool:
        """Whether any tenant has a key. Revoked keys count, since revoking the last one must not open the server."""
        return bool(self._keys)

    def find(self, tenant: str) -> Tenant | None:
        return self._tenants.get(tenant)

    def get(self, tenant: str) -> Tenant:
        found = self.find(tenant)
        if found is None:
            raise NotFoundError(f"No tenant has the id {tenant[:128]!r}", "tenant")
        return found

    def check_active(self, earlier: Tenant) -> None:
        """Raises if a tenant has been suspended or deleted since it was looked up, even if another now has its id."""
        found = self.find(earlier.id)
        if not found or found.created != earlier.created:
            raise ForbiddenError(f"The tenant {earlier.id!r} is deleted")
        if found.suspended:
            raise ForbiddenError(f"The tenant {earlier.id!r} is suspended")

    def all(self) -> list[Tenant]:
        return sorted(self._tenants.copy().values(), key=lambda tenant: tenant.id)

    def scope(self, tenant: str, salt: str | None) -> Scope:
        found = self.get(tenant)
        if found.suspended:
            raise ForbiddenError(f"The tenant {tenant!r} is suspended")
        return Scope(
            tenant=tenant,
            salt=salt,
            weight=found.weight,
            sharing=found.sharing,
            created=found.created,
            epoch=self._epoch,
        )

    def put(self, tenant: str, changes: Mapping[str, Any]) -> tuple[Tenant, bool]:
        """Creates or updates a tenant, and returns it with whether it is new.

        Settings and limits that `changes` does not name stay as they are.
        """
        check_id(tenant)
        with validating_request():
            given = TenantSettings.model_validate(changes).model_dump(exclude_unset=True)
        self.refresh()
        found = self.find(tenant)
        if found and given.get("suspended"):
            self._withdraw(Withdrawal(tenant, found.created))
            if _merged(found, given) == _merged(found, {"suspended": True}):
                return found.model_copy(update={"suspended": True}), False
        with self._changing():
            old = self._tenants.get(tenant)
            settings = _merged(old or TenantSettings(), given)
            new = Tenant(id=tenant, created=old.created if old else time.time(), **settings)
            if old:
                self._store_settings(new)
                if given.get("suspended") is False:
                    with self._lock:
                        self._withdrawals.discard(Withdrawal(tenant, old.created))
                        self._read([tenant])
            else:
                self._purge(tenant)  # a crash may have left things behind from an earlier tenant with this id
                row = {"id": tenant, "created": new.created, "settings": _stored_settings(new)}
                self._write(tenant, insert(schema.tenants).values(row))
        return new, not old

    def get_or_create(self, tenant: str) -> Tenant:
        """Returns the tenant that a gateway names, creating it with the default tenant's settings if it is new."""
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
        """Returns the valid key that matches `offered`, if there is one.

        The look-up depends only on the hash, so its timing reveals nothing about any key.
        """
        digest = hash_key(offered)
        key = self._keys.get(digest)
        return key if key and hmac.compare_digest(key.hash, digest) and key.valid else None

    def keys(self, tenant: str) -> list[Key]:
        return [key for key in self._keys_of.get(tenant, ()) if key.valid]

    def create_key(
        self, tenant: str, expire_others_in: float | None = None, label: str | None = None
    ) -> tuple[Key, str]:
        """Creates a key, and returns it with its secret, which is available only here.

        To rotate keys, give `expire_others_in`: the tenant's other keys expire after that many seconds.
        """
        secret = f"pr-{secrets.token_urlsafe(32)}"
        with self._changing():
            self.get(tenant)
            others = self.keys(tenant) if expire_others_in is not None else []
            key = replace(self._new_key(tenant, hash_key(secret.encode())), label=label)
            deadline = time.time() + (expire_others_in or 0)
            self._store_keys(
                key, *(replace(other, expires=min(other.expires or deadline, deadline)) for other in others)
            )
        return key, secret

    def label_key(self, tenant: str, key_id: str, label: str | None) -> Key:
        with self._changing():
            key = replace(self._key(tenant, key_id), label=label)
            self._store_keys(key)
        return key

    def revoke_key(self, tenant: str, key_id: str) -> Key:
        self.refresh()
        key = self._key(tenant, key_id)
        self._withdraw(Withdrawal(tenant, self.get(tenant).created, key.id))
        return replace(key, expires=0.0)

    def has_unstored_withdrawals(self, tenant: str) -> bool:
        """Returns whether the tenant's suspension, or the revocation of one of its keys, is only in memory so far."""
        found = self.find(tenant)
        return bool(found and self._withdrawals.of(found))

    def _key(self, tenant: str, key_id: str) -> Key:
        key = next((key for key in self.keys(tenant) if key.id == key_id), None)
        if not key:
            raise NotFoundError(f"The tenant has no key with the id {key_id[:40]!r}")
        return key

    def _withdraw(self, withdrawal: Withdrawal) -> None:
        name = withdrawal.tenant
        with self._lock:
            self._withdrawals.add(withdrawal)
            self._publish(name, self.find(name), self._keys_of.get(name, []))
        self._withdrawals.store()

    def _store_withdrawals(self) -> None:
        with writing(), self._changing():
            with self._lock:  # so that each of them is in the tenants' copy in memory
                unstored = [(withdrawal, self.find(withdrawal.tenant)) for withdrawal in self._withdrawals]
            for withdrawal, tenant in unstored:
                if withdrawal.key:
                    revocation = update(schema.keys).where(schema.keys.c.id == withdrawal.key).values(expires=0.0)
                    self._write(withdrawal.tenant, revocation)
                elif tenant and tenant.created == withdrawal.created:
                    self._store_settings(tenant)
                with self._lock:
                    self._withdrawals.discard(withdrawal)

    def _store_settings(self, tenant: Tenant) -> None:
        change = update(schema.tenants).where(schema.tenants.c.id == tenant.id)
        self._write(tenant.id, change.values(settings=_stored_settings(tenant)))

    def configure(self, tenants: Mapping[str, ConfiguredTenant]) -> None:
        """Applies the tenants of a --config file.

        The file's settings replace the stored ones, and its keys replace those that an earlier file gave. A suspension
        stays unless the file sets `suspended`.
        """
        owners: dict[str, str] = {}
        for tenant, settings in tenants.items():
            for digest in (*(hash_key(key.encode()) for key in settings.keys), *settings.key_hashes):
                if owners.setdefault(digest, tenant) != tenant:
                    raise ConfigError(f"The tenants {owners[digest]!r} and {tenant!r} have the same key")
        with self._changing():
            for tenant, settings in tenants.items():
                fields = _SETTINGS if "suspended" in settings.model_fields_set else _SETTINGS - {"suspended"}
                self.put(tenant, settings.model_dump(include=fields))
            dropped = [
                key for key in self._keys.copy().values() if key.configured and owners.get(key.hash) != key.tenant
            ]
            for key in dropped:
                self._write(key.tenant, delete(schema.keys).where(schema.keys.c.id == key.id))
            for digest, owner in owners.items():
                if digest not in self._keys:
                    self._store_keys(replace(self._new_key(owner, digest), configured=True))

    @staticmethod
    def _new_key(tenant: str, digest: str) -> Key:
        return Key(f"key-{secrets.token_hex(8)}", tenant, digest, time.time())

    def _store_keys(self, *keys: Key) -> None:
        """Inserts or replaces keys, which must all belong to one tenant."""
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
        self._reserve.fill()
        self.refresh()
