"""How each side of a comparison is started, and with which settings."""

import json
import os
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from polyrank import __version__
from polyrank.bench.compare.fixtures import ON_EXPERTS, Fixtures, written_whole
from polyrank.bench.compare.servers import HttpServer, PipedServer, Server
from polyrank.bench.serving.client import BenchError
from polyrank.bench.serving.process import Process
from polyrank.bench.serving.workloads import UNTILED
from polyrank.errors import ConfigError

OURS = "polyrank"


@dataclass(frozen=True)
class Room:
    """The most capacity that any workload of the run needs. Peers are given no more, as that slows some of them."""

    sequences: int
    tokens: int  # in a sequence
    adapters: int


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _fastest_dtype(otherwise: str) -> str:
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else otherwise


def _on_experts(adapters: Sequence[str]) -> bool:
    return any(name.startswith(ON_EXPERTS) for name in adapters)


def _output(*command: object) -> str:
    try:
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    except OSError as error:
        raise ConfigError(f"{command[0]} cannot be run: {error.strerror}") from error
    text = (done.stdout + done.stderr).strip()
    if done.returncode:
        raise ConfigError(f"{command[0]} failed: {text.splitlines()[-1] if text else done.returncode}")
    return text


class Peer(ABC):
    """One side of the comparison.

    It starts servers when they are first needed, and keeps them until `close`. `flags` are appended to its own.
    """

    name: str
    version = "unknown"

    def __init__(self, dtype: str | None = None, flags: Sequence[str] = ()) -> None:
        self._dtype = dtype
        self._flags = flags
        self._servers: dict[Hashable, Server | BenchError] = {}

    def prepare(self, fixtures: Fixtures, adapters: Sequence[str]) -> None:  # noqa: B027
        """Makes any files of its own that a server with these adapters needs."""

    def _kind(self, adapters: Sequence[str]) -> Hashable:
        """Returns a key such that workloads with the same key share a server.

        A peer's base model gets a server of its own, which pays nothing for LoRA.
        """
        return bool(adapters)

    @abstractmethod
    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server: ...

    def _log(self, fixtures: Fixtures) -> Path:
        return fixtures.folder / "logs" / f"{self.name}-{len(self._servers)}.log"

    def _serve(self, fixtures: Fixtures, *command: object, loads: bool = True, **environment: str) -> Server:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = *command, "--host", "127.0.0.1", "--port", port, *self._flags
        process = Process(command, self._log(fixtures), environment)
        return HttpServer(fixtures, f"http://127.0.0.1:{port}", process, loads)

    def server(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        """Returns the server for these adapters, starting it if need be.

        One that failed to start is not tried again.
        """
        key = fixtures, self._kind(adapters)
        if key not in self._servers:
            try:
                self.prepare(fixtures, adapters)
                self._servers[key] = server = self._start(fixtures, adapters, room)
                with server.awake():
                    server.wait_until_ready()
            except BenchError as error:
                failed = self._servers.get(key)
                if isinstance(failed, Server):
                    failed.close()
                self._servers[key] = error
        found = self._servers[key]
        if isinstance(found, BenchError):
            raise found
        return found

    def close(self) -> None:
        while self._servers:
            _, server = self._servers.popitem()
            if isinstance(server, Server):
                server.close()


class Polyrank(Peer):
    name = OURS
    version = __version__

    def _kind(self, adapters: Sequence[str]) -> Hashable:
        return None

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        flags = "--device", "cpu", "--dtype", self._dtype or "auto", "--served-model-name", "base"
        return self._serve(fixtures, sys.executable, "-m", "polyrank", "serve", fixtures.model, *flags)


class Started(Peer):
    """A server that the user has started. `urls` is keyed by whether the model takes images."""

    def __init__(self, name: str, urls: Mapping[bool, str]) -> None:
        super().__init__()
        self.name = name
        self._urls = urls

    def _kind(self, adapters: Sequence[str]) -> Hashable:
        return None

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        if fixtures.images not in self._urls:
            raise BenchError(f"No {'--image-peer' if fixtures.images else '--peer'} gives its address for this model")
        return HttpServer(fixtures, self._urls[fixtures.images])


class Vllm(Peer):
    name = "vllm"

    def __init__(self, python: Path, dtype: str | None, flags: Sequence[str]) -> None:
        super().__init__(dtype or _fastest_dtype("float32"), flags)
        self._python = python.absolute()
        found = "import importlib.metadata as m; print(m.version(m.packages_distributions()['vllm'][0]))"
        self.version = _output(self._python, "-c", found)

    def _kind(self, adapters: Sequence[str]) -> Hashable:
        return bool(adapters), _on_experts(adapters)

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        command = [self._python, "-m", "vllm.entrypoints.openai.api_server", "--model", fixtures.model]
        command += f"--served-model-name base --dtype {self._dtype} --disable-uvicorn-access-log".split()
        command += f"--max-model-len {room.tokens} --max-num-seqs {room.sequences}".split()
        if adapters:
            command += f"--enable-lora --max-lora-rank 16 --max-loras {room.sequences}".split()
            command += f"--max-cpu-loras {max(room.adapters, room.sequences)}".split()
        if _on_experts(adapters):
            command.append("--enable-mixed-moe-lora-format")
        if fixtures.images:
            command += "--mm-processor-kwargs", json.dumps(UNTILED), "--limit-mm-per-prompt", '{"image": 1}'
            command.append("--trust-request-mm-kwargs")
        environment = {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores())),
        }
        openmp = self._python.parents[1] / "lib" / "libiomp5.so"
        if openmp.is_file():
            environment["LD_PRELOAD"] = str(openmp)
        return self._serve(fixtures, *command, loads=True, **environment)


# Runs a script once for each list of arguments, so that torch is imported only once.
_REPEAT = """
import json, os, runpy, sys
script, calls = sys.argv[1], json.load(open(sys.argv[2]))
sys.path.insert(0, os.path.dirname(script))
for arguments, draft, final in calls:
    sys.argv = [script, *arguments, "--outfile", draft]
    runpy.run_path(script, run_name="__main__")
    os.replace(draft, final)
"""


class LlamaCpp(Peer):
    """llama.cpp's server. The checkout's own scripts, run by `python`, convert every file to GGUF."""

    name = "llama.cpp"

    def __init__(
        self, checkout: Path, binary: Path | None, python: Path | None, dtype: str | None, flags: Sequence[str]
    ) -> None:
        super().__init__(dtype or _fastest_dtype("float16"), flags)
        self._checkout = checkout.absolute()
        self._python = python or sys.executable
        if not (checkout / "convert_hf_to_gguf.py").is_file():
            raise ConfigError(f"{checkout} is not a checkout of llama.cpp: it has no convert_hf_to_gguf.py")
        self._binary = (binary or checkout / "build" / "bin" / "llama-server").absolute()
        self.version = " ".join(_output(self._binary, "--version").splitlines()[-2:]).removeprefix("version: ")
        self._type = str(self._dtype).replace("float", "f")

    def _kind(self, adapters: Sequence[str]) -> Hashable:
        return tuple(adapters)  # it takes adapters only as it starts

    def _file(self, fixtures: Fixtures, name: str) -> Path:
        return fixtures.folder / f"gguf-{self._type}" / f"{name}.gguf"

    def _convert(self, fixtures: Fixtures, script: str, wanted: Mapping[str, Sequence[object]]) -> None:
        calls = []
        for name, arguments in wanted.items():
            file = self._file(fixtures, name)
            if not file.exists():
                calls.append(
                    ([*map(str, arguments), "--outtype", self._type], str(file.with_suffix(".draft")), str(file))
                )
        if calls:
            self._file(fixtures, "base").parent.mkdir(exist_ok=True)
            listing = fixtures.folder / "conversions.json"
            listing.write_text(json.dumps(calls))
            log = fixtures.folder / "logs" / f"{script}.log"
            Process([self._python, "-c", _REPEAT, self._checkout / script, listing], log).finish()

    def _smallest_tiling(self, fixtures: Fixtures) -> Path:
        """Returns a copy of the model that is set to one tile an image.

        llama.cpp takes that setting from the projector's file alone.
        """
        folder = fixtures.folder / "one-tile"
        if not folder.exists():
            with written_whole(folder) as draft:
                draft.mkdir()
                for file in fixtures.model.iterdir():
                    if file.name != "preprocessor_config.json":
                        (draft / file.name).symlink_to(file)
                        continue
                    settings = json.loads(file.read_text())
                    size = {"size": settings["max_image_size"]} if "max_image_size" in settings else {}
                    (draft / file.name).write_text(json.dumps(settings | size))
        return folder

    def prepare(self, fixtures: Fixtures, adapters: Sequence[str]) -> None:
        projector = {"mmproj": [self._smallest_tiling(fixtures), "--mmproj"]} if fixtures.images else {}
        self._convert(fixtures, "convert_hf_to_gguf.py", {"base": [fixtures.model], **projector})
        wanted = {name: [fixtures.with_stacked_experts(name), "--base", fixtures.model] for name in adapters}
        self._convert(fixtures, "convert_lora_to_gguf.py", wanted)

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        command: list[object] = [self._binary, "-m", self._file(fixtures, "base"), "--offline", "-t", len(cores())]
        command += "-np", room.sequences, "-c", room.sequences * room.tokens
        if fixtures.images:
            command += "--mmproj", self._file(fixtures, "mmproj")
        if adapters:
            files = ",".join(str(self._file(fixtures, name)) for name in adapters)
            command += "--lora", files, "--lora-init-without-apply"
        return self._serve(fixtures, *command, loads=False)


class Peft(Peer):
    name = "peft"
    version = f"{version('peft')}, with transformers {version('transformers')}"

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        kind = "images" if fixtures.images else "text"
        dtype = self._dtype or _fastest_dtype("float32")
        command = sys.executable, "-m", "polyrank.bench.compare.static_batch", fixtures.model, dtype, kind
        process = Process(command, self._log(fixtures), piped=True)
        return PipedServer(fixtures, process, process.line)
