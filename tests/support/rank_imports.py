"""What the fork server of forked_ranks.py imports before it forks."""

import gc
import os

os.environ["TQDM_DISABLE"] = "1"

import polyrank.core.distributed.worker_main  # noqa: F401
from tests.support.interpreter import set_up_the_interpreter

set_up_the_interpreter()
gc.freeze()
