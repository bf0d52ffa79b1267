"""`polyrank serve` as a Ray Serve application, for a Serve config file or KubeRay: `polyrank.cli.ray_service:build`."""

from typing import Any

from polyrank.cli import parse
from polyrank.cli.serve import cluster_settings, completed, keys_of
from polyrank.cluster.deploy import application
from polyrank.errors import ConfigError

_DECIDED_BY_RAY = "host", "port", "metrics_port", "ray_address"


def build(args: dict[str, Any]) -> Any:
    """Builds the application. `args` is `{"flags": [MODEL, ...]}`, with the words of a `polyrank serve` command."""
    if args.keys() != {"flags"} or not isinstance(args["flags"], list):
        raise ConfigError("The application's args must be `flags` alone: a list of the words after `polyrank serve`")
    arguments, tenants = completed(parse(["serve", *map(str, args["flags"])]), on_ray=True)
    if given := [name for name in _DECIDED_BY_RAY if getattr(arguments, name) != arguments.parser.get_default(name)]:
        raise ConfigError(f"--{given[0].replace('_', '-')} has no meaning here, where Ray Serve has the ports")
    _, loopback_only = keys_of(arguments, tenants)
    if loopback_only:
        raise ConfigError("Ray's proxy listens beyond loopback. Set POLYRANK_ADMIN_KEY, or --allow-unauthenticated")
    return application(cluster_settings(arguments, tenants))
