"""Starts an engine's other ranks, and its core's process, from the fork server.

A rank runs the same code over the same pipes as in production, where each is a new interpreter. Servers that tests
launch as processes still start theirs that way, and so do engines on a GPU, since CUDA does not survive a fork.
"""

import importlib
import multiprocessing.connection
import threading
from multiprocessing.reduction import DupFd

from tests.support.fork_server import fork


class _Descriptor:
    """Arrives in the child as the number of its own copy of a file descriptor."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _detach, (DupFd(self._number),)


def _detach(duplicate):
    return duplicate.detach()


def _run(program, *descriptors):
    importlib.import_module(program).run(*descriptors)


class ForkedRank:
    """Has what the engine and the tests use of a `subprocess.Popen`."""

    def __init__(self, program, *descriptors, **_):
        self._process = fork(_run, program, *map(_Descriptor, descriptors))
        self.pid = self._process.pid
        self._lock = threading.Lock()  # only one thread may read the exit status
        self.kill = self._process.kill

    @property
    def returncode(self):
        with self._lock:
            return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self):
        multiprocessing.connection.wait([self._process.sentinel])
        return self.returncode
