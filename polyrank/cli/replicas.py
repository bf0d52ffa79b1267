"""The flags of `polyrank serve` for replicas, and what Ray must find in the environment."""

import argparse
import importlib.util
import os
import secrets

from polyrank.cli.flags import json_value, positive
from polyrank.errors import ConfigError

_NEED_REPLICAS = "autoscaling_config", "replica_cpus", "routing"


def add_replica_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("replicas, which need polyrank[ray]").add_argument
    add("--replicas", type=positive, default=1, metavar="N", help="copies of the model behind the one port")
    add("--max-replicas", type=positive, metavar="N", help="add replicas up to this number while requests queue")
    add("--autoscaling-config", type=json_value, metavar="JSON", help="fields of Ray Serve's AutoscalingConfig")
    add("--ray-address", metavar="ADDRESS", help="of a running Ray cluster, or auto (default: start one on this host)")
    add("--replica-cpus", type=positive, metavar="N", help="cores for each replica")
    add("--routing", choices=("affinity", "round-robin"), help="how a replica is chosen (default: affinity)")


def wants_ray(arguments: argparse.Namespace) -> bool:
    return bool(arguments.replicas > 1 or arguments.max_replicas or arguments.ray_address)


def check_replica_flags(arguments: argparse.Namespace, on_ray: bool) -> None:
    given = [name for name in _NEED_REPLICAS if getattr(arguments, name) is not None]
    if given and not on_ray:
        raise ConfigError(f"--{given[0].replace('_', '-')} needs --replicas above 1, --max-replicas or --ray-address")
    if arguments.autoscaling_config is not None and not (
        arguments.max_replicas and isinstance(arguments.autoscaling_config, dict)
    ):
        raise ConfigError("--autoscaling-config is a JSON object, and needs --max-replicas")
    if (arguments.max_replicas or arguments.replicas) < arguments.replicas:
        raise ConfigError("--max-replicas is below --replicas")
    if on_ray and not importlib.util.find_spec("ray"):
        raise ConfigError("Replicas need Ray Serve: install polyrank[ray]")


def prepare_for_ray(own_cluster: bool) -> None:
    """Sets Ray's environment variables, which must happen before Ray is imported.

    A cluster that Polyrank starts itself listens on loopback only, and requires a token from its callers.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    if own_cluster:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # whatever its name, it acts on Linux too
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
