"""Opens the database, and brings it to this release's format."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, event

from polyrank.errors import ConfigError

_MIGRATING = threading.Lock()  # Alembic keeps its context in a global


class Database:
    """With `durable`, a committed transaction survives the loss of power."""

    def __init__(self, path: Path, durable: bool) -> None:
        self._engine = sqlalchemy.create_engine(sqlalchemy.URL.create("sqlite", database=str(path)), max_overflow=-1)
        self._writing = threading.Lock()

        @event.listens_for(self._engine, "connect")
        def configure(connection: Any, _: object) -> None:
            connection.isolation_level = None  # the driver's own transactions leave out changes of the schema
            for pragma in "journal_mode=WAL", f"synchronous={'FULL' if durable else 'OFF'}", "foreign_keys=ON":
                connection.execute(f"PRAGMA {pragma}")

        event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))

    def migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", f"{__package__}:migrations")
        with _MIGRATING, self.write() as connection:
            known = [script.revision for script in ScriptDirectory.from_config(config).walk_revisions()]
            if (found := MigrationContext.configure(connection).get_current_revision()) not in (None, *known):
                raise ConfigError(f"The state folder has format {found}, from a later release; this one has {known[0]}")
            config.attributes["connection"] = connection
            command.upgrade(config, "head")

    def read(self) -> Connection:
        """It waits for no writer."""
        return self._engine.connect()

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self._writing, self._engine.begin() as connection:
            yield connection

    def close(self) -> None:
        self._engine.dispose()
