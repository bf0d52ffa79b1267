"""`polyrank bench replicas` and `polyrank bench capacity`."""

import argparse
import dataclasses
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polyrank.bench.cluster.zipf import Fleet
from polyrank.cli.flags import count, positive
from polyrank.core.config import EngineConfig
from polyrank.errors import ConfigError

REAL = Fleet(replicas=2, adapters=128, held=16, held_on_host=16, kv_tokens=2048, users=8, warm_up=100, requests=500)
LARGE = Fleet(
    replicas=100,
    adapters=100_000,
    held=256,
    held_on_host=1024,
    kv_tokens=32768,
    users=1600,
    warm_up=200_000,
    requests=100_000,
)
_ROUTINGS = "round-robin", "affinity"
_HELP = {
    "held": "adapters that fit on a replica's device",
    "held_on_host": "and in its host memory",
    "kv_tokens": "size of a replica's KV pool",
    "users": "each sends a request as soon as its last one has ended",
    "warm_up": "requests before those that count",
    "exponent": "of the adapters' Zipf distribution",
    "prefix_tokens": "with which all of an adapter's prompts start",
    "own_tokens": "that follow them",
}


def add_bench_replicas(parser: argparse.ArgumentParser, real: bool) -> None:
    parser.set_defaults(run=_bench, real=real, costs=None, dtype="float32")
    add = parser.add_argument
    add("model", metavar="MODEL", nargs=None if real else "?", help="whose steps are timed on this machine")
    for name, default in vars(REAL if real else LARGE).items():
        kind: Callable[[str], float]
        if name == "exponent":
            kind = float
        elif name in ("seed", "warm_up", "prefix_tokens"):
            kind = count
        else:
            kind = positive
        add(
            f"--{name.replace('_', '-')}",
            type=kind,
            default=default,
            help=f"{_HELP.get(name, '')} (default: {default})",
        )
    add("--rank", type=positive, default=8, help="of the adapters, which act on all the decoder's linear layers")
    add("--replica-cpus", type=positive, default=1, metavar="N")
    add("--json", type=Path, metavar="FILE", help="also write the figures and the step costs here")
    if not real:
        add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto")
        add("--costs", type=Path, metavar="FILE", help="in place of MODEL: take the step costs of an earlier --json")


def _bench(arguments: argparse.Namespace) -> None:
    import rich
    import torch
    from pydantic import TypeAdapter

    from polyrank.bench.cluster import replicas, step_costs
    from polyrank.bench.cluster.simulator import simulate

    fleet = Fleet(**{name: getattr(arguments, name) for name in vars(REAL)})
    if bool(arguments.model) == bool(arguments.costs):
        raise ConfigError("Give either MODEL or --costs")
    if fleet.requests < 2 or not 0 <= fleet.exponent <= 10 or (arguments.real and fleet.replicas < 2):
        raise ConfigError("This needs at least 2 requests and 2 real replicas, and an exponent from 0 to 10")
    if arguments.costs:
        try:
            costs = TypeAdapter(step_costs.StepCosts).validate_python(json.loads(arguments.costs.read_bytes())["costs"])
        except (ValueError, LookupError, TypeError) as error:
            raise ConfigError(f"{arguments.costs} is not the --json of an earlier run") from error
    else:
        torch.set_num_threads(arguments.replica_cpus)
        costs = step_costs.measure(
            EngineConfig.checked(arguments.model, {"dtype": arguments.dtype}), fleet, arguments.rank
        )
    report: dict[str, Any] = {"fleet": dataclasses.asdict(fleet), "costs": dataclasses.asdict(costs)}
    report["simulated"] = {routing: simulate(fleet, costs, routing) for routing in _ROUTINGS}
    if arguments.real:
        log = Path(tempfile.mkdtemp(prefix="polyrank-"), "server.log")
        report["measured"] = replicas.measure(
            arguments.model, fleet, arguments.rank, arguments.replica_cpus, _ROUTINGS, log
        )
    rich.print(replicas.table(report))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
