"""`polyrank bench compare`, and the two commands that go with it: `report` and `relay`."""

import argparse
import dataclasses
import functools
import importlib.util
import math
import os
import secrets
import shlex
import signal
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from polyrank.bench.serving.workloads import WORKLOADS, Targets, Traffic, Workload
from polyrank.cli.flags import count, positive
from polyrank.errors import ConfigError

if TYPE_CHECKING:
    from polyrank.bench.compare.cases import Case
    from polyrank.bench.compare.peers import Entry, Peer

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORKLOADS = [*WORKLOADS, "ranks", "new-images"]
_ONLY_WHEN_NAMED = ["experts", "arrivals"]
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


def _named_amount(text: str) -> tuple[str, float]:
    name, value = _pair(text)
    return name, _amount(value)


def add_bench_compare(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_compare)
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path, help="for results.md, results.json and the plots")
    add("--work-dir", type=Path, metavar="FOLDER", help="keeps adapters, conversions and logs (default: FOLDER/work)")
    add("--prepare", action="store_true", help="only write the adapters and conversions")
    add("--model", default=_MODEL)
    add("--image-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")

    add = parser.add_argument_group("peers").add_argument
    pairs = functools.partial(add, type=_pair, action="append", default=[])
    pairs("--peer", metavar="NAME=URL", help="a server of --model that you have started")
    pairs("--image-peer", metavar="NAME=URL", help="the same for --image-model")
    add("--vllm", type=Path, metavar="PYTHON", help="the Python of an environment with vLLM")
    add("--llama-cpp", type=Path, metavar="CHECKOUT", help="llama.cpp's sources, for their converters")
    add("--llama-server", type=Path, metavar="FILE", help="default: CHECKOUT/build/bin/llama-server")
    add("--llama-python", type=Path, metavar="PYTHON", help="runs the converters (default: this one)")
    add("--mistral-rs", type=Path, metavar="PYTHON", help="the Python of an environment with mistralrs")
    add("--peft", action="store_true", help="transformers + PEFT, in static batches")
    add("--variants", nargs="+", default=[], metavar="NAME:TYPE", help="more sides, such as polyrank:w8a8")
    pairs("--dtype", metavar="NAME=TYPE", help="a side's precision, such as vllm=float32 or llama.cpp=q8_0")
    pairs("--flags", metavar="NAME=FLAGS", help="more flags for polyrank, vllm or llama.cpp")
    pairs("--only", metavar="NAME=WORKLOAD,...", help="all that this side runs; the sweeps are load and adapters")

    add = parser.add_argument_group("what to run").add_argument
    add("--workloads", nargs="*", choices=[*_WORKLOADS, *_ONLY_WHEN_NAMED], default=_WORKLOADS)
    add("--load-sweep", nargs="*", type=positive, default=[1, 4, 16], metavar="USERS")
    add("--adapter-sweep", nargs="*", type=count, default=[0, 1, 16, 64, 256, 2000], metavar="ADAPTERS")
    add("--repeats", type=positive, default=3)
    add("--sweep-repeats", type=positive, default=3)
    add("--sweep-seconds", type=_amount, default=60, help="a peer stops before more adapters would take it longer")
    add("--drop-below", type=_amount, default=0, metavar="SHARE", help="of the fastest peer; slower peers run once")
    add("--minutes", type=_amount, help="begin no run after this long")
    add("--run-seconds", type=_amount, default=1800, help="a server that takes longer over one run fails")
    add_workload_flags(parser)

    add = parser.add_argument_group("the workload `arrivals`").add_argument
    add("--first-token-target", type=_amount, default=Targets.first_token, metavar="SECONDS", help="for the p95")
    add("--between-tokens-target", type=_amount, default=Targets.between_tokens, metavar="SECONDS", help="for the p95")
    add("--arrival-requests", type=positive, default=Traffic.requests, metavar="N", help="the fewest at one rate")
    add("--arrival-seconds", type=_amount, default=Traffic.seconds, metavar="SECONDS", help="the least at one rate")
    add("--arrival-start", type=_named_amount, action="append", default=[], metavar="NAME=RATE", help="tried first")


def _programs(arguments: argparse.Namespace) -> dict[str, Callable[["Entry"], "Peer"]]:
    """Returns a way to make a peer for each program that this command is to start."""
    from polyrank.bench.compare.llama_cpp import LlamaCpp
    from polyrank.bench.compare.peers import OURS, MistralRs, Peft, Polyrank, Vllm

    programs: dict[str, Callable[[Entry], Peer]] = {OURS: Polyrank}
    if arguments.llama_cpp:
        paths = arguments.llama_cpp, arguments.llama_server, arguments.llama_python
        programs[LlamaCpp.program] = lambda entry: LlamaCpp(entry, *paths)
    elif arguments.llama_server or arguments.llama_python:
        raise ConfigError("--llama-server and --llama-python need --llama-cpp, which has the converters")
    if arguments.vllm:
        programs[Vllm.program] = lambda entry: Vllm(entry, arguments.vllm)
    if arguments.mistral_rs:
        programs[MistralRs.program] = lambda entry: MistralRs(entry, arguments.mistral_rs)
    if arguments.peft:
        programs[Peft.program] = Peft
    return programs


def _started_urls(arguments: argparse.Namespace, taken: Collection[str]) -> dict[str, dict[bool, str]]:
    urls: dict[str, dict[bool, str]] = {}
    for images, given in (False, arguments.peer), (True, arguments.image_peer):
        for name, url in given:
            if images in urls.setdefault(name, {}) or name in taken:
                raise ConfigError(f"Two servers are named {name}")
            urls[name][images] = url
    return urls


def _peers(arguments: argparse.Namespace, titles: Collection[str]) -> list["Peer"]:
    """Returns every side of the comparison. `titles` are those of the cases, which `--only` may name."""
    from polyrank.bench.compare.peers import Entry, Peft, Started

    programs = _programs(arguments)
    dtypes = dict(arguments.dtype)
    for variant in arguments.variants:
        program, _, dtypes[variant] = variant.partition(":")
        if program not in programs or not dtypes[variant]:
            raise ConfigError(f"The variant {variant} is not NAME:TYPE, with a NAME of {', '.join(programs)}")
    launched = [name for program in programs for name in (program, *arguments.variants) if _program(name) == program]
    urls = _started_urls(arguments, launched)
    try:
        flags = {name: shlex.split(text) for name, text in arguments.flags}
    except ValueError as error:
        raise ConfigError(f"--flags cannot be split into words: {error}") from error
    if unused := flags.keys() - {name for name in launched if _program(name) != Peft.program}:
        raise ConfigError(f"--flags names {min(unused)}, which is not started here or takes no flags")
    only = {name: text.split(",") for name, text in arguments.only}
    for flag, named in ("--dtype", dtypes), ("--only", only), ("--arrival-start", dict(arguments.arrival_start)):
        if unused := named.keys() - {*launched, *urls}:
            raise ConfigError(f"{flag} names {min(unused)}, which is not in this comparison")
    if unknown := {title for chosen in only.values() for title in chosen} - {*titles}:
        raise ConfigError(f"--only names {min(unknown)}, but this run has {', '.join(titles)}")

    def entry(name: str) -> Entry:
        inherited = flags.get(_program(name), []) if name in arguments.variants else []
        return Entry(name, dtypes.get(name), [*inherited, *flags.get(name, [])], only.get(name))

    peers = [programs[_program(name)](entry(name)) for name in dict.fromkeys(launched)]
    return peers + [Started(entry(name), own) for name, own in urls.items()]


def _program(name: str) -> str:
    return name.partition(":")[0]


def _cases(arguments: argparse.Namespace) -> list["Case"]:
    from polyrank.bench.compare.cases import cases_of

    changes = workload_changes(arguments)
    if changes.get("adapters") == 0:
        raise ConfigError("--adapters must be positive here; the `base` workload has none")
    targets = Targets(arguments.first_token_target, arguments.between_tokens_target)
    traffic = Traffic(requests=arguments.arrival_requests, seconds=arguments.arrival_seconds, targets=targets)
    cases = cases_of(arguments.workloads, arguments.load_sweep, arguments.adapter_sweep, changes, traffic)
    if not cases:
        raise ConfigError("There is nothing to run: no workload and no sweep is chosen")
    return cases


def _require_matplotlib() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError("The plots need matplotlib. Install Polyrank with its `bench` extra")


def _compare(arguments: argparse.Namespace) -> None:
    _require_matplotlib()
    from polyrank.bench.compare import plots, report, results
    from polyrank.bench.compare.cases import ARRIVALS
    from polyrank.bench.compare.comparison import Comparison, RunLimits
    from polyrank.bench.compare.fixtures import Fixtures
    from polyrank.bench.compare.ratios import is_ours

    if arguments.drop_below > 1:
        raise ConfigError("--drop-below is a share, of at most 1")
    cases = _cases(arguments)
    peers = _peers(arguments, dict.fromkeys(case.title for case in cases))
    folder = arguments.folder
    work = (arguments.work_dir or folder / "work").absolute()
    sources = {case.images: arguments.image_model if case.images else arguments.model for case in cases}
    models = {images: Fixtures(source, work, images) for images, source in sources.items()}
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(RunLimits)}
    given["arrival_start"] = dict(arguments.arrival_start)
    limits = RunLimits(**given)
    comparison = Comparison(peers, models, cases, limits, functools.partial(report.save, folder))
    names = [Path(source).resolve().name if Path(source).is_dir() else source for source in sources.values()]
    comparison.report["models"] = names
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
        report.save(folder, comparison.report)
        saved = results.load(folder / "results.json")
        print(report.markdown(saved))
        plots.draw(folder, saved)
    for section in "workloads", ARRIVALS:
        for name, case in saved[section].items():
            for server, cell in case["servers"].items():
                if is_ours(server) and results.figure_of(section) not in cell:
                    raise ConfigError(f"Polyrank itself was not measured on {name}, as {server}: {cell['failure']}")


def add_bench_report(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_report)
    parser.add_argument("file", metavar="FILE", type=Path, help="a results.json of `polyrank bench compare`")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="also draw its plots here")


def _report(arguments: argparse.Namespace) -> None:
    from polyrank.bench.compare import report, results

    saved = results.load(arguments.file)
    print(report.markdown(saved))
    if arguments.plots:
        _require_matplotlib()
        from polyrank.bench.compare import plots

        arguments.plots.mkdir(parents=True, exist_ok=True)
        plots.draw(arguments.plots, saved)


def add_bench_relay(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_relay)
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, help="for the requests, as lines of JSON")
    add("--model", default=_MODEL, help="for its tokenizer")
    add("--requests", type=positive, default=Traffic.requests, metavar="N")
    add("--url", default="http://127.0.0.1:8000", help="a server that has the adapters r0 to r63")
    add("--api-key", default=os.environ.get("POLYRANK_API_KEY"))
    add("--port", type=positive, default=8001, help="where the relay listens, on the loopback interface")


def _relay(arguments: argparse.Namespace) -> None:
    from aiohttp import web
    from tokenizers import Tokenizer

    from polyrank import hub
    from polyrank.bench.compare.fixtures import VARIED, names
    from polyrank.bench.serving.relay import relay, write_requests

    folder = hub.fetch(arguments.model, None, ["tokenizer.json"], ConfigError)
    traffic = Traffic(requests=arguments.requests, seconds=0)
    arrivals = traffic.arrivals(1, names(VARIED, traffic.adapters), seed=0, prompt_seed=secrets.randbits(64))
    adapters = write_requests(arguments.file, arrivals, Tokenizer.from_file(str(folder / "tokenizer.json")))
    web.run_app(relay(arguments.url, arguments.api_key, adapters), host="127.0.0.1", port=arguments.port)
