"""How each side of a comparison is started, and with which settings."""

import argparse
import json
import os
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from polyrank import __version__
from polyrank.bench.compare.cases import ARRIVALS, Case
from polyrank.bench.compare.fixtures import ON_EXPERTS, Fixtures, shape_of
from polyrank.bench.compare.servers import HttpServer, PipedServer, Server, TextServer
from polyrank.bench.precisions import AT_LOAD, FLOATS, INT4, Q8_0, UNSTATED, WEIGHT_BITS, stored_precision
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
    rank: int

    @classmethod
    def for_cases(cls, cases: Sequence[Case]) -> "Room":
        adapters = {name for case in cases for name in case.adapters}
        return cls(
            sequences=max(case.workload.concurrency for case in cases),
            tokens=max(256, *(case.longest_sequence + 1 for case in cases)),
            adapters=len(adapters),
            rank=max((shape_of(name)[0] for name in adapters), default=0),
        )


@dataclass(frozen=True)
class Entry:
    """How the user entered one side of a comparison."""

    name: str
    precision: str | None = None  # by default, the one that suits the program
    flags: Sequence[str] = ()  # appended to the program's own
    only: Collection[str] | None = None  # the titles of the cases that it runs


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def fastest_float(otherwise: str) -> str:
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else otherwise


def _on_experts(adapters: Sequence[str]) -> bool:
    return any(name.startswith(ON_EXPERTS) for name in adapters)


def output_of(*command: object) -> str:
    try:
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    except OSError as error:
        raise ConfigError(f"{command[0]} cannot be run: {error.strerror}") from error
    text = (done.stdout + done.stderr).strip()
    if done.returncode:
        raise ConfigError(f"{command[0]} failed: {text.splitlines()[-1] if text else done.returncode}")
    return text


def _installed_version(python: Path, module: str) -> str:
    script = f"import importlib.metadata as m; print(m.version(m.packages_distributions()[{module!r}][0]))"
    return output_of(python, "-c", script)


class Peer(ABC):
    """One side of the comparison: a program in one precision.

    It starts servers when they are first needed, and keeps them until `close`.
    """

    program: str
    version = "unknown"
    precisions: Sequence[str] = FLOATS

    def __init__(self, entry: Entry, default_precision: str | None = None) -> None:
        if entry.precision not in (None, *self.precisions):
            raise ConfigError(f"{entry.name} runs in {', '.join(self.precisions)}, not {entry.precision}")
        self.name = entry.name
        self._entry = entry
        self._precision = entry.precision or default_precision
        self._servers: dict[Hashable, Server | BenchError] = {}

    @property
    def ours(self) -> bool:
        return self.program == OURS

    def runs(self, case: Case) -> bool:
        chosen = self._entry.only is None or case.title in self._entry.only
        return chosen and (self.ours or not case.ours_only)

    def precision(self, fixtures: Fixtures) -> str:
        """Returns the precision that it really runs in, which the user's flags or the checkpoint may decide."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--dtype", default=self._precision)
        parser.add_argument("--quantization", "-q")
        flags, _ = parser.parse_known_args(self._entry.flags)
        stored = stored_precision(fixtures.model)
        if stored not in (*FLOATS, UNSTATED):
            return stored
        return str(flags.quantization or (stored if flags.dtype in (None, "auto") else flags.dtype))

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

    def _launch(self, fixtures: Fixtures, command: Sequence[object], **environment: str) -> tuple[str, Process]:
        """Starts an HTTP server on a free port of the loopback interface, and returns its address and process."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = *command, "--host", "127.0.0.1", "--port", port, *self._entry.flags
        return f"http://127.0.0.1:{port}", Process(command, self._log(fixtures), environment)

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
    program = OURS
    version = __version__
    precisions = *FLOATS, *AT_LOAD, INT4

    def prepare(self, fixtures: Fixtures, adapters: Sequence[str]) -> None:
        self._model(fixtures)

    def _model(self, fixtures: Fixtures) -> Path:
        return fixtures.int4_model() if self._precision == INT4 else fixtures.model

    def _kind(self, adapters: Sequence[str]) -> Hashable:
        return None

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        command = [sys.executable, "-m", "polyrank", "serve", self._model(fixtures)]
        command += "--device", "cpu", "--served-model-name", "base"
        command += "--stall-seconds", 86400  # or a long wait for its turn would count as a stall
        if self._precision in FLOATS:
            command += "--dtype", self._precision
        if self._precision in AT_LOAD:
            command += "--quantization", self._precision
        return HttpServer(fixtures, *self._launch(fixtures, command), loads=True)


class Started(Peer):
    """A server that the user has started. `urls` is keyed by whether the model takes images."""

    precisions = tuple(WEIGHT_BITS)

    def __init__(self, entry: Entry, urls: Mapping[bool, str]) -> None:
        super().__init__(entry)
        self.program = entry.name.partition(":")[0]
        self._urls = urls

    def precision(self, fixtures: Fixtures) -> str:
        return self._precision or UNSTATED

    def _kind(self, adapters: Sequence[str]) -> Hashable:
        return None

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        if fixtures.images not in self._urls:
            raise BenchError(f"No {'--image-peer' if fixtures.images else '--peer'} gives its address for this model")
        return HttpServer(fixtures, self._urls[fixtures.images])


class Vllm(Peer):
    program = "vllm"

    def __init__(self, entry: Entry, python: Path) -> None:
        super().__init__(entry, fastest_float("float32"))
        self._python = python.absolute()
        self.version = _installed_version(self._python, "vllm")

    def _kind(self, adapters: Sequence[str]) -> Hashable:
        return bool(adapters), _on_experts(adapters)

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        command = [self._python, "-m", "vllm.entrypoints.openai.api_server", "--model", fixtures.model]
        command += f"--served-model-name base --dtype {self._precision} --disable-uvicorn-access-log".split()
        command += f"--max-model-len {room.tokens} --max-num-seqs {room.sequences}".split()
        if adapters:
            command += f"--enable-lora --max-lora-rank {room.rank} --max-loras {room.sequences}".split()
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
        return HttpServer(fixtures, *self._launch(fixtures, command, **environment), loads=True)


class MistralRs(Peer):
    """mistral.rs's Python package, which has no server, behind the small one in `mistralrs_server.py`."""

    program = "mistral.rs"
    precisions = *FLOATS, Q8_0

    def __init__(self, entry: Entry, python: Path) -> None:
        super().__init__(entry, "float32")  # its fastest on a CPU, even one with bf16 instructions
        self._python = python.absolute()
        self.version = _installed_version(self._python, "mistralrs")

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        if fixtures.images:
            raise BenchError("It is run on text models only")
        command = [self._python, "-P", Path(__file__).with_name("mistralrs_server.py"), fixtures.model]
        command += f"--precision {self._precision} --max-seqs {room.sequences}".split()
        if adapters:
            command += f"--max-adapters {room.adapters} --max-rank {room.rank}".split()
        threads = dict.fromkeys(("RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"), str(len(cores())))
        return TextServer(fixtures, *self._launch(fixtures, command, **threads), loads=True)


class Peft(Peer):
    program = "peft"
    version = f"{version('peft')}, with transformers {version('transformers')}"

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry, fastest_float("float32"))

    def runs(self, case: Case) -> bool:
        return super().runs(case) and case.section != ARRIVALS  # a static batch cannot take requests as they come

    def _start(self, fixtures: Fixtures, adapters: Sequence[str], room: Room) -> Server:
        kind = "images" if fixtures.images else "text"
        command = sys.executable, "-m", "polyrank.bench.compare.static_batch", fixtures.model, self._precision, kind
        process = Process(command, self._log(fixtures), piped=True)
        return PipedServer(fixtures, process)
