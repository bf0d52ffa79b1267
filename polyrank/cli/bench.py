"""`polyrank bench`."""

import argparse
import asyncio
import dataclasses
import json
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polyrank.bench.serving.workloads import WORKLOADS
from polyrank.cli.bench_compare import (
    add_bench_compare,
    add_bench_relay,
    add_bench_report,
    add_workload_flags,
    workload_changes,
)
from polyrank.cli.bench_gpu import add_bench_gpu
from polyrank.cli.bench_replicas import add_bench_replicas
from polyrank.cli.flags import positive
from polyrank.core.config import EngineConfig


def _add_bench_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--api-key", default=os.environ.get("POLYRANK_API_KEY"))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _show(arguments: argparse.Namespace, report: dict[str, Any], table: Callable[[dict[str, Any]], object]) -> None:
    import rich

    rich.print(table(report))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def _add_bench_serve(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_serve)
    _add_bench_flags(parser)
    add = parser.add_argument
    add("--workload", choices=WORKLOADS, default="mixed")
    add_workload_flags(parser)
    add("--adapter-names", nargs="+", default=[], metavar="NAME", help="default: those that /v1/models lists")
    add("--adapters-by-index", action="store_true", help="select adapters by number, as llama.cpp's server wants")
    add("--no-check-adapters", action="store_true", help="do not require each adapter to change a test answer")
    add("--repeats", type=positive, default=3)
    add("--pid", type=int, help="the server's process, for its memory (default: ask its /metrics)")


def _bench_serve(arguments: argparse.Namespace) -> None:
    from polyrank.bench.serving.serve import measure, table

    changes = workload_changes(arguments)
    if arguments.adapter_names:
        changes.setdefault("adapters", len(arguments.adapter_names))
    measurement = measure(
        arguments.url,
        dataclasses.replace(WORKLOADS[arguments.workload], **changes),
        repeats=arguments.repeats,
        names=arguments.adapter_names,
        by_index=arguments.adapters_by_index,
        check_adapters=not arguments.no_check_adapters,
        api_key=arguments.api_key,
        pid=arguments.pid,
    )
    _show(arguments, asyncio.run(measurement), table)


def _add_bench_images(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_images)
    _add_bench_flags(parser)
    parser.add_argument("--pictures", type=positive, default=5, metavar="N")
    parser.add_argument("--side", type=positive, default=1024, metavar="PIXELS")
    parser.add_argument("--adapter", metavar="NAME", help="also ask this adapter about each image")


def _bench_images(arguments: argparse.Namespace) -> None:
    from polyrank.bench.serving.images import measure, table

    measurement = measure(arguments.url, arguments.pictures, arguments.side, arguments.adapter, arguments.api_key)
    _show(arguments, asyncio.run(measurement), table)


def _add_bench_adapters(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_adapters)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--count", type=positive, default=16)
    parser.add_argument("--rank", type=positive, default=16)


def _bench_adapters(arguments: argparse.Namespace) -> None:
    from polyrank.bench.adapters import RandomAdapters

    adapters = RandomAdapters(arguments.model)
    for index in range(arguments.count):
        folder = arguments.folder / f"a{index}"
        adapters.write(folder, index, arguments.rank)
        print(f"{folder.name}={folder}")


def _add_bench_registry(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_registry)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--only", nargs="+", choices=("many", "start", "gaps", "activated"), help="default: all")
    parser.add_argument("--fraction", type=float, default=1.0, help="of every count and length, for a quick look")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _bench_registry(arguments: argparse.Namespace) -> None:
    from polyrank.bench.engine.in_process import table
    from polyrank.bench.engine.registry import measure

    _show(arguments, measure(arguments.model, arguments.only, arguments.fraction, arguments.repeats), table)


def _add_bench_tenants(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_tenants)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--seconds", type=float, default=40, help="of each run")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _bench_tenants(arguments: argparse.Namespace) -> None:
    from polyrank.bench.engine.in_process import table
    from polyrank.bench.engine.tenants import measure

    _show(arguments, measure(arguments.model, arguments.seconds, arguments.repeats), table)


def _add_bench_roofline(parser: argparse.ArgumentParser) -> None:
    _add_bench_host(parser)
    parser.set_defaults(run=_bench_roofline)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")


def _bench_roofline(arguments: argparse.Namespace) -> None:
    from polyrank.bench.kernels.roofline import measure, table

    config = EngineConfig.checked(arguments.model, {"dtype": arguments.dtype, "quantization": arguments.quantization})
    _show(arguments, measure(config, arguments.repeats, arguments.fraction), table)


def _add_bench_divergence(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_divergence)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("precisions", nargs="+", metavar="TYPE", help="such as bfloat16, w8a8, fp8, fp8-kv or int4")
    parser.add_argument("--output-tokens", type=positive, default=96, metavar="N", help="in each of 16 answers")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _bench_divergence(arguments: argparse.Namespace) -> None:
    from polyrank.bench.kernels.divergence import measure, table

    _show(arguments, measure(arguments.model, arguments.precisions, arguments.output_tokens), table)


def _add_bench_host(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_host)
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--fraction", type=float, default=1.0, help="of every count, for a quick look")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _bench_host(arguments: argparse.Namespace) -> None:
    from polyrank.bench.engine import front_end, host
    from polyrank.bench.engine.in_process import table

    sizes = arguments.repeats, arguments.fraction
    _show(arguments, host.measure(*sizes) | front_end.measure(*sizes), table)


def _add_bench_structured(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_structured)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--repeats", type=positive, default=15)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _bench_structured(arguments: argparse.Namespace) -> None:
    from polyrank.bench.engine.in_process import table
    from polyrank.bench.serving.structured import measure

    _show(arguments, measure(arguments.model, arguments.repeats, tokens=64), table)


def _add_bench_startup(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_startup)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--adapters", type=positive, default=16, metavar="N", help="to use before the last measurement")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _bench_startup(arguments: argparse.Namespace) -> None:
    from polyrank.bench.serving.startup import measure, table

    _show(arguments, measure(arguments.model, arguments.repeats, arguments.adapters), table)


def _add_bench_embeddings(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_embeddings)
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    add("--texts", type=positive, default=256)
    add("--adapters", type=positive, default=16)
    add("--rank", type=positive, default=16)
    add("--targets", nargs="+", default=[], metavar="MODULE", help="of the adapters (default: every linear layer)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="of both")
    add("--device", default="cpu")
    add("--repeats", type=positive, default=3)
    add("--json", type=Path, metavar="FILE", help="also write the figures here")


def _bench_embeddings(arguments: argparse.Namespace) -> None:
    from polyrank.bench.embeddings import Settings, measure, table

    settings = Settings(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Settings)})
    _show(arguments, measure(settings), table)


def _add_bench_neighbours(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_neighbours)
    parser.add_argument("--only", nargs="+", metavar="CASE", help="default: all")
    parser.add_argument("--seconds", type=float, default=2, help="the least for which a case is repeated")
    parser.add_argument("--engine-process", choices=("auto", "on", "off"), default="auto", help="the server's flag")
    parser.add_argument("--max-num-batched-tokens", type=positive, metavar="N", help="the server's flag")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _bench_neighbours(arguments: argparse.Namespace) -> None:
    from polyrank.bench.neighbours.measure import failures, measure, table
    from polyrank.bench.serving.client import BenchError

    flags = [f"--engine-process={arguments.engine_process}"]
    if arguments.max_num_batched_tokens:
        flags.append(f"--max-num-batched-tokens={arguments.max_num_batched_tokens}")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is ended too
    try:
        report = measure(arguments.only, arguments.seconds, flags)
    finally:
        signal.signal(signal.SIGTERM, previous)
    _show(arguments, report, table)
    if failed := failures(report):
        raise BenchError(f"These missed a target: {', '.join(failed)}")


def add_bench(parser: argparse.ArgumentParser) -> None:
    benches = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_bench_serve(benches.add_parser("serve", help="put streaming load on any OpenAI-style server"))
    _add_bench_roofline(benches.add_parser("roofline", help="measure the CPU's limits, and each kernel against them"))
    _add_bench_divergence(benches.add_parser("divergence", help="measure how far quantisation moves a model's output"))
    _add_bench_host(benches.add_parser("host", help="measure the host's time for a step, with a stub for the model"))
    _add_bench_startup(benches.add_parser("startup", help="measure the time to a first answer, and idle memory"))
    add_bench_gpu(benches.add_parser("gpu", help="check, tune and measure the GPU back end, on random weights"))
    add_bench_compare(benches.add_parser("compare", help="measure Polyrank and other servers in turn"))
    add_bench_report(benches.add_parser("report", help="print the tables of a comparison's results, and plot them"))
    add_bench_relay(benches.add_parser("relay", help="let another load client send the requests of `arrivals`"))
    _add_bench_images(benches.add_parser("pictures", help="time the first token for new and repeated images"))
    _add_bench_adapters(benches.add_parser("adapters", help="write seeded adapters, and print NAME=FOLDER for each"))
    _add_bench_registry(benches.add_parser("registry", help="measure thousands of adapters, in an engine of its own"))
    _add_bench_tenants(benches.add_parser("tenants", help="measure fairness between tenants, in an engine of its own"))
    _add_bench_neighbours(
        benches.add_parser("neighbours", help="measure what one tenant's worst requests cost another")
    )
    _add_bench_structured(benches.add_parser("structured", help="measure what schemas cost the rest of the batch"))
    _add_bench_embeddings(benches.add_parser("embeddings", help="compare embedding speed with sentence-transformers"))
    add_bench_replicas(benches.add_parser("replicas", help="compare routing policies on real replicas"), real=True)
    add_bench_replicas(benches.add_parser("capacity", help="simulate many replicas, from timed steps"), real=False)
