"""Parts of a GPU stage that end in each possible way. A worker process imports them, so they need no torch."""

import os
import signal
import threading


def succeed():
    yield "process", os.getpid()


def fail():
    yield from succeed()
    raise ValueError("a wrong result")


def crash():
    yield from succeed()
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    yield from succeed()
    threading.Event().wait()
