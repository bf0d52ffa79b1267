"""Measures the time to a server's first answer and its idle memory, against those of merely importing its libraries."""

import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import httpx
import psutil
from rich.table import Table

from polyrank.bench.adapters import RandomAdapters
from polyrank.bench.serving.client import BenchError
from polyrank.bench.serving.memory import resident_bytes
from polyrank.bench.serving.process import Process
from polyrank.lora.peft.sources import WEIGHTS
from polyrank.models.checkpoint import Checkpoint

# `import transformers` defers nearly all of itself. The second floor adds what any of its users imports next.
FLOORS = {
    "imports": "import torch, transformers",
    "imports_with_auto_classes": "import torch; from transformers import AutoConfig, AutoTokenizer",
}
_ADAPTER_RANK = 16
_POLL_SECONDS = 0.02
_SETTLE_SECONDS = 1.0
_LONGEST_START_SECONDS = 3600

Figures = dict[str, float]


def measure(model: str, repeats: int, adapters: int) -> dict[str, Any]:
    """Runs the floors and the server in turn, each in a new process. Returns every run, the medians and the ratios."""
    weight_bytes = sum(shard.stat().st_size for shard in Checkpoint(model).shards)  # and nothing is left to download
    runs: dict[str, list[Figures]] = {name: [] for name in (*FLOORS, "polyrank")}
    log = Path(tempfile.mkdtemp(prefix="polyrank-startup-")) / "log"  # kept after a failure, whose message names it
    with tempfile.TemporaryDirectory(prefix="polyrank-") as scratch:
        folders = [Path(scratch) / f"a{index}" for index in range(adapters)]
        writer = RandomAdapters(model)
        for seed, folder in enumerate(folders):
            writer.write(folder, seed, _ADAPTER_RANK)
        adapter_bytes = sum((folder / WEIGHTS).stat().st_size for folder in folders)
        for _ in range(repeats):
            for name, program in FLOORS.items():
                runs[name].append(_measure_floor(program, log))
            runs["polyrank"].append(_measure_server(model, folders, log))
    log.unlink()
    log.parent.rmdir()
    medians = {name: _medians(figures) for name, figures in runs.items()}
    return {
        "model": model,
        "floors": FLOORS,
        "weight_bytes": weight_bytes,
        "adapters": adapters,
        "adapter_bytes": adapter_bytes,
        "runs": runs,
        "medians": medians,
        "ratios": {name: _ratios(medians["polyrank"], medians[name], weight_bytes, adapter_bytes) for name in FLOORS},
    }


def _medians(runs: Sequence[Figures]) -> Figures:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def _ratios(server: Figures, floor: Figures, weight_bytes: int, adapter_bytes: int) -> Figures:
    with_weights = floor["resident_bytes"] + weight_bytes
    return {
        "time": server["seconds"] / floor["seconds"],
        "memory": server["resident_bytes"] / with_weights,
        "memory_after_adapters": server["resident_bytes_after_adapters"] / (with_weights + adapter_bytes),
    }


def _figures_when_ready(process: Process, started: float) -> Figures:
    seconds = time.perf_counter() - started
    parent = psutil.Process(process.child.pid)
    cpu_seconds = sum(sum(member.cpu_times()[:2]) for member in (parent, *parent.children(recursive=True)))
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "resident_bytes": _idle_bytes(process)}


def _idle_bytes(process: Process) -> int:
    time.sleep(_SETTLE_SECONDS)
    return resident_bytes(psutil.Process(process.child.pid))


def _measure_floor(program: str, log: Path) -> Figures:
    started = time.perf_counter()
    command = [sys.executable, "-c", f"{program}; print(flush=True); input()"]
    with closing(Process(command, log, piped=True)) as process:
        assert process.child.stdout
        if not process.child.stdout.readline():
            raise process.failure()
        return _figures_when_ready(process, started)


def _measure_server(model: str, adapters: Sequence[Path], log: Path) -> Figures:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "polyrank", "serve", model, "--port", port]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as http:
        started = time.perf_counter()
        with closing(Process(command, log)) as process:
            _wait_until_listening(process, port, started + _LONGEST_START_SECONDS)
            _answer(http, model)
            figures = _figures_when_ready(process, started)
            for folder in adapters:
                _post(http, "/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
            for folder in adapters:
                _answer(http, folder.name)
            return figures | {"resident_bytes_after_adapters": _idle_bytes(process)}


def _wait_until_listening(process: Process, port: int, deadline: float) -> None:
    while time.perf_counter() < deadline:
        if process.child.poll() is not None:
            raise process.failure()
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(_POLL_SECONDS)
    raise BenchError(f"The server did not start within {_LONGEST_START_SECONDS} seconds")


def _answer(http: httpx.Client, model: str) -> None:
    _post(http, "/v1/completions", {"model": model, "prompt": "The capital of France is", "max_tokens": 1})


def _post(http: httpx.Client, path: str, body: Mapping[str, Any]) -> None:
    try:
        reply = http.post(path, json=body)
    except httpx.HTTPError as error:
        raise BenchError(f"{path} gave no answer: {error!r}") from error
    if not reply.is_success:
        raise BenchError(f"{path} answered {reply.status_code}: {reply.text[:300]}")


def table(report: Mapping[str, Any]) -> Table:
    server = report["medians"]["polyrank"]
    result = Table("", "Seconds", "Idle memory", f"After {report['adapters']} adapters")
    sizes = (f"{server[name] / 1e6:,.0f} MB" for name in ("resident_bytes", "resident_bytes_after_adapters"))
    result.add_row("polyrank serve", f"{server['seconds']:.2f}", *sizes)
    for name, program in report["floors"].items():
        floor = report["medians"][name]
        idle = floor["resident_bytes"] + report["weight_bytes"]
        sizes = (f"{size / 1e6:,.0f} MB" for size in (idle, idle + report["adapter_bytes"]))
        result.add_row(f"{program} (plus the weights)", f"{floor['seconds']:.2f}", *sizes)
        result.add_row("  the server's ratio to that", *(f"{ratio:.2f}" for ratio in report["ratios"][name].values()))
    return result
