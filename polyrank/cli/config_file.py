"""`--config FILE`: YAML or JSON with the flags of `polyrank serve`, as for vLLM, and with `tenants`."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from polyrank.core.config import EngineConfig
from polyrank.errors import ConfigError, RequestError, describe
from polyrank.tenants.settings import ConfiguredTenant, check_id


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """Reads keys as the text that was written, and refuses a repeated one.

        Otherwise a second tenant of the same name would silently replace the first.
        """
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def _flags(name: str, value: Any) -> list[str]:
    flag = name.replace("_", "-")
    if value is None:
        raise ConfigError(f"{name} has no value")
    if isinstance(value, bool) and flag == "engine-process":  # YAML reads on and off as booleans
        return [f"--{flag}={'on' if value else 'off'}"]
    if isinstance(value, bool):
        if value:
            return [f"--{flag}"]
        # Only the engine's switches have a --no- form.
        return [f"--no-{flag}"] if name.replace("-", "_") in EngineConfig.model_fields else []
    if isinstance(value, list):
        items = [json.dumps(item) if isinstance(item, dict) else str(item) for item in value]
        return [f"--{flag}", *items] if items else []
    return [f"--{flag}={json.dumps(value, default=str) if isinstance(value, dict) else value}"]


def read_config(path: Path) -> tuple[str | None, list[str], dict[str, ConfiguredTenant]]:
    """Returns the file's model, its other settings as command-line flags, and its tenants."""
    try:
        with path.open("rb") as file:  # as a stream, so that an error quotes no line, which might hold a key
            fields = yaml.load(file, _Loader)
        if not isinstance(fields, dict):
            raise ConfigError("it must map the names of flags to their values")
        given = fields.pop("tenants", None) or {}
        if isinstance(given, dict):
            given = {name: settings or {} for name, settings in given.items()}
        tenants = TypeAdapter(dict[str, ConfiguredTenant]).validate_python(given)
        for tenant in tenants:
            check_id(tenant)
        model = fields.pop("model", None)
        return model and str(model), [flag for name, value in fields.items() for flag in _flags(name, value)], tenants
    except ValidationError as error:
        raise ConfigError(f"{path}: tenants: {describe(error)[0]}") from error
    except (OSError, yaml.YAMLError, ConfigError, RequestError) as error:
        raise ConfigError(f"{path}: {error}") from error
