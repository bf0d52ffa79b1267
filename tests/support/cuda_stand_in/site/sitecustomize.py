"""Python imports this at start-up, so every process of a command that runs with `--values` computes them."""

import os

if os.environ.get("CUDA_STAND_IN_VALUES"):
    from tests.support.cuda_stand_in import values

    values.install()
