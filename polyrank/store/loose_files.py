"""Decides which stored files may be deleted.

The database and the storage cannot change in one transaction. So the database first records, as *loose*, each file that
is about to be uploaded or deleted, and forgets it afterwards. What a crash leaves behind is then known to be waste.

A file that is neither listed nor loose is *unknown*, and is never deleted. It usually means that the database is older
than the storage, and the file may be the only copy of an adapter.
"""

import logging
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import sqlalchemy
from sqlalchemy import Connection, delete, exists, insert, select

from polyrank.errors import ConfigError, StorageError
from polyrank.store.blobs import QUARANTINE, Blob, Blobs, is_digest
from polyrank.store.database import Database, writing
from polyrank.store.schema import blobs, loose_files

logger = logging.getLogger(__name__)

_LONGEST_JOB_SECONDS = 86400  # a newer record may be of an upload that another process is still making


class LooseFiles:
    """The records of loose files. Except for `uploading`, the caller must hold the database's `exclusive` lock."""

    def __init__(self, database: Database, storage: Blobs) -> None:
        self._database = database
        self._storage = storage

    @contextmanager
    def uploading(self, files: Sequence[Blob]) -> Iterator[None]:
        """Stages files, and then runs the block under the `exclusive` lock.

        The block may `put` the files and list them in the database. Those that end up unlisted are deleted.
        """
        digests = {file.digest for file in files}
        with writing(), self._database.write() as connection:
            job = self.record(connection, digests)
        for file in files:
            self._storage.stage(file)
        with self._database.exclusive:
            try:
                yield
            finally:
                self.finish(job)

    def record(self, connection: Connection, digests: Collection[str]) -> str:
        """Records files as loose within the caller's transaction, and returns the id to `finish`."""
        job = secrets.token_hex(8)
        if digests:
            statement = insert(loose_files).values(job=job, time=self._database.now)
            connection.execute(statement, [{"digest": digest} for digest in set(digests)])
        return job

    def finish(self, job: str) -> None:
        """Deletes those of a job's files that are not listed, and forgets the job. Failing that, a later start does."""
        of_job = loose_files.c.job == job
        unlisted = ~exists().where(blobs.c.digest == loose_files.c.digest)
        try:
            with writing():
                with self._database.read() as connection:
                    waste = connection.scalars(select(loose_files.c.digest).where(of_job, unlisted)).all()
                self._storage.delete(waste)
                with self._database.write(durable=False) as connection:
                    connection.execute(delete(loose_files).where(of_job))
        except StorageError as error:
            logger.warning("Cleaning up after an upload or a deletion is left to the next start: %s", error)

    def unknown(self, names: Collection[str]) -> list[str]:
        """Returns the unknown files among the storage's `names`. The database may be of any format, or empty."""
        with self._database.read() as connection:
            tables = sqlalchemy.inspect(connection).get_table_names()
            known = {
                digest
                for table in (blobs, loose_files)
                if table.name in tables
                for digest in connection.scalars(select(table.c.digest))
            }
        return sorted(name for name in names if is_digest(name) and name not in known)

    def refuse_unknown(self, names: Collection[str], where: str) -> None:
        unknown = self.unknown(names)
        if unknown:
            raise ConfigError(
                f"The database does not know {len(unknown):,} of the stored files in {where}, such as {unknown[0]}. "
                "Nothing has been changed or deleted. The database is probably older than the files, as when "
                "polyrank.sqlite is copied from a running server without its polyrank.sqlite-wal. If so, put the newer "
                "database in place, or restore a backup. But if the database is right, then the files are left from "
                "uploads or deletions that an earlier release did not finish: `polyrank state quarantine` moves them "
                f"to the folder {QUARANTINE}, and the server then starts"
            )

    def quarantine(self) -> list[str]:
        """Moves the unknown files out of the store, and returns their names."""
        unknown = self.unknown(list(self._storage.names()))
        for digest in unknown:
            self._storage.quarantine(digest)
        return unknown

    def clean(self, names: Collection[str]) -> None:
        """Deletes the loose files among the storage's `names`, unless they are listed."""
        with self._database.read() as connection:
            loose = set(connection.scalars(select(loose_files.c.digest)))
            listed = set(connection.scalars(select(blobs.c.digest)))
        unlisted = (name for name in names if name not in listed)
        self._storage.delete([name for name in unlisted if name.partition(".")[0] in loose])  # partial copies too
        if loose:
            with self._database.write(durable=False) as connection:
                old = loose_files.c.time < self._database.now - _LONGEST_JOB_SECONDS
                connection.execute(delete(loose_files).where(old))
        if missing := listed.difference(names):
            logger.error(
                "%d stored files are missing, such as %s. Their adapters will fail", len(missing), min(missing)
            )
