"""Opens the database and migrates it. Everything that differs between SQLite and PostgreSQL is here."""

import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock
import sqlalchemy
from sqlalchemy import ColumnElement, Connection, Double, Engine, event, func, select

from polyrank.errors import ConfigError, UnreachableError
from polyrank.store import schema

_MIGRATING = threading.Lock()  # Alembic keeps its context in a global
_LOCK_TIMEOUT_SECONDS = 60  # how long to wait for another process's lock
_CONNECTION_OPTIONS = {"connect_timeout": "10", "tcp_user_timeout": "30000", "keepalives_idle": "10"}


class Mutex:
    """A re-entrant lock that excludes both other threads and other processes."""

    def __init__(self, between_processes: Callable[[], AbstractContextManager[object]]) -> None:
        self._between_processes = between_processes
        self._lock = threading.RLock()
        self._held: list[ExitStack] = []

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._lock)
            if not self._held:
                stack.enter_context(self._between_processes())
            self._held.append(stack.pop_all())

    def __exit__(self, *_: object) -> None:
        self._held.pop().close()


class Database(ABC):
    """A database that processes can share.

    Hold its `exclusive` lock for a change that takes several transactions, or that touches files too.
    """

    now: ColumnElement[float]  # Unix time by the database's clock, as the hosts' clocks may differ

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.exclusive = Mutex(self._process_lock)

    def create_tables(self) -> None:
        """Creates the current tables with no migration record, for a new database that is never opened again."""
        with self.write() as connection:
            schema.metadata.create_all(connection, checkfirst=False)

    def migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.migration import MigrationContext
        from alembic.script import ScriptDirectory

        config = Config()
        config.set_main_option("script_location", f"{__package__}:migrations")
        with self.exclusive, _MIGRATING, self.write() as connection:
            known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
            found = MigrationContext.configure(connection).get_current_revision()
            if found not in (None, *known):
                raise ConfigError(f"The state has format {found}, from a later release; this one has {known[0]}")
            config.attributes["connection"] = connection
            command.upgrade(config, "head")

    def close(self) -> None:
        self._engine.dispose()

    @abstractmethod
    def read(self) -> Connection:
        """Returns a connection for reading, which never waits for a writer."""

    @abstractmethod
    def write(self, durable: bool = True) -> AbstractContextManager[Connection]:
        """Opens a transaction. Once it is committed, a `durable` one survives a loss of power."""

    @abstractmethod
    def serialise(self, connection: Connection, name: str) -> None:
        """Takes a named lock until the transaction ends, so that those with the same name run one at a time."""

    @abstractmethod
    def _process_lock(self) -> AbstractContextManager[object]: ...


class Sqlite(Database):
    """A database in one SQLite file. If `durable` is false, no transaction is durable."""

    now = (func.julianday("now", type_=Double) - 2440587.5) * 86400

    def __init__(self, path: Path, durable: bool) -> None:
        url = sqlalchemy.URL.create("sqlite", database=str(path))
        super().__init__(
            sqlalchemy.create_engine(url, max_overflow=-1, connect_args={"timeout": _LOCK_TIMEOUT_SECONDS})
        )
        self._writing = threading.Lock()
        self._durable = durable
        self._lock_file = path.with_name("changes.lock")

        @event.listens_for(self._engine, "connect")
        def configure(connection: Any, _: object) -> None:
            connection.isolation_level = None  # the driver's own transactions leave out changes of the schema
            for pragma in "journal_mode=WAL", "foreign_keys=ON":
                connection.execute(f"PRAGMA {pragma}")

    def read(self) -> Connection:
        return self._engine.connect()

    @contextmanager
    def write(self, durable: bool = True) -> Iterator[Connection]:
        if not self._durable:
            level = "OFF"
        elif durable:
            level = "FULL"
        else:
            level = "NORMAL"
        with self._writing, self._engine.begin() as connection:
            connection.exec_driver_sql(f"PRAGMA synchronous={level}")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def serialise(self, connection: Connection, name: str) -> None:
        """Does nothing, since SQLite only ever has one writer."""

    @contextmanager
    def _process_lock(self) -> Iterator[None]:
        try:
            held = filelock.FileLock(self._lock_file).acquire(_LOCK_TIMEOUT_SECONDS, poll_interval=0.002)
        except filelock.Timeout as error:
            raise UnreachableError(
                f"Another process has kept the state locked for {_LOCK_TIMEOUT_SECONDS} s"
            ) from error
        with held:
            yield


class Postgres(Database):
    now = sqlalchemy.cast(func.extract("epoch", func.clock_timestamp()), Double)

    def __init__(self, location: str) -> None:
        try:
            url = sqlalchemy.make_url(location)
        except (sqlalchemy.exc.ArgumentError, ValueError):
            url = None  # the error would quote the password
        if not url or url.get_backend_name() not in ("postgresql", "postgres"):
            raise ConfigError("--database-url has the form postgresql://USER@HOST/NAME. For SQLite, use --state-dir")
        url = url.set(drivername="postgresql+psycopg", query={**_CONNECTION_OPTIONS, **url.query})
        try:
            super().__init__(sqlalchemy.create_engine(url, max_overflow=-1, pool_pre_ping=True))
        except ImportError as error:
            raise ConfigError("--database-url needs another package: install polyrank[postgres]") from error
        self._reading = self._engine.execution_options(isolation_level="AUTOCOMMIT")

        @event.listens_for(self._engine, "handle_error")
        def translate(context: Any) -> None:
            lost = context.is_disconnect or isinstance(context.sqlalchemy_exception, sqlalchemy.exc.OperationalError)
            if lost and not context.is_pre_ping:
                raise UnreachableError("The database is not available") from context.original_exception

    def read(self) -> Connection:
        return self._reading.connect()

    @contextmanager
    def write(self, durable: bool = True, idle_seconds: int = _LOCK_TIMEOUT_SECONDS // 2) -> Iterator[Connection]:
        """Opens a transaction that PostgreSQL ends if it stays idle, so that a frozen process loses its locks."""
        settings = {
            "lock_timeout": f"{_LOCK_TIMEOUT_SECONDS}s",
            "idle_in_transaction_session_timeout": f"{idle_seconds}s",
        }
        if not durable:
            settings["synchronous_commit"] = "off"
        with self._engine.begin() as connection:
            connection.execute(select(*(func.set_config(name, value, True) for name, value in settings.items())))
            yield connection

    def serialise(self, connection: Connection, name: str) -> None:
        number = int.from_bytes(hashlib.sha256(f"polyrank {name}".encode()).digest()[:8], signed=True)
        connection.execute(select(func.pg_advisory_xact_lock(sqlalchemy.literal(number, sqlalchemy.BigInteger))))

    @contextmanager
    def _process_lock(self) -> Iterator[None]:
        with self.write(idle_seconds=10 * _LOCK_TIMEOUT_SECONDS) as connection:
            self.serialise(connection, "exclusive")
            yield
