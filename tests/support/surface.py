"""Lists what the package offers to programs: Python names with their arguments, flags, routes, fields and metrics.

After a release, write the new list with:  python -m tests.support.surface > tests/released_surface.json
"""

import argparse
import importlib
import inspect
import json
import tempfile
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from polyrank import Engine
from polyrank.cli import build_parser
from tests.support import tiny
from tests.support.serving import serving

# All that these modules define without an underscore is public.
MODULES = """
    errors demo cli.ray_service core.config core.engine core.precompute core.request core.results
    layers.block models.dialect models.encoder models.family models.layer_loader models.rounding
    multimodal.audio multimodal.image multimodal.item multimodal.modality
""".split()
# What a program builds and passes in, or calls.
NAMES = """
    cli:main kernels.cpu:usable_instruction_sets core.lookup:Speculation layers.workspace:Buffer lora.changes:Changes
    lora.changes:Update structure.options:StructuredOutputs tenants.settings:TenantSettings
""".split()
# What a program only receives, so that the constructors are not public.
RETURNED = """
    core.generation:Generation core.step:Token core.text:Codec fairness:Hits kernels.interface:Quantised
    layers.workspace:Workspace lora.registration:Registration models.weights:Weights structure.reader:ToolCall
    tenants.directory:Directory tenants.settings:Tenant
""".split()


def _arguments(function):
    """Names in order, with `*` before those that take no position and `=` after those that may be left out."""
    names = []
    for parameter in inspect.signature(function).parameters.values():
        positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        optional = variadic or parameter.default is not parameter.empty
        names.append("*" * (not positional) + parameter.name + "=" * optional)
    return " ".join(names)


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("polyrank")


def _describe(path, value, constructed=True):
    if not inspect.isclass(value):
        return {path: _arguments(value) if inspect.isfunction(value) else None}
    has_constructor = constructed and not issubclass(value, Exception)
    found = {path: _arguments(value) if has_constructor and not hasattr(value, "__members__") else None}
    for owner in filter(_is_ours, value.__mro__):
        for name in {*vars(owner), *inspect.get_annotations(owner)}:
            if not name.startswith("_") and not (issubclass(value, BaseModel) and hasattr(BaseModel, name)):
                found |= _describe(f"{path}.{name}", getattr(value, name, None), constructed=False)
    return found


def _python_names():
    package = importlib.import_module("polyrank")
    found = {f"polyrank:{name}": None for name in package.__all__}
    for name in MODULES:
        module = importlib.import_module(f"polyrank.{name}")
        source = Path(module.__file__).read_text()
        for key, value in vars(module).items():
            defined_here = getattr(value, "__module__", None) == module.__name__ or f"\n{key} = " in source
            is_constant = key.isupper() and f"\n{key}: " in source
            if (defined_here or is_constant) and not key.startswith("_") and key != "logger":
                found |= _describe(f"polyrank.{name}:{key}", value)
    for path in NAMES + RETURNED:
        module, name = path.split(":")
        value = getattr(importlib.import_module(f"polyrank.{module}"), name)
        found |= _describe(f"polyrank.{path}", value, constructed=path in NAMES)
    return found


def _flags(parser):
    found = [parser.prog]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found += [flag for command in action.choices.values() for flag in _flags(command)]
        else:
            found += [f"{parser.prog} {name}" for name in action.option_strings or [action.dest.upper()]]
    return found


def _served(model):
    with Engine(model, served_model_name="base", kv_cache_memory_bytes=1 << 20) as engine, serving(engine) as http:
        http.post("/v1/completions", json={"model": "base", "prompt": [1], "ignore_eos": True}).raise_for_status()
        document = http.get("/openapi.json").json()
        families = list(text_string_to_metric_families(http.get("/metrics").text))
        found = [f"Engine().{name}" for name in vars(engine) if not name.startswith("_")]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            found.append(f"{method.upper()} {path}")
            found += [f"{method.upper()} {path} ?{each['name']}" for each in operation.get("parameters", ())]
    for name, schema in document["components"]["schemas"].items():
        found += [f"field {name}.{field}" for field in schema.get("properties", ())]
    for family in families:
        if family.name.startswith(("polyrank", "vllm")):
            found.append(f"metric {family.name}")
            found += [f"metric {family.name} {label}" for sample in family.samples for label in sample.labels]
    return found


def surface(model):
    """A callable's entry holds its arguments. All the others hold None."""
    return _python_names() | dict.fromkeys(_flags(build_parser()) + _served(model))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(surface(tiny.text_model(Path(folder), "llama")), indent=0, sort_keys=True))
