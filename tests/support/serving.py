"""Real servers on loopback."""

import contextlib
import signal
import socket
import subprocess
import threading

import httpx

from polyrank.server.app import bind, http_server, url_of
from polyrank.server.auth import Keys
from tests.support.engines import eventually
from tests.support.failures import collect_from_log


@contextlib.contextmanager
def serving(engine, most_queued=2048, strict_fields=False, port=0, **keys):
    """A client of a server that runs on a thread. It speaks no TLS, so it skips the slow loading of certificates."""
    with bind("127.0.0.1", port, loopback_only=True) as listener:
        listener.listen()
        server, url = http_server(engine, Keys(**keys), most_queued, strict_fields=strict_fields), url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False, verify=False) as client:
                eventually(lambda: server.started)
                client.server = server
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def launched(command, log, **options):
    """A client of a server that runs as a process. Its output goes to the file `log`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("w") as output, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client:
        process = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=output, stderr=output, **options)

        def ready():
            assert process.poll() is None, log.read_text()
            with contextlib.suppress(httpx.ConnectError):
                return client.get("/health").is_success
            return False

        try:
            eventually(ready, seconds=400, pause=0.1)
            client.process = process
            yield client
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(60)
            collect_from_log(log.read_text())
