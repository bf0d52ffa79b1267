"""`polyrank bench compare`."""

import argparse
import dataclasses
import functools
import importlib.util
import math
import shlex
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from polyrank.bench.serving.workloads import WORKLOADS, Workload
from polyrank.cli.flags import count, positive
from polyrank.errors import ConfigError

if TYPE_CHECKING:
    from polyrank.bench.compare.peers import Peer

_WORKLOADS = [*WORKLOADS, "ranks"]
_DTYPES = "bfloat16", "float16", "float32"
_MOST_PREPARED = 256  # adapters that are converted ahead of a run, which peers seldom get beyond


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    for field in dataclasses.fields(Workload):
        kind = count if field.name == "adapters" else positive
        parser.add_argument(
            f"--{field.name.replace('_', '-')}", type=kind, metavar="N", help="in place of the workload's"
        )


def workload_changes(arguments: argparse.Namespace) -> dict[str, int]:
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Workload)}
    return {name: value for name, value in given.items() if value is not None}


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _amount(text: str) -> float:
    try:
        value = float(text)
        if 0 < value < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def add_bench_compare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_compare)
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path, help="for results.md, results.json and the plots")
    add("--work-dir", type=Path, metavar="FOLDER", help="keeps adapters, conversions and logs (default: FOLDER/work)")
    add("--prepare", action="store_true", help="only write the adapters and conversions")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--image-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")

    add = parser.add_argument_group("peers").add_argument
    pairs = functools.partial(add, type=_pair, action="append", default=[])
    pairs("--peer", metavar="NAME=URL", help="a server of --model that you have started")
    pairs("--image-peer", metavar="NAME=URL", help="the same for --image-model")
    add("--vllm", type=Path, metavar="PYTHON", help="the Python of an environment with vLLM")
    add("--llama-cpp", type=Path, metavar="CHECKOUT", help="llama.cpp's sources, for their converters")
    add("--llama-server", type=Path, metavar="FILE", help="default: CHECKOUT/build/bin/llama-server")
    add("--llama-python", type=Path, metavar="PYTHON", help="runs the converters (default: this one)")
    add("--peft", action="store_true", help="transformers + PEFT, in static batches")
    pairs("--dtype", metavar="NAME=TYPE", help="for polyrank, vllm, llama.cpp or peft: " + ", ".join(_DTYPES))
    pairs("--flags", metavar="NAME=FLAGS", help="more flags for polyrank, vllm or llama.cpp")

    add = parser.add_argument_group("what to run").add_argument
    add("--workloads", nargs="*", choices=[*_WORKLOADS, "experts"], default=_WORKLOADS)
    add("--load-sweep", nargs="*", type=positive, default=[1, 4, 16], metavar="USERS")
    add("--adapter-sweep", nargs="*", type=count, default=[0, 1, 16, 64, 256, 2000], metavar="ADAPTERS")
    add("--repeats", type=positive, default=3)
    add("--sweep-repeats", type=positive, default=1)
    add("--sweep-seconds", type=_amount, default=60, help="a peer stops before more adapters would take it longer")
    add("--drop-below", type=_amount, default=0, metavar="SHARE", help="of the fastest peer; slower peers run once")
    add("--minutes", type=_amount, help="begin no run after this long")
    add_workload_flags(parser)


def _peers(arguments: argparse.Namespace) -> list["Peer"]:
    from polyrank.bench.compare.peers import OURS, LlamaCpp, Peft, Polyrank, Started, Vllm

    dtypes = dict(arguments.dtype)
    if unknown := set(dtypes.values()) - set(_DTYPES):
        raise ConfigError(f"--dtype takes {', '.join(_DTYPES)}, not {min(unknown)}")
    try:
        flags = {name: shlex.split(text) for name, text in arguments.flags}
    except ValueError as error:
        raise ConfigError(f"--flags cannot be split into words: {error}") from error
    peers: list[Peer] = [Polyrank(dtypes.pop(OURS, None), flags.pop(OURS, []))]
    if arguments.llama_cpp:
        paths = arguments.llama_cpp, arguments.llama_server, arguments.llama_python
        peers.append(LlamaCpp(*paths, dtypes.pop(LlamaCpp.name, None), flags.pop(LlamaCpp.name, [])))
    elif arguments.llama_server or arguments.llama_python:
        raise ConfigError("--llama-server and --llama-python need --llama-cpp, which has the converters")
    if arguments.vllm:
        peers.append(Vllm(arguments.vllm, dtypes.pop(Vllm.name, None), flags.pop(Vllm.name, [])))
    if arguments.peft:
        peers.append(Peft(dtypes.pop(Peft.name, None)))
    if unused := dtypes.keys() | flags.keys():
        raise ConfigError(f"--dtype or --flags names {min(unused)}, which is not started here or takes no such setting")
    urls: dict[str, dict[bool, str]] = {}
    for images, given in (False, arguments.peer), (True, arguments.image_peer):
        for name, url in given:
            if images in urls.setdefault(name, {}) or name in (peer.name for peer in peers):
                raise ConfigError(f"Two servers are named {name}")
            urls[name][images] = url
    return peers + [Started(name, own) for name, own in urls.items()]


def _compare(arguments: argparse.Namespace) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError("The plots need matplotlib. Install Polyrank with its `bench` extra")
    from polyrank.bench.compare import plots, report
    from polyrank.bench.compare.comparison import RATE, Comparison, RunLimits, cases_of
    from polyrank.bench.compare.fixtures import Fixtures

    changes = workload_changes(arguments)
    if changes.get("adapters") == 0:
        raise ConfigError("--adapters must be positive here; the `base` workload has none")
    if arguments.drop_below > 1:
        raise ConfigError("--drop-below is a share, of at most 1")
    cases = cases_of(arguments.workloads, arguments.load_sweep, arguments.adapter_sweep, changes)
    if not cases:
        raise ConfigError("There is nothing to run: no workload and no sweep is chosen")
    peers = _peers(arguments)
    folder = arguments.folder
    work = (arguments.work_dir or folder / "work").absolute()
    sources = {
        bool(case.workload.pictures): arguments.image_model if case.workload.pictures else arguments.model
        for case in cases
    }
    models = {images: Fixtures(source, work, images) for images, source in sources.items()}
    limits = RunLimits(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(RunLimits)})
    comparison = Comparison(peers, models, cases, limits, functools.partial(report.save, folder))
    comparison.report["models"] = list(sources.values())
    if arguments.prepare:
        comparison.prepare(_MOST_PREPARED)
        print(*(fixtures.folder for fixtures in models.values()), sep="\n")
        return
    folder.mkdir(parents=True, exist_ok=True)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the servers are ended too
    try:
        comparison.run()
    finally:
        signal.signal(signal.SIGTERM, previous)
        print(report.markdown(comparison.report))
        plots.draw(folder, comparison.report)
    our_cells = {name: case["servers"][peers[0].name] for name, case in comparison.report["workloads"].items()}
    failed = [f"{name}: {cell['failure']}" for name, cell in our_cells.items() if RATE not in cell]
    if failed:
        raise ConfigError(f"Polyrank itself was not measured on {failed[0]}")
