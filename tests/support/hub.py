"""A Hugging Face hub on loopback, for the real client."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        files = {file.name: file.read_bytes() for file in sorted(hub.folder.iterdir())}
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        commit = hashlib.sha1(repr(hashes).encode()).hexdigest()
        name = path.rpartition("/")[2]
        if "/resolve/" in path:
            hub.downloads.add(name)
            body = files[name]
        elif "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
            body = json.dumps(entries).encode()
        else:
            body = json.dumps({"id": "org/name", "sha": commit, "siblings": [{"rfilename": name} for name in files]})
            body = body.encode()
        self.send_response(hub.status)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashes.get(name, commit))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(folder, cache):
    """Every repository is `hub.folder`, every answer has `hub.status`, and `hub.downloads` names the files sent."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub, pytest.MonkeyPatch.context() as patch:
        hub.folder = folder
        hub.status = 200
        hub.downloads = set()
        url = f"http://127.0.0.1:{hub.server_port}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setenv("NO_PROXY", "127.0.0.1")
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
