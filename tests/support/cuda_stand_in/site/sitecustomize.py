"""Python imports this at start-up, so every process of a command that runs with `--values` computes them."""

import gc
import os
import sys

_WITHOUT_TORCH = "gpu_kit.py", "multiprocessing.resource_tracker"  # programs that only look after other processes

if os.environ.get("CUDA_STAND_IN_VALUES") and not any(name in " ".join(sys.orig_argv[:4]) for name in _WITHOUT_TORCH):
    gc.set_threshold(20_000)  # as the command does, before the long imports

    from tests.support.cuda_stand_in import values

    values.install()
