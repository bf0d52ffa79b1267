"""Real PostgreSQL and S3 servers, on this machine alone."""

import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile

import pytest

from tests.support.engines import eventually


class Postgres:
    """It listens on a socket in its own folder. It will not run as root."""

    def __init__(self, programs, folder):
        self._programs, self._folder, self._numbers = programs, folder, itertools.count()
        self._as = {"user": "nobody" if os.geteuid() == 0 else None, "cwd": folder, "stdout": subprocess.DEVNULL}
        if self._as["user"]:
            shutil.chown(folder, "nobody")
        subprocess.run(
            [f"{programs}/initdb", "-U", "tester", "-E", "UTF8", "--no-sync", "data"], check=True, **self._as
        )

    def start(self):
        command = [f"{self._programs}/postgres", "-D", "data", "-k", self._folder, "-c", "listen_addresses=", "-F"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as)
        ready = [f"{self._programs}/pg_isready", "-q", "-h", self._folder]
        eventually(lambda: not subprocess.run(ready).returncode)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(60)

    def new_database(self):
        import psycopg

        with psycopg.connect(host=self._folder, user="tester", dbname="postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := f'store{next(self._numbers)}')}")
        return f"postgresql://tester@/{name}?host={self._folder}"


@pytest.fixture(scope="session")
def postgres():
    if not (found := glob.glob("/usr/lib/postgresql/*/bin/initdb") or list(filter(None, [shutil.which("initdb")]))):
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as folder:
        (server := Postgres(os.path.dirname(os.path.realpath(found[0])), folder)).start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """rclone's S3 server, on a folder of buckets."""
    if not shutil.which("rclone"):
        pytest.skip("rclone is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"ACCESS_KEY_ID": "tester", "SECRET_ACCESS_KEY": "a-test-secret", "ENDPOINT_URL": f"http://{address}"}
    for name, value in (settings | {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "bucket").mkdir()
    command = [
        "rclone",
        "serve",
        "s3",
        tmp_path,
        "--addr",
        address,
        "--auth-key",
        "tester,a-test-secret",
        "--dir-cache-time",
        "0",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:

        def listening():
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", int(address.split(":")[1])))

        try:
            eventually(listening)
            yield tmp_path / "bucket"
        finally:
            server.kill()
