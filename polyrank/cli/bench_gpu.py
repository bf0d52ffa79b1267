"""`polyrank bench gpu`."""

import argparse
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from polyrank.cli.flags import positive
from polyrank.errors import ConfigError, PolyrankError

STAGES = "check", "tune", "figures"


def add_bench_gpu(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_gpu)
    add = parser.add_argument
    add("--stage", choices=STAGES, default="figures", help="default: figures")
    add("--only", nargs="+", metavar="TEXT", help="run only the parts whose names contain one of these")
    add("--device", default="cuda", help="cuda or cuda:N")
    add("--seconds", type=positive, default=420, help="start nothing new after this long (default: 420)")
    add("--json", type=Path, metavar="FILE", help="also write the figures here, after each part")
    add("--tiles-dir", type=Path, default=Path("tuned"), metavar="FOLDER", help="for tune's table (default: tuned)")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--tiny", action="store_true", help="rehearse at tiny sizes on the CPU, in Triton's interpreter")
    sizes.add_argument("--small", action="store_true", help="rehearse at those sizes on the GPU")


def _bench_gpu(arguments: argparse.Namespace) -> None:
    if arguments.tiny:
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    import rich

    from polyrank.bench.engine.in_process import table
    from polyrank.bench.gpu import plan as plans
    from polyrank.bench.gpu import stages
    from polyrank.bench.gpu.parts import run_parts

    plan = plans.tiny_plan() if arguments.tiny else plans.gpu_plan(arguments.device, arguments.small)
    parts = list(stages.STAGES[arguments.stage](dataclasses.replace(plan, tiles_folder=arguments.tiles_dir)))
    for text in arguments.only or ():
        if not any(text in part.name for part in parts):
            raise ConfigError(f"No part has {text!r} in its name. They are: {', '.join(part.name for part in parts)}")
    if arguments.only:
        parts = [part for part in parts if any(text in part.name for text in arguments.only)]

    def save(report: dict[str, Any]) -> None:
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")

    report = run_parts(parts, arguments.seconds, save)
    failures = report.pop("failures", {})
    rich.print(table(report))
    if failures:
        causes = (f"{name}: {text.splitlines()[0][:300]}" for name, text in failures.items())
        raise PolyrankError(f"{len(failures)} of {len(parts)} parts failed:\n" + "\n".join(causes))
