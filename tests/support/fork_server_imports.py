"""What the fork server imports before it forks."""

import gc
import os

gc.disable()
os.environ["TQDM_DISABLE"] = "1"

# An engine imports these as it starts, which takes seconds.
import alembic.command  # noqa: E402, F401
from transformers import AutoProcessor, Idefics3Model, Idefics3Processor, LlamaConfig  # noqa: E402, F401

# These are the programs of the forked processes. Each would spend a second on importing the package.
import polyrank.core.distributed.worker_main  # noqa: E402
import polyrank.core.engine  # noqa: E402
import polyrank.core.engine_core.process_main  # noqa: E402, F401
from tests.support.interpreter import set_up_the_interpreter  # noqa: E402

set_up_the_interpreter()
gc.freeze()
gc.set_threshold(20_000)
gc.enable()
