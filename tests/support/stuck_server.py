"""A server that cannot end by itself. It runs in a process of the fork server."""

import os
import signal
import threading
import time

import httpx

from polyrank import Engine
from polyrank.server import app
from polyrank.server.auth import Keys


def serve_until_stuck(model, log):
    """Its own request to /live has SIGTERM sent, and then blocks the event loop."""

    async def never_answer(_):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    app.live = never_answer
    app.EXIT_SECONDS = 0.1
    with (
        app.bind("127.0.0.1", 0, loopback_only=True) as listener,
        Engine(model, kv_cache_memory_bytes=1 << 22) as engine,
    ):
        listener.listen()
        options = {"trust_env": False, "verify": False, "timeout": None}
        threading.Thread(target=httpx.get, args=[f"{app.url_of(listener)}/live"], kwargs=options).start()
        app.serve(engine, Keys(), listener, drain_seconds=0)
