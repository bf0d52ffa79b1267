"""Replaces the adapter `x` again and again, each time in a copy of a state folder and in a process that is killed one
step later. A step is a write to a file or to the database.
"""

import itertools
import os
import shutil
import signal
import sys
import threading

import sqlalchemy

from polyrank import Engine
from tests.support.fork_server import fork


def _register_until(step, model, state, adapter):
    engine = Engine(model, device="cpu", state_dir=state, max_lora_versions=1, kv_cache_memory_bytes=1 << 20)
    steps = itertools.count()

    def count(*_, **__):
        if threading.current_thread().name != "polyrank-members" and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_audit(event, arguments):
        if event in ("os.rename", "os.remove", "os.mkdir") or (event == "open" and arguments[1] == "w"):
            count()

    sync, os.fsync = os.fsync, lambda descriptor: (count(), sync(descriptor))
    sys.addaudithook(on_audit)
    sqlalchemy.event.listen(sqlalchemy.Engine, "commit", count)
    sqlalchemy.event.listen(
        sqlalchemy.Engine, "after_execute", lambda _, statement, *rest: statement.is_dml and count()
    )
    engine.add_adapter("x", adapter)
    (state.parent / "answered").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def states_after_kills(model, state, adapter, folder):
    """Yields a copy of the state for each step. The last process is killed just after its answer."""
    for step in itertools.count():
        copy = shutil.copytree(state, folder / str(step))
        process = fork(_register_until, step, model, copy, adapter)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        yield copy
        if (folder / "answered").exists():
            return
