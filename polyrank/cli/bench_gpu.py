"""`polyrank bench gpu`."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from polyrank.cli.flags import positive


def add_bench_gpu(parser: argparse.ArgumentParser, show: Callable[..., None]) -> None:
    parser.set_defaults(run=partial(_bench_gpu, show))
    add = parser.add_argument
    add("--device", default="cuda", help="cuda or cuda:N")
    add("--tiny", action="store_true", help="run the same code at tiny sizes on the CPU, in Triton's interpreter")
    add("--seconds", type=positive, default=420, help="start nothing new after this long (default: 420)")
    add("--json", type=Path, metavar="FILE", help="also write the figures here")


def _bench_gpu(show: Callable[..., None], arguments: argparse.Namespace) -> None:
    if arguments.tiny:
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    from polyrank.bench.gpu import measure
    from polyrank.bench.gpu_plan import full_plan, tiny_plan
    from polyrank.bench.in_process import table

    show(arguments, measure(tiny_plan() if arguments.tiny else full_plan(arguments.device), arguments.seconds), table)
