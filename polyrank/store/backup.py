"""Backs a state up to one file, and restores it into an empty state of either kind.

A backup is a ZIP archive:

    polyrank-backup.json   the state's format, each table's columns, and the stored files that were damaged
    tables/NAME.jsonl      a JSON list for each row
    blobs/DIGEST           the stored files

The tables are read from the database itself, not from `schema`. So a state of an earlier format is copied as it is,
without being migrated, and the release that wrote it can open the restored copy.
"""

import json
import logging
import os
import shutil
import tempfile
import time
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import sqlalchemy
from pydantic import BaseModel
from sqlalchemy import JSON, Connection, MetaData, Table, Text, cast, insert, select
from sqlalchemy.exc import DatabaseError

from polyrank.errors import ConfigError, StorageError
from polyrank.store import schema
from polyrank.store.blobs import MARK, DamagedError, flush, is_digest
from polyrank.store.database import check_format, format_of, upgrade
from polyrank.store.state import State

logger = logging.getLogger(__name__)

_MANIFEST = "polyrank-backup.json"
# These describe the running processes and the place of the state, not its content.
_LEFT_OUT = {"alembic_version", "members", "tickets", "loose_files"}
_UNLOCKED_PASSES = 2  # the second copies the files that came during the first
_BATCH_ROWS = 2000


class _Manifest(BaseModel):
    format: str
    created: float
    columns: dict[str, list[str]]  # by table
    damaged: list[str]


@dataclass(frozen=True)
class Summary:
    """What a backup holds. `damaged` has the digests of files that the database lists but that could not be read."""

    path: Path
    format: str
    rows: dict[str, int]  # by table
    files: int
    damaged: list[str]


def back_up(state: State, path: Path) -> Summary:
    """Writes a backup of a state that was opened `as_found`. The file appears whole or not at all.

    Other processes may use the state meanwhile. Files are copied first, with no lock. Then the `exclusive` lock is held
    just long enough to take a snapshot of the database and to copy the files that are still missing.

    An earlier backup may have the only good copy of a damaged file. It then stays, and this one gets another name.
    """
    _check_replaceable(path)
    with _database_errors(), _partial_file(path) as partial:
        with state.database.read() as connection:
            found = format_of(connection)
        if found is None:
            raise ConfigError("The database holds no state to back up")
        check_format(found)
        state.check_pair()
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            summary = _write(state, archive, path)
        if summary.damaged and path.exists():
            summary = replace(summary, path=path.with_name(f"{path.name}.incomplete"))
            _check_replaceable(summary.path)
        flush(partial)
        partial.replace(summary.path)
        flush(path.parent)
    return summary


def _write(state: State, archive: zipfile.ZipFile, path: Path) -> Summary:
    copied: set[str] = set()
    for _ in range(_UNLOCKED_PASSES):
        with state.database.read() as connection:
            missing = _listed_files(connection) - copied
        copied |= _copy_files(state, missing, archive)
    with ExitStack() as stack:
        with state.database.exclusive:
            connection = stack.enter_context(state.database.snapshot())
            listed = _listed_files(connection)
            copied |= _copy_files(state, listed - copied, archive)
            unknown = state.loose_files.unknown(list(state.blobs.names()))
        tables = _tables(connection)
        rows = {table.name: _write_table(connection, table, archive) for table in tables}
        manifest = _Manifest(
            format=str(format_of(connection)),
            created=time.time(),
            columns={table.name: table.c.keys() for table in tables},
            damaged=sorted(listed - copied),
        )
    if unknown:
        logger.warning("The backup leaves out %d stored files that the database does not know", len(unknown))
    archive.writestr(_MANIFEST, manifest.model_dump_json(indent=2))
    return Summary(path, manifest.format, rows, len(listed & copied), manifest.damaged)


def _listed_files(connection: Connection) -> set[str]:
    return set(connection.scalars(select(schema.blobs.c.digest)))


def _copy_files(state: State, digests: Iterable[str], archive: zipfile.ZipFile) -> set[str]:
    """Copies stored files into the archive, and returns the digests of those that were there and whole."""
    copied = set()
    for digest in sorted(digests):
        with ExitStack() as stack:
            try:
                source = stack.enter_context(stack.enter_context(state.blobs.opened(digest)).open("rb"))
            except (DamagedError, FileNotFoundError):  # with no lock, it may simply have been deleted
                continue
            # Given a `ZipInfo`, the archive does not compress, which would gain little on weights.
            with archive.open(zipfile.ZipInfo(f"blobs/{digest}"), "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target)
        copied.add(digest)
    return copied


def _tables(connection: Connection) -> list[Table]:
    """Returns the database's tables that a backup holds, each after those that it refers to."""
    metadata = MetaData()
    metadata.reflect(connection, only=lambda name, _: name in schema.metadata.tables and name not in _LEFT_OUT)
    return metadata.sorted_tables


def _write_table(connection: Connection, table: Table, archive: zipfile.ZipFile) -> int:
    # JSON is copied as its text, which keeps JSON's null apart from SQL's.
    query = select(*(cast(column, Text) if isinstance(column.type, JSON) else column for column in table.c))
    if table.name == schema.facts.name:
        query = query.where(table.c.key != MARK)
    count = 0
    with archive.open(f"tables/{table.name}.jsonl", "w", force_zip64=True) as file:
        for rows in connection.execute(query.execution_options(yield_per=_BATCH_ROWS)).partitions():
            file.write("".join(f"{json.dumps(list(row))}\n" for row in rows).encode())
            count += len(rows)
    return count


@contextmanager
def _partial_file(path: Path) -> Iterator[Path]:
    """Yields a new file beside `path` that only its owner can read. It is deleted unless the block moves it."""
    descriptor, name = tempfile.mkstemp(prefix=f"{path.name}.", suffix=".partial", dir=path.parent)
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def _check_replaceable(path: Path) -> None:
    if path.exists() and not _is_backup(path):
        raise ConfigError(f"{path} exists and is not a backup, so it is not replaced")


def _is_backup(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return _MANIFEST in archive.namelist()


def check_backup(path: Path) -> None:
    """Raises unless the file is a backup, of a format that this release knows."""
    with _opened_archive(path):
        pass


def restore(state: State, path: Path) -> Summary:
    """Restores a backup into an empty state that was opened `as_found`, in the format that the backup has.

    The files go first, and then all the tables in one transaction. So a restore that fails can simply be run again.
    """
    with _opened_archive(path) as (archive, manifest), _database_errors():
        position = manifest.columns[schema.blobs.name].index("digest")
        digests = {row[position] for row in _rows(archive, schema.blobs.name)}.difference(manifest.damaged)
        with state.database.read() as connection:
            _check_empty(state, connection, digests)
        for digest in sorted(digests):
            _restore_file(state, archive, digest)
        with state.database.write() as connection:
            _check_empty(state, connection, digests)  # a server may have started meanwhile
            upgrade(connection, manifest.format)
            rows = {}
            for table in _tables(connection):
                rows[table.name] = _restore_table(connection, table.name, manifest.columns[table.name], archive)
                state.database.resume_numbering(connection, table)
            if state.remote:
                state.pair(connection)
    return Summary(path, manifest.format, rows, len(digests), manifest.damaged)


def _check_empty(state: State, connection: Connection, digests: Collection[str]) -> None:
    """Raises unless the target is empty, apart from files that an earlier try at the same restore has left."""
    if schema.metadata.tables.keys() & sqlalchemy.inspect(connection).get_table_names():
        raise ConfigError("A restore needs an empty target, but the database already holds a state")
    if state.blobs.read_mark() is not None or set(filter(is_digest, state.blobs.names())).difference(digests):
        raise ConfigError(f"A restore needs an empty target, but the storage has another state's files or its {MARK}")


def _restore_file(state: State, archive: zipfile.ZipFile, digest: str) -> None:
    with state.blobs.scratch() as scratch:
        path = Path(scratch, "file")
        with archive.open(f"blobs/{digest}") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        blob = state.blobs.prepare(path)
        if blob.digest != digest:
            raise zipfile.BadZipFile(f"blobs/{digest} does not have that SHA-256")
        state.blobs.put(blob)


def _restore_table(connection: Connection, name: str, columns: list[str], archive: zipfile.ZipFile) -> int:
    # These columns have no types, so JSON's text is stored as it is.
    statement = insert(sqlalchemy.table(name, *map(sqlalchemy.column, columns)))
    rows = (dict(zip(columns, row, strict=True)) for row in _rows(archive, name))
    count = 0
    while batch := list(islice(rows, _BATCH_ROWS)):
        connection.execute(statement, batch)
        count += len(batch)
    return count


def _rows(archive: zipfile.ZipFile, table: str) -> Iterator[list[str]]:
    with archive.open(f"tables/{table}.jsonl") as file:
        yield from map(json.loads, file)


@contextmanager
def _opened_archive(path: Path) -> Iterator[tuple[zipfile.ZipFile, _Manifest]]:
    """Yields a backup's archive and manifest. Damage that shows while the block reads it becomes a `ConfigError`."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = _Manifest.model_validate_json(archive.read(_MANIFEST))
            check_format(manifest.format)
            yield archive, manifest
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise ConfigError(f"{path} is not a backup, or is damaged: {error}") from error


@contextmanager
def _database_errors() -> Iterator[None]:
    try:
        yield
    except DatabaseError as error:
        raise StorageError(f"The database cannot be used: {error.orig}") from error
