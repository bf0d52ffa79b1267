"""Runs the functions of scenarios.py in a process of their own, since the stand-in must be loaded before torch."""

import contextlib
import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from tests.support.cuda_stand_in.build import environment


def _use_empty_kernels():
    from tests.support.cuda_stand_in import empty_kernels

    empty_kernels.install()


def _run_scenario(name, *arguments):
    from tests.support.cuda_stand_in import scenarios

    return getattr(scenarios, name)(*arguments)


@contextlib.contextmanager
def stand_in_process(library, values):
    """Gives a function that takes a scenario's name and arguments, and returns its result."""
    variables = environment(library, values) | {"TRITON_CACHE_DIR": str(library.parent / "triton")}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, variables, clear=True):
            pool.submit(gc.set_threshold, 20_000).result()  # as the command does, before the long imports
        if not values:
            pool.submit(_use_empty_kernels).result()
        yield lambda *call: pool.submit(_run_scenario, *call).result()
