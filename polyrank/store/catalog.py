"""Adapters' names, versions and contents. Each method is one transaction.

A file is in place before the row that names it is committed, and is deleted after that row. So a crash can only leave
a file without a row, and the next start deletes it.
"""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, exists, func, insert, select, update

from polyrank.errors import StorageError
from polyrank.store.blobs import Blob
from polyrank.store.schema import blobs, contents, names, versions
from polyrank.store.state import State, writing

Record = Row[Any]  # a version, with its name's columns

_VERSIONS = select(names, versions).join_from(names, versions)
_CURRENT = _VERSIONS.where(versions.c.version == names.c.current)
_BY_NAME = _VERSIONS.where(
    names.c.owner == bindparam("owner"),
    names.c.name == bindparam("name"),
    versions.c.version == func.coalesce(bindparam("number"), names.c.current),
)
_MODAL = _CURRENT.where(names.c.modality.is_not(None)).order_by(names.c.precedence)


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


class Catalog:
    """Reading is safe from any thread. The caller keeps `add` and `collect` apart."""

    def __init__(self, state: State, most_bytes: int | None, most_versions: int) -> None:
        self._database, self._blobs = state.database, state.blobs
        self._most_bytes, self._most_versions = most_bytes, most_versions
        self.size = 0
        self._tidy()

    def find(self, owner: str, name: str, version: int | None = None) -> Record | None:
        with self._database.read() as connection:
            return connection.execute(_BY_NAME, {"owner": owner, "name": name, "number": version}).first()

    def history(self, owner: str, name: str) -> Sequence[Record]:
        return self._all(_VERSIONS.where(names.c.owner == owner, names.c.name == name).order_by(versions.c.version))

    def page(self, owner: str, after: str, limit: int | None) -> Sequence[Record]:
        return self._all(
            _CURRENT.where(names.c.owner == owner, names.c.name > after).order_by(names.c.name).limit(limit)
        )

    def stored_after(self, entry: Entry) -> int:
        """The bytes that its owner would have with it, counted as if no file were stored only once."""
        size = versions.c.details["size"].as_integer()
        outdated = (names.c.name == entry.name) & (versions.c.version <= names.c.latest + 1 - self._most_versions)
        query = select(func.sum(size)).join_from(names, versions).where(names.c.owner == entry.owner)
        return int((self._all(query.where(~outdated | versions.c.kept))[0][0] or 0) + entry.details["size"])

    def modal(self) -> Sequence[Record]:
        """Those with a modality, in rising precedence."""
        return self._all(_MODAL)

    def pinned(self) -> frozenset[str]:
        return frozenset(each.content for each in self._all(_CURRENT.where(names.c.pinned.is_(True))))

    def count(self, owner: str | None = None) -> int:
        query = select(func.count()).select_from(names)
        return int(self._all(query if owner is None else query.where(names.c.owner == owner))[0][0])

    def content(self, digest: str) -> Row[Any]:
        return self._all(select(contents).where(contents.c.digest == digest))[0]

    def add(self, entry: Entry) -> bool:
        """Returns whether older versions were dropped. Known content is stored again, to mend a damaged file."""
        files = [entry.weights, *filter(None, [entry.tokenizer])]
        try:
            with writing(), self._database.write() as connection:
                added = self._add_blobs(connection, files, entry.owner)
                old = connection.scalar(select(contents.c.blob).where(contents.c.digest == entry.digest))
                if old is None:
                    row = {"digest": entry.digest, "blob": entry.weights.digest, "manifest": entry.manifest}
                    connection.execute(insert(contents), row)
                else:
                    connection.execute(
                        update(contents).where(contents.c.digest == entry.digest).values(blob=entry.weights.digest)
                    )
                dropped = self._add_version(connection, entry)
        except BaseException:
            self._tidy()
            raise
        self.size += added
        return dropped or old not in (None, entry.weights.digest)

    def _add_blobs(self, connection: Connection, files: Sequence[Blob], owner: str) -> int:
        known = set(
            connection.scalars(select(blobs.c.digest).where(blobs.c.digest.in_([each.digest for each in files])))
        )
        new = [{"digest": each.digest, "size": each.size} for each in files if each.digest not in known]
        added = sum(each.size for each in files if each.digest not in known)
        # A tenant must not learn whether its file was already here, nor what the others store.
        if owner and self.size + sum(each.size for each in files) > (self._most_bytes or math.inf):
            raise StorageError("The server has no room for more adapters")
        if new and self._most_bytes is not None and self.size + added > self._most_bytes:
            raise StorageError(
                f"The adapter needs {added:,} bytes, but {self.size:,} of {self._most_bytes:,} are in use "
                "(--lora-disk-bytes). Delete adapters, or lower --max-lora-versions"
            )
        for each in files:
            self._blobs.put(each)
        if new:
            connection.execute(insert(blobs), new)
        return added

    def _add_version(self, connection: Connection, entry: Entry) -> bool:
        name = connection.execute(select(names).where(names.c.owner == entry.owner, names.c.name == entry.name)).first()
        number = name.latest + 1 if name else 1
        given = {"modality": entry.modality, "pinned": entry.pinned, "launched": entry.launched}
        values: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        values |= {"current": number, "latest": number, "precedence": time.time_ns()}
        if name:
            connection.execute(update(names).where(names.c.id == name.id).values(values))
        key = (
            name.id
            if name
            else connection.scalar(
                insert(names).returning(names.c.id),
                {"owner": entry.owner, "name": entry.name, "pinned": False, "suspended": False} | values,
            )
        )
        row = {"name_id": key, "version": number, "content": entry.digest, "kept": False, "details": entry.details}
        connection.execute(
            insert(versions), row | {"text": entry.text, "tokenizer": entry.tokenizer and entry.tokenizer.digest}
        )
        old = (versions.c.name_id == key, versions.c.version <= number - self._most_versions, ~versions.c.kept)
        return bool(connection.execute(delete(versions).where(*old)).rowcount)

    def change(self, record: Record, name: Mapping[str, Any], version: Mapping[str, Any]) -> None:
        """Set columns of its name and of its version."""
        with writing(), self._database.write() as connection:
            if name:
                connection.execute(update(names).where(names.c.id == record.id).values(**name))
            if version:
                this = versions.c.name_id == record.id, versions.c.version == record.version
                connection.execute(update(versions).where(*this).values(**version))

    def remove(self, record: Record) -> None:
        """Its name, with every version."""
        with writing(), self._database.write() as connection:
            connection.execute(delete(versions).where(versions.c.name_id == record.id))
            connection.execute(delete(names).where(names.c.id == record.id))

    def unnamed(self) -> list[str]:
        """The contents that no version refers to."""
        query = select(contents.c.digest).where(~exists().where(versions.c.content == contents.c.digest))
        return [digest for (digest,) in self._all(query)]

    def collect(self, digests: Collection[str], spared_blobs: Collection[str]) -> None:
        """Delete these contents, and then the files that nothing refers to."""
        unused = (
            ~exists().where(contents.c.blob == blobs.c.digest),
            ~exists().where(versions.c.tokenizer == blobs.c.digest),
        )
        with writing(), self._database.write() as connection:
            for digest in digests:
                connection.execute(delete(contents).where(contents.c.digest == digest))
            deletion = delete(blobs).where(*unused, blobs.c.digest.not_in(spared_blobs))
            gone = connection.execute(deletion.returning(blobs.c.digest, blobs.c.size)).all()
        for digest, size in gone:
            self._blobs.delete(digest)
            self.size -= size

    def _tidy(self) -> None:
        sizes = {each.digest: each.size for each in self._all(select(blobs))}
        self._blobs.keep_only(sizes)
        self.size = sum(sizes.values())

    def _all(self, query: Any) -> Sequence[Row[Any]]:
        with self._database.read() as connection:
            return connection.execute(query).all()
