"""The state folder: one process's, for one base model."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock
from safetensors import SafetensorError
from sqlalchemy import insert, select
from sqlalchemy.exc import DatabaseError, IntegrityError

from polyrank.errors import ConfigError, StorageError
from polyrank.store import schema
from polyrank.store.blobs import Blobs
from polyrank.store.database import Database

_DATABASE, _LOCK = "polyrank.sqlite", "polyrank.lock"


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except IntegrityError:
        raise
    except (OSError, SafetensorError, DatabaseError) as error:
        cause = getattr(error, "orig", None) or getattr(error, "strerror", None) or error
        raise StorageError(f"The state folder cannot be written; is its disk full? {cause}") from error


class State:
    """Without a `folder`, it is a temporary one that ends with `close`."""

    def __init__(self, folder: str | Path | None) -> None:
        with ExitStack() as stack:
            try:
                self._open(folder, stack)
            except filelock.Timeout as error:
                raise ConfigError(f"Another process is using the state folder {folder}") from error
            except (OSError, DatabaseError) as error:
                raise ConfigError(f"The state folder cannot be opened: {getattr(error, 'orig', error)}") from error
            self.close = stack.pop_all().close

    def _open(self, folder: str | Path | None, stack: ExitStack) -> None:
        self.folder = Path(folder or tempfile.mkdtemp(prefix="polyrank-")).expanduser()
        if not folder:
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Whatever the database does not know of is deleted from these two.
        if not (self.folder / _DATABASE).exists() and any(self.folder.glob("blobs/*")) | any(
            self.folder.glob("scratch/*")
        ):
            raise ConfigError(
                f"{folder} has files in blobs or scratch, but no {_DATABASE}. Restore it, or use another folder"
            )
        stack.enter_context(filelock.FileLock(self.folder / _LOCK, timeout=0, thread_local=False))
        self.database = Database(self.folder / _DATABASE, durable=bool(folder))
        stack.callback(self.database.close)
        self.database.migrate()
        self.blobs = Blobs(self.folder, durable=bool(folder))

    def claim(self, model: str, fingerprint: str) -> None:
        """A folder belongs to the first model that uses it: its adapters are stored as changes to that one."""
        with writing(), self.database.write() as connection:
            facts = {each.key: each.value for each in connection.execute(select(schema.facts))}
            if not facts:
                rows = [{"key": "model", "value": model}, {"key": "fingerprint", "value": fingerprint}]
                connection.execute(insert(schema.facts), rows)
            elif facts["fingerprint"] != fingerprint:
                raise ConfigError(
                    f"The state folder was made for another base model, {facts['model']}, or another revision of it. "
                    "Give this one its own --state-dir"
                )
