"""Runs the functions of scenarios.py in a process of their own, since the stand-in must be loaded before torch."""

import contextlib
import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from tests.support.cuda_stand_in.build import environment

# The machine code never runs.
_UNOPTIMISED = {"DISABLE_PTXAS_OPT": "1", "DISABLE_LLVM_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}


def _run_scenario(name, *arguments):
    gc.set_threshold(20_000)  # as the command does, before the long imports
    from tests.support.cuda_stand_in import scenarios

    return getattr(scenarios, name)(*arguments)


@contextlib.contextmanager
def stand_in_process(library, values):
    """Gives a function that takes a scenario's name and arguments, and returns its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment(library, values) | _UNOPTIMISED, clear=True):
            pool.submit(int).result()
        yield lambda *call: pool.submit(_run_scenario, *call).result()
