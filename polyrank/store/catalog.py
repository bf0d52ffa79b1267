"""The catalog of adapters' names, versions and contents. Each method is one transaction.

A file is in place before the row that names it is committed, and is deleted after that row. So a crash can only leave a
file without a row. That file is recorded in `loose_files`, and the next start deletes it.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import BigInteger, Connection, Row, bindparam, case, cast, delete, exists, func, insert, select, update

from polyrank.errors import StorageError
from polyrank.store import journal
from polyrank.store.blobs import Blob
from polyrank.store.database import writing
from polyrank.store.rollout import NO_VERSION, Rollout, Version, is_serving, preferences
from polyrank.store.schema import blobs, contents, names, orphans, versions
from polyrank.store.state import State

Record = Row[Any]  # a version, with its name's columns

_VERSIONS = select(names, versions).join_from(names, versions)
_CURRENT = _VERSIONS.where(versions.c.version == names.c.current)
_others = versions.alias()
_NEWEST = select(func.max(_others.c.version)).where(_others.c.name_id == names.c.id).scalar_subquery()
_SHOWN = case((names.c.current == NO_VERSION, _NEWEST), else_=names.c.current)  # the version that stands for a name
_BY_NAME = _VERSIONS.where(
    names.c.owner == bindparam("owner"),
    names.c.name == bindparam("name"),
    versions.c.version == func.coalesce(bindparam("number"), _SHOWN),
)
_MODAL = _CURRENT.where(names.c.modality.is_not(None)).order_by(names.c.precedence)
_UNNAMED = ~exists().where(versions.c.content == contents.c.digest)
_UNUSED = ~exists().where(contents.c.blob == blobs.c.digest), ~exists().where(versions.c.tokenizer == blobs.c.digest)


@dataclass(frozen=True)
class Entry:
    """A version to be added. None leaves a name's `modality`, `pinned` or `launched` as it is."""

    owner: str
    name: str
    digest: str
    manifest: Mapping[str, Any]
    weights: Blob
    tokenizer: Blob | None
    text: Mapping[str, Any] | None
    details: Mapping[str, Any]
    modality: str | None = None
    pinned: bool | None = None
    launched: str | None = None
    staged: bool = False

    @property
    def files(self) -> list[Blob]:
        return [self.weights, *filter(None, [self.tokenizer])]


def _version(record: Record) -> Version:
    return Version(status=record.status, replaced=record.replaced, kept=record.kept, suspended_by=record.suspended_by)


def rollout_of(history: Sequence[Record]) -> Rollout:
    """Builds a name's rollout from all its records."""
    name = history[0]
    stored = {record.version: _version(record) for record in history}
    # A process of format 2 knows no splits, so it may have dropped a version that has a share.
    traffic = {number: weight for number, weight in (name.traffic or {}).items() if int(number) in stored}
    return Rollout(name.name, name.current, traffic or None, stored)


def _after_adding(entry: Entry, history: Sequence[Record], most_versions: int) -> tuple[int, Rollout]:
    """Returns the number that the entry gets, and its name's rollout with it."""
    rollout = rollout_of(history) if history else Rollout(entry.name)
    number = history[0].latest + 1 if history else 1
    rollout.add(number, entry.staged, most_versions)
    return number, rollout


def _next_precedence(connection: Connection) -> int:
    highest = connection.scalar(select(func.max(names.c.precedence)).where(names.c.modality.is_not(None))) or 0
    return max(time.time_ns(), highest + 1)  # the time alone is not enough, as hosts' clocks differ


def _save(connection: Connection, history: Sequence[Record], rollout: Rollout) -> None:
    """Writes what differs between a name's records and its changed rollout."""
    for record in history:
        this = versions.c.name_id == record.id, versions.c.version == record.version
        version = rollout.versions.get(record.version)
        if version is None:
            connection.execute(delete(versions).where(*this))
        elif version != _version(record):
            connection.execute(update(versions).where(*this).values(vars(version)))
    name = names.c.id == history[0].id
    if rollout.versions:
        connection.execute(update(names).where(name).values(current=rollout.current, traffic=rollout.traffic))
    else:
        connection.execute(delete(names).where(name))


class Catalog:
    """Reads and changes the adapter tables.

    Reading is safe from any thread. To make a change, the caller must hold the database's `exclusive` lock.
    """

    def __init__(self, state: State, most_bytes: int | None, most_versions: int) -> None:
        self._database = state.database
        self._blobs = state.blobs
        self._most_bytes = most_bytes
        self._most_versions = most_versions
        self._loose_files = state.loose_files

    @property
    def size(self) -> int:
        return int(self._all(select(func.sum(blobs.c.size)))[0][0] or 0)

    def find(self, owner: str, name: str, version: int | None = None) -> Record | None:
        """Returns a version: by default the current one, or the newest if the name has only staged ones."""
        with self._database.read() as connection:
            return connection.execute(_BY_NAME, {"owner": owner, "name": name, "number": version}).first()

    def for_user(self, current: Record, user: str | None) -> Record:
        """Returns the version that answers this user's requests for a name, given the name's current version.

        In a split, a suspended version's users go to the others. If all are suspended, one of them is returned.
        """
        if not current.traffic:
            return current
        suspended = None
        for number in preferences(current.name, current.traffic, user):
            record = current if number == current.version else self.find(current.owner, current.name, number)
            if record and not record.suspended_by:
                return record
            suspended = suspended or record
        return suspended or current  # the split has just ended, and its versions were removed

    def history(self, owner: str, name: str) -> Sequence[Record]:
        return self._all(_VERSIONS.where(names.c.owner == owner, names.c.name == name).order_by(versions.c.version))

    def page(self, owner: str, after: str, limit: int | None, search: str) -> Sequence[Record]:
        later = _VERSIONS.where(names.c.owner == owner, names.c.name > after, versions.c.version == _SHOWN)
        if search:
            later = later.where(names.c.name.icontains(search, autoescape=True))
        return self._all(later.order_by(names.c.name).limit(limit))

    def stored_after(self, entry: Entry) -> int:
        """Returns the bytes that the entry's owner would have stored after adding it, ignoring deduplication."""
        size = cast(versions.c.details["size"].as_string(), BigInteger)
        query = select(func.sum(size)).join_from(names, versions).where(names.c.owner == entry.owner)
        history = self.history(entry.owner, entry.name)
        _, rollout = _after_adding(entry, history, self._most_versions)
        dropped = sum(record.details["size"] for record in history if record.version not in rollout.versions)
        return int((self._all(query)[0][0] or 0) - dropped + entry.details["size"])

    def modal(self) -> Sequence[Record]:
        """Returns the current versions of the adapters that have a modality, in rising precedence."""
        return self._all(_MODAL)

    def pinned(self) -> frozenset[str]:
        """Returns the contents of the pinned names' serving versions."""
        records = self._all(_VERSIONS.where(names.c.pinned.is_(True)))
        return frozenset(
            record.content for record in records if is_serving(record.version, record.current, record.traffic)
        )

    def suspended(self) -> list[tuple[str, str]]:
        """Returns the owner and the `name` of each suspended adapter, or `name@version` for a version alone."""
        whole = self._all(select(names.c.owner, names.c.name).where(names.c.suspended))
        query = select(names.c.owner, names.c.name, versions.c.version).join_from(names, versions)
        alone = self._all(query.where(versions.c.suspended_by.is_not(None)))
        selectors = [(row.owner, row.name) for row in whole]
        return selectors + [(row.owner, f"{row.name}@{row.version}") for row in alone]

    def count(self, owner: str | None = None) -> int:
        query = select(func.count()).select_from(names)
        return int(self._all(query if owner is None else query.where(names.c.owner == owner))[0][0])

    def content(self, digest: str) -> Row[Any]:
        return self._all(select(contents).where(contents.c.digest == digest))[0]

    def add(self, entry: Entry) -> bool:
        """Adds a version, and returns whether that dropped an older version or replaced a weights file.

        Content that is already known is stored again, which repairs a damaged file.
        """
        digests = [entry.digest, *(file.digest for file in entry.files)]
        with self._changing() as connection:
            self._add_blobs(connection, entry.files, entry.owner)
            connection.execute(delete(orphans).where(orphans.c.digest.in_(digests)))
            old = connection.scalar(select(contents.c.blob).where(contents.c.digest == entry.digest))
            if old is None:
                row = {"digest": entry.digest, "blob": entry.weights.digest, "manifest": entry.manifest}
                connection.execute(insert(contents), row)
            else:
                connection.execute(
                    update(contents).where(contents.c.digest == entry.digest).values(blob=entry.weights.digest)
                )
            dropped = self._add_version(connection, entry)
        return dropped or old not in (None, entry.weights.digest)

    def _add_blobs(self, connection: Connection, files: Sequence[Blob], owner: str) -> None:
        digests = [file.digest for file in files]
        known = set(connection.scalars(select(blobs.c.digest).where(blobs.c.digest.in_(digests))))
        new = [{"digest": file.digest, "size": file.size} for file in files if file.digest not in known]
        added = sum(file.size for file in files if file.digest not in known)
        size = self.size if self._most_bytes else 0
        # A tenant must not learn whether its file was already here, nor what the others store.
        if owner and size + sum(file.size for file in files) > (self._most_bytes or math.inf):
            raise StorageError("The server has no room for more adapters")
        if new and self._most_bytes is not None and size + added > self._most_bytes:
            raise StorageError(
                f"The adapter needs {added:,} bytes, but {size:,} of {self._most_bytes:,} are in use "
                "(--lora-disk-bytes). Delete adapters, or lower --max-lora-versions"
            )
        for file in files:
            self._blobs.put(file)
        if new:
            connection.execute(insert(blobs), new)

    def _add_version(self, connection: Connection, entry: Entry) -> bool:
        history = connection.execute(_VERSIONS.where(names.c.owner == entry.owner, names.c.name == entry.name)).all()
        number, rollout = _after_adding(entry, history, self._most_versions)
        given = {"modality": entry.modality, "pinned": entry.pinned, "launched": entry.launched}
        values: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        values |= {"current": rollout.current, "latest": number}
        if not (history and entry.staged):
            values["precedence"] = _next_precedence(connection)
        if history:
            name_id = history[0].id
            connection.execute(update(names).where(names.c.id == name_id).values(values))
            _save(connection, history, rollout)
        else:
            new_name = {"owner": entry.owner, "name": entry.name, "pinned": False, "suspended": False}
            name_id = connection.scalar(insert(names).returning(names.c.id), new_name | values)
        row = {"name_id": name_id, "version": number, "content": entry.digest, "details": entry.details}
        row |= {"text": entry.text, "tokenizer": entry.tokenizer and entry.tokenizer.digest}
        connection.execute(insert(versions), row | vars(rollout.versions[number]))
        return len(rollout.versions) <= len(history)

    def save(self, history: Sequence[Record], rollout: Rollout, take_precedence: bool = False) -> None:
        """Stores a rollout that was built from `history` and then changed. A name with no version left is removed."""
        with self._changing() as connection:
            _save(connection, history, rollout)
            if take_precedence:
                name = names.c.id == history[0].id
                connection.execute(update(names).where(name).values(precedence=_next_precedence(connection)))

    def change(self, record: Record, name: Mapping[str, Any], version: Mapping[str, Any]) -> None:
        """Sets columns of the record's row in `names`, and of its row in `versions`."""
        with self._changing() as connection:
            if name:
                connection.execute(update(names).where(names.c.id == record.id).values(**name))
            if version:
                this = versions.c.name_id == record.id, versions.c.version == record.version
                connection.execute(update(versions).where(*this).values(**version))

    def remove(self, record: Record) -> None:
        """Removes the record's name, with all its versions."""
        with self._changing() as connection:
            connection.execute(delete(versions).where(versions.c.name_id == record.id))
            connection.execute(delete(names).where(names.c.id == record.id))

    def remove_all(self, owner: str) -> bool:
        """Removes all of an owner's adapters, and returns whether there were any."""
        if not self.count(owner):
            return False
        with self._changing() as connection:
            own = select(names.c.id).where(names.c.owner == owner)
            connection.execute(delete(versions).where(versions.c.name_id.in_(own)))
            connection.execute(delete(names).where(names.c.owner == owner))
        return True

    def find_orphans(self) -> None:
        """Marks as orphans the contents and files that nothing refers to any more."""
        known = select(orphans.c.digest)
        unnamed = select(contents.c.digest).where(_UNNAMED, contents.c.digest.not_in(known))
        unused = select(blobs.c.digest).where(*_UNUSED, blobs.c.digest.not_in(known))
        if new := self._all(unnamed.union(unused)):
            with writing(), self._database.write() as connection:
                number = journal.record(self._database, connection, journal.ADAPTERS)
                connection.execute(insert(orphans), [{"digest": digest, "since": number} for (digest,) in new])

    def orphans(self) -> dict[str, int]:
        """Returns each orphan's digest, with the number of the change that orphaned it."""
        return {orphan.digest: orphan.since for orphan in self._all(select(orphans))}

    def collect(self, unheld: Mapping[str, int]) -> None:
        """Deletes these orphans and their files, except any that have been given a name again meanwhile."""
        gone: list[str] = []
        with writing(), self._database.write() as connection:
            for digest, since in unheld.items():
                removal = delete(orphans).where(orphans.c.digest == digest, orphans.c.since == since)
                if connection.execute(removal).rowcount:
                    blob = connection.scalar(
                        delete(contents).where(contents.c.digest == digest).returning(contents.c.blob)
                    )
                    unused = delete(blobs).where(blobs.c.digest == (blob or digest), *_UNUSED)
                    gone += connection.scalars(unused.returning(blobs.c.digest))
            job = self._loose_files.record(connection, gone)
        if gone:
            self._loose_files.finish(job)

    @contextmanager
    def _changing(self) -> Iterator[Connection]:
        with writing(), self._database.write() as connection:
            yield connection
            journal.record(self._database, connection, journal.ADAPTERS)

    def _all(self, query: Any) -> Sequence[Row[Any]]:
        with self._database.read() as connection:
            return connection.execute(query).all()
