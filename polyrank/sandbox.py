"""Runs a tenant's regular expressions, templates, tokenizers and grammars in other processes, under limits.

A worker has bounded processor time for each call, bounded memory, none of the server's environment, and no way to
write a file. One that exceeds a limit dies, as does one whose caller is cancelled, and the next call starts another.
"""

import importlib
import json
import os
import queue
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from polyrank.cancellation import checkpoint

MEMORY_BYTES = 2 << 30
WORKERS = 3
_LOOK_MILLISECONDS = 250  # a call that ends sooner is not worth a new worker


class SandboxError(Exception):
    """The function raised an exception, or exceeded a limit."""


class Sandbox:
    """A pool of worker processes that run functions under limits.

    It is safe to use from any thread. Arguments and results travel as JSON.
    """

    def __init__(self, workers: int = WORKERS) -> None:
        self._workers = workers
        self._idle: queue.LifoQueue[subprocess.Popen[bytes] | None] = queue.LifoQueue()
        for _ in range(workers):
            self._idle.put(None)

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float) -> Any:
        """Runs `function` in a worker, and returns its result.

        The function must be at the top level of a module that does not import torch.
        """
        message = json.dumps([function.__module__, function.__name__, arguments, seconds]).encode() + b"\n"
        worker = self._idle.get()
        reply = b""
        try:
            if not worker or worker.poll() is not None:
                worker = _start()
            assert worker.stdin and worker.stdout
            with suppress(BrokenPipeError):
                worker.stdin.write(message)
                worker.stdin.flush()
                answered = select.poll()
                answered.register(worker.stdout, select.POLLIN)
                while not answered.poll(_LOOK_MILLISECONDS):
                    checkpoint()
                reply = worker.stdout.readline()
        finally:
            status = 0 if reply.endswith(b"\n") else _stop(worker)
            self._idle.put(worker)
        if not reply.endswith(b"\n"):
            limit = f"{seconds:g} s of processor time" if status == -signal.SIGPROF else f"{MEMORY_BYTES >> 30} GiB"
            raise SandboxError(f"it needs more than the limit of {limit}")
        result, error = json.loads(reply)
        if error is not None:
            raise SandboxError(error)
        return result

    def close(self) -> None:
        for worker in [self._idle.get() for _ in range(self._workers)]:
            _stop(worker)
            self._idle.put(None)


def _start() -> subprocess.Popen[bytes]:
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "TRANSFORMERS_VERBOSITY": "error"}
    environment |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS", "PYTHONDONTWRITEBYTECODE"), "1")
    environment |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TZ") if name in os.environ}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([sys.executable, "-P", "-m", __name__], env=environment, start_new_session=True, **pipes)


def _stop(worker: subprocess.Popen[bytes] | None) -> int:
    if worker is None:
        return 0
    with suppress(BrokenPipeError), worker:
        worker.kill()
    return worker.wait()


def _serve() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # or transformers imports it, which takes seconds
    os.nice(10)
    for limit, value in (resource.RLIMIT_DATA, MEMORY_BYTES), (resource.RLIMIT_FSIZE, 0), (resource.RLIMIT_CORE, 0):
        with suppress(ValueError):  # the limit is already lower
            resource.setrlimit(limit, (value, value))
    replies = sys.stdout
    sys.stdout = sys.stderr  # so that nothing printed gets mixed into the replies
    for line in sys.stdin.buffer:
        module, name, arguments, seconds = json.loads(line)
        function = getattr(importlib.import_module(module), name)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # the signal ends the process, even inside native code
        try:
            reply = json.dumps([function(*arguments), None])
        except MemoryError:
            # Exit at once. The timer could fire during an orderly exit, and time would then be blamed for it.
            os._exit(1)
        except Exception as error:
            reply = json.dumps([None, str(error)[:1000] or type(error).__name__])
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
