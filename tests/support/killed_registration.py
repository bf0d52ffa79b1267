"""Replaces the adapter `x` again and again, each time in a copy of a state folder and in a process that is killed one
step later. A step is a write to a file or to the database. The last process is killed just after its answer.

Usage: MODEL STATE ADAPTER OUT. The copies are OUT/0, OUT/1 and so on.
"""

import itertools
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import sqlalchemy

from polyrank import Engine


def register_until(step, model, state, adapter):
    engine, steps = (
        Engine(model, state_dir=state, max_lora_versions=1, kv_cache_memory_bytes=1 << 20),
        itertools.count(),
    )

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


if __name__ == "__main__":
    model, state, adapter, out = sys.argv[1:]
    for step in itertools.count():
        copy = shutil.copytree(state, Path(out, str(step)))
        if not (child := os.fork()):
            register_until(step, model, copy, adapter)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        if Path(out, "answered").exists():
            break
