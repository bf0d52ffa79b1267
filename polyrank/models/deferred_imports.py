"""Keeps transformers from doing slow work at a start that reading a config does not need.

Some config classes, Llama's among them, take one small function, `interval`, from a module of validators. That module
imports torchvision, torch's compiler, Triton and SymPy, which takes as long as importing torch itself, and 170 MB.

transformers also reads the source of all its models to list their names, and does so twice.
"""

import importlib
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from huggingface_hub.dataclasses import as_validated_field
from transformers.utils import import_utils

VALIDATORS = "transformers.utils.type_validators"


class _DeferredValidators(ModuleType):
    """Stands in for the module of validators. It has a closed `interval`, and imports the module for anything else."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # the import system asks whether this is a package
            raise AttributeError(name)
        return getattr(self._import(), name)

    def interval(self, **bounds: Any) -> Any:
        """Makes a config field whose value must be from `min` to `max`."""
        if bounds.keys() - {"min", "max"}:
            return self._import().interval(**bounds)
        lowest = bounds.get("min", -math.inf)
        highest = bounds.get("max", math.inf)

        def check(value: float) -> None:
            if not lowest <= value <= highest:
                raise ValueError(f"{value} is not between {lowest} and {highest}")

        return as_validated_field(check)

    def withdraw(self) -> None:
        if sys.modules.get(VALIDATORS) is self:
            del sys.modules[VALIDATORS]

    def _import(self) -> ModuleType:
        self.withdraw()
        return importlib.import_module(VALIDATORS)


@contextmanager
def deferring_validators() -> Iterator[None]:
    """In this block, transformers' validators are imported only if a config class needs more than `interval`."""
    deferred = _DeferredValidators(VALIDATORS)
    sys.modules.setdefault(VALIDATORS, deferred)
    try:
        yield
    finally:
        deferred.withdraw()


def import_models_package() -> None:
    """Imports `transformers.models` with the list of names that importing `transformers` has made.

    transformers caches that list by path. But it asks first by the folder, and then by the folder's `__init__.py`.
    """
    list_names = import_utils.define_import_structure

    def list_names_by_folder(path: str, *arguments: Any, **keywords: Any) -> Any:
        is_package = Path(path).name == "__init__.py"
        return list_names(Path(path).parent if is_package else path, *arguments, **keywords)

    import_utils.define_import_structure = list_names_by_folder
    try:
        importlib.import_module("transformers.models")
    finally:
        import_utils.define_import_structure = list_names
