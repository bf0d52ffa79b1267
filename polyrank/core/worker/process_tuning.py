"""Settings of the whole process, for one that exists to serve."""

import gc
import sys

from polyrank.core.worker import host_limits


def tune_interpreter() -> None:
    """Tunes garbage collection and thread switching for a process that exists to serve.

    Call it once the engine is up; it changes settings of the whole process.
    """
    gc.freeze()  # a full collection would otherwise walk all of torch and transformers, stalling every stream
    gc.set_threshold(20_000)  # a large batch would set a collection off at every few steps, with nothing to collect
    sys.setswitchinterval(0.0003)  # a step takes the GIL several times, and would wait 5 ms each time for a busy thread


def tune_process(allocates_in_steps: bool, kernels: str) -> None:
    """Tunes the interpreter and the allocator, once the model has loaded."""
    tune_interpreter()
    host_limits.return_freed_memory()
    if allocates_in_steps and kernels.startswith("cpu"):
        host_limits.keep_freed_memory()
