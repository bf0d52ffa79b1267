"""Opens the database and migrates it. Everything that differs between SQLite and PostgreSQL is here."""

import functools
import hashlib
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import sqlalchemy
from safetensors import SafetensorError
from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Double,
    Engine,
    Integer,
    Table,
    Text,
    event,
    func,
    literal_column,
    select,
)
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import DatabaseError, IntegrityError

from polyrank.cancellation import checkpoint
from polyrank.errors import ConfigError, StorageError, UnreachableError
from polyrank.store import schema

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql

_MIGRATING = threading.Lock()  # Alembic keeps its context in a global
_LOCK_TIMEOUT_SECONDS = 60  # how long to wait for another process's lock
_INSTRUCTIONS_BETWEEN_CHECKS = 200_000  # of SQLite's virtual machine: a few milliseconds
_QUERY_CANCELED = "57014"  # PostgreSQL's error code
_CONNECTION_OPTIONS = {"connect_timeout": "10", "tcp_user_timeout": "30000", "keepalives_idle": "10"}


@contextmanager
def writing() -> Iterator[None]:
    """Turns a failure to write in the block into a `StorageError`."""
    try:
        yield
    except IntegrityError:
        raise
    except (OSError, SafetensorError, DatabaseError) as error:
        cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or error
        raise StorageError(f"The state cannot be written; is its disk full? {cause}") from error


def format_of(connection: Connection) -> str | None:
    """Returns the format of the state in a database, or None if it holds no state."""
    from alembic.migration import MigrationContext

    return MigrationContext.configure(connection).get_current_revision()


def upgrade(connection: Connection, target: str) -> None:
    """Migrates a database to the format `target`, or to the latest for "head", within the caller's transaction."""
    from alembic import command

    check_format(format_of(connection))
    config = _alembic_config()
    config.attributes["connection"] = connection
    with _MIGRATING:
        command.upgrade(config, target)


def check_format(found: str | None) -> None:
    known = _known_formats()
    if found not in (None, *known):
        raise ConfigError(f"The state has format {found}, from a later release; this one has {known[0]}")


@functools.cache
def _known_formats() -> list[str]:
    """Returns the formats that this release can open, the latest first."""
    from alembic.script import ScriptDirectory

    with _MIGRATING:
        return [script.revision for script in ScriptDirectory.from_config(_alembic_config()).walk_revisions()]


def _alembic_config() -> Any:
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", f"{__package__}:migrations")
    return config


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
        with self.exclusive, self.write() as connection:
            upgrade(connection, "head")

    def close(self) -> None:
        self._engine.dispose()

    @abstractmethod
    def read(self) -> Connection:
        """Returns a connection for reading, which never waits for a writer."""

    @abstractmethod
    def snapshot(self, seconds: float | None = None) -> AbstractContextManager[Connection]:
        """Opens a transaction for reading, whose queries all see the same moment. No writer waits for it.

        A query that takes longer than `seconds` raises `TimeoutError`.
        """

    @abstractmethod
    def write(self, durable: bool = True) -> AbstractContextManager[Connection]:
        """Opens a transaction. Once it is committed, a `durable` one survives a loss of power."""

    @abstractmethod
    def serialise(self, connection: Connection, name: str) -> None:
        """Takes a named lock until the transaction ends, so that those with the same name run one at a time."""

    @abstractmethod
    def upsert(self, table: Table) -> "sqlite.Insert | postgresql.Insert":
        """Returns an INSERT statement that has `on_conflict_do_update`."""

    @abstractmethod
    def floor(self, positive: ColumnElement[Any]) -> ColumnElement[int]:
        """Returns an expression that rounds a positive number down to an integer."""

    @abstractmethod
    def field_from_end(self, column: Column[Any], position: int, field: str) -> ColumnElement[str]:
        """Returns an expression for the text of `column[-position][field]`, where the column has JSON lists."""

    @abstractmethod
    def resume_numbering(self, connection: Connection, table: Table) -> None:
        """Makes a table's automatic numbers go on after those of rows that were inserted with their own."""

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
    def snapshot(self, seconds: float | None = None) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN")
            connection.exec_driver_sql("SELECT count(*) FROM sqlite_master").all()  # the first read fixes the moment
            driver: Any = connection.connection.driver_connection
            deadline = time.monotonic() + (math.inf if seconds is None else seconds)

            def is_late() -> bool:
                checkpoint()  # an exception interrupts the query too
                return time.monotonic() > deadline

            driver.set_progress_handler(is_late, _INSTRUCTIONS_BETWEEN_CHECKS)
            try:
                yield connection
            except sqlalchemy.exc.OperationalError as error:
                if getattr(error.orig, "sqlite_errorname", None) == "SQLITE_INTERRUPT":
                    checkpoint()
                    raise TimeoutError from error
                raise
            finally:
                driver.set_progress_handler(None, 0)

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

    def upsert(self, table: Table) -> sqlite.Insert:
        return sqlite.insert(table)

    def floor(self, positive: ColumnElement[Any]) -> ColumnElement[int]:
        return sqlalchemy.cast(positive, Integer)  # SQLAlchemy's `floor` would call Python for each row

    def field_from_end(self, column: Column[Any], position: int, field: str) -> ColumnElement[str]:
        return sqlalchemy.cast(func.json_extract(column, literal_column(f"'$[#-{position}].{field}'")), Text)

    def resume_numbering(self, connection: Connection, table: Table) -> None:
        """Does nothing, since SQLite always goes on from the highest number."""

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


def _has_time_limit(context: Any) -> bool:
    """Returns whether a failed statement belongs to a snapshot with a time limit."""
    return bool(context.connection and context.connection.get_execution_options().get("time_limit"))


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
            if getattr(context.original_exception, "sqlstate", None) == _QUERY_CANCELED and _has_time_limit(context):
                raise TimeoutError from context.original_exception
            lost = context.is_disconnect or isinstance(context.sqlalchemy_exception, sqlalchemy.exc.OperationalError)
            if lost and not context.is_pre_ping:
                raise UnreachableError("The database is not available") from context.original_exception

    def read(self) -> Connection:
        return self._reading.connect()

    @contextmanager
    def snapshot(self, seconds: float | None = None) -> Iterator[Connection]:
        engine = self._engine.execution_options(isolation_level="REPEATABLE READ", time_limit=seconds)
        milliseconds = 0 if seconds is None else max(1, int(seconds * 1000))  # 0 is no limit
        with engine.begin() as connection:
            # This first query also fixes the moment.
            connection.execute(select(func.set_config("statement_timeout", str(milliseconds), True)))
            yield connection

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

    def upsert(self, table: Table) -> "postgresql.Insert":
        from sqlalchemy.dialects import postgresql  # here, since it would slow down every start on SQLite

        return postgresql.insert(table)

    def floor(self, positive: ColumnElement[Any]) -> ColumnElement[int]:
        return sqlalchemy.cast(func.floor(positive), Integer)

    def field_from_end(self, column: Column[Any], position: int, field: str) -> ColumnElement[str]:
        index = literal_column(f"'-{position}'", Text)
        return func.json_extract_path_text(column, index, literal_column(f"'{field}'"), type_=Text)

    def resume_numbering(self, connection: Connection, table: Table) -> None:
        column = table.autoincrement_column
        if column is not None:
            sequence = func.pg_get_serial_sequence(table.name, column.name)
            connection.execute(select(func.setval(sequence, func.max(column))))

    @contextmanager
    def _process_lock(self) -> Iterator[None]:
        with self.write(idle_seconds=10 * _LOCK_TIMEOUT_SECONDS) as connection:
            self.serialise(connection, "exclusive")
            yield
