"""`polyrank state`: works on a state directly, with or without running servers."""

import argparse
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from polyrank.errors import ConfigError, StorageError

if TYPE_CHECKING:
    from polyrank.store.backup import Summary
    from polyrank.store.state import State

_MOST_LISTED = 5


def _open(arguments: argparse.Namespace, must_exist: bool) -> closing["State"]:
    from polyrank.store.state import DATABASE, State

    folder = arguments.state_dir
    if not (folder or arguments.database_url or arguments.storage_url):
        raise ConfigError("Give either --state-dir, or both --database-url and --storage-url")
    if must_exist and folder and not Path(folder, DATABASE).expanduser().exists():
        raise ConfigError(f"{folder} is not a state folder: it has no {DATABASE}")
    return closing(State(folder, arguments.database_url, arguments.storage_url, as_found=True))


def _report(action: str, summary: "Summary") -> None:
    rows = summary.rows
    print(
        f"{action} a state of format {summary.format}. Tenants: {rows['tenants']:,}, keys: {rows['keys']:,}, "
        f"adapters: {rows['names']:,}, versions: {rows['versions']:,}, files: {summary.files:,}, "
        f"usage records: {rows['requests']:,}"
    )
    if summary.damaged:
        raise StorageError(
            f"Stored files that were missing or damaged are not in {summary.path}, though all the rest is. There are "
            f"{len(summary.damaged):,}, such as {', '.join(summary.damaged[:_MOST_LISTED])}. "
            "Register their adapters again"
        )


def _backup(arguments: argparse.Namespace) -> None:
    from polyrank.store.backup import back_up

    with _open(arguments, must_exist=True) as state:
        _report("Backed up", back_up(state, arguments.file))


def _restore(arguments: argparse.Namespace) -> None:
    from polyrank.store.backup import check_backup, restore

    check_backup(arguments.file)  # before the target's folder is made
    with _open(arguments, must_exist=False) as state:
        _report("Restored", restore(state, arguments.file))


def _quarantine(arguments: argparse.Namespace) -> None:
    from polyrank.store.blobs import QUARANTINE

    with _open(arguments, must_exist=True) as state:
        moved = state.quarantine()
    print(f"Files moved to the folder {QUARANTINE}: {len(moved):,}", *moved, sep="\n")


def add_state(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, text: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=run)
        command.add_argument("--state-dir", metavar="FOLDER", help="the state's folder")
        command.add_argument("--database-url", metavar="URL", help="postgresql://... in its place")
        command.add_argument("--storage-url", metavar="URL", help="with that, s3://... or a shared folder")
        return command

    backup = add("backup", "copy a state to one file, even while servers use it", _backup)
    backup.add_argument("file", type=Path, metavar="FILE")
    restore = add("restore", "fill an empty state, of either kind, from a backup", _restore)
    restore.add_argument("file", type=Path, metavar="FILE")
    add("quarantine", "move aside the stored files that the database does not know", _quarantine)
