"""The state of one base model: a folder with SQLite, or PostgreSQL with shared storage. Processes may share either."""

import fcntl
import secrets
import shutil
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO

from sqlalchemy import Connection, delete, insert, select
from sqlalchemy.exc import DatabaseError

from polyrank.errors import ConfigError, StorageError
from polyrank.store import schema
from polyrank.store.blobs import MARK, Blobs
from polyrank.store.database import Database, Postgres, Sqlite, check_format, format_of, writing
from polyrank.store.loose_files import LooseFiles
from polyrank.store.reserve import Reserve

DATABASE = "polyrank.sqlite"
_LOCK = "polyrank.lock"


def _try_lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class State:
    """The database and the stored files.

    With neither a `folder` nor the URLs, the state is temporary, and `close` deletes it. `as_found` opens it without
    migrating or cleaning it, so its tables may be those of an earlier format, or missing.
    """

    database: Database
    blobs: Blobs

    def __init__(
        self,
        folder: str | Path | None,
        database_url: str | None = None,
        storage_url: str | None = None,
        as_found: bool = False,
    ) -> None:
        if bool(database_url) != bool(storage_url) or (folder and database_url):
            raise ConfigError("Give either --state-dir, or both --database-url and --storage-url")
        self.shared = bool(folder or database_url)
        self.remote = bool(database_url)
        with ExitStack() as stack:
            try:
                self.folder = Path(folder or tempfile.mkdtemp(prefix="polyrank-")).expanduser()
                if not folder:
                    stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
                self.reserve = Reserve(self.folder / "reserve" if folder else None)
                if database_url and storage_url:
                    self._connect(database_url, storage_url, stack)
                else:
                    self._open(stack)
                self.loose_files = LooseFiles(self.database, self.blobs)
                if not as_found:
                    self._prepare(stack)
            except (OSError, DatabaseError, StorageError) as error:
                raise ConfigError(f"The state cannot be opened: {error.__cause__ or error}") from error
            self.close = stack.pop_all().close

    def _open(self, stack: ExitStack) -> None:
        folder = self.folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (folder / MARK).exists():
            raise ConfigError(f"{folder} is the --storage-url of a database. Give that, or use another folder")
        if any(folder.glob("blobs/*")) | any(folder.glob("scratch/*")) and not (folder / DATABASE).exists():
            raise ConfigError(
                f"{folder} has files in blobs or scratch, but no {DATABASE}. Restore it, or use another folder"
            )
        self.database = stack.enter_context(closing(Sqlite(folder / DATABASE, durable=self.shared)))
        self.blobs = Blobs(folder, durable=self.shared)

    def _connect(self, database_url: str, storage_url: str, stack: ExitStack) -> None:
        from polyrank.store.remote_blobs import RemoteBlobs  # here, since only shared storage needs fsspec

        self.database = stack.enter_context(closing(Postgres(database_url)))
        self.blobs = RemoteBlobs(self.folder, storage_url)

    def _prepare(self, stack: ExitStack) -> None:
        """Checks the state and brings it to the current format. One that is refused is left as it was found."""
        if not self.shared:
            self.database.create_tables()
            return
        with self.database.exclusive:
            alone = not self.remote and self._announce_presence(stack)
            with self.database.read() as connection:
                check_format(format_of(connection))
            paired = self.check_pair()
            names = list(self.blobs.names())
            self.loose_files.refuse_unknown(names, "--storage-url" if self.remote else str(self.folder / "blobs"))
            self.database.migrate()
            self.loose_files.clean(names)
            with self.database.write() as connection:
                if not paired:
                    self.pair(connection)
                if alone:  # so nobody need wait for the heartbeat of a process that was killed
                    connection.execute(delete(schema.members))
            self.reserve.fill()

    def _announce_presence(self, stack: ExitStack) -> bool:
        """Marks the folder as in use until the state is closed, and returns whether no other process uses it."""
        presence = stack.enter_context((self.folder / _LOCK).open("a"))
        alone = _try_lock(presence, fcntl.LOCK_EX)
        if not _try_lock(presence, fcntl.LOCK_SH):
            raise ConfigError(f"Another process is using the state folder {self.folder}, and cannot share it")
        return alone

    def check_pair(self) -> bool:
        """Raises if the database and the shared storage do not belong together. Returns False if both are new."""
        if not self.remote:
            return True
        mark = None
        with self.database.read() as connection:
            if format_of(connection):
                mark = connection.scalar(select(schema.facts.c.value).where(schema.facts.c.key == MARK))
        found = self.blobs.read_mark()
        if mark is None and found is None and not list(self.blobs.names()):
            return False
        if mark is None or mark != found:
            raise ConfigError(
                f"--storage-url does not belong to this database: its {MARK} is missing or another's. "
                "A new database needs empty storage, and every host must reach the same"
            )
        return True

    def pair(self, connection: Connection) -> None:
        """Marks a new database and its shared storage as belonging together."""
        mark = secrets.token_hex(16)
        connection.execute(insert(schema.facts), {"key": MARK, "value": mark})
        self.blobs.write_mark(mark)

    def quarantine(self) -> list[str]:
        """Moves aside the stored files that the database does not know, and returns their names."""
        with writing(), self.database.exclusive:
            with self.database.read() as connection:
                check_format(format_of(connection))
            self.check_pair()
            return self.loose_files.quarantine()

    def claim(self, model: str, fingerprint: str) -> None:
        """Binds the state to this model, or raises if it is bound to another.

        A state belongs to the first model that uses it, because its adapters are stored as changes to that model.
        """
        with writing(), self.database.exclusive, self.database.write() as connection:
            facts = {fact.key: fact.value for fact in connection.execute(select(schema.facts))}
            if "fingerprint" not in facts:
                rows = [{"key": "model", "value": model}, {"key": "fingerprint", "value": fingerprint}]
                connection.execute(insert(schema.facts), rows)
            elif facts["fingerprint"] != fingerprint:
                raise ConfigError(
                    f"The state was made for another base model, {facts['model']}, or another revision of it. "
                    "Give this one its own --state-dir or database"
                )
