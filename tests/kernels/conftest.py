import pytest
import torch

from tests.kernels.test_kernels import BACK_ENDS, back_end, with_types

TUNED = with_types(name for name in BACK_ENDS if name != "reference")
if not torch.cuda.is_available():  # the interpreter is slow, and float16 has the same tiles as bfloat16
    TUNED = [pair for pair in TUNED if pair != ("triton", "float16")]


@pytest.fixture(params=TUNED, ids="-".join)
def tuned(request, monkeypatch):
    """Each back end that is compared with the torch bodies."""
    return back_end(*request.param, monkeypatch)
