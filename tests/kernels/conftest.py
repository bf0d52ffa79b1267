import pytest
import torch

from tests.kernels.test_kernels import BACK_ENDS, back_end, with_types
from tests.support.interpreter import teach_the_interpreter_bfloat16

TUNED = with_types(name for name in BACK_ENDS if name != "reference")
if not torch.cuda.is_available():  # the interpreter is slow, and float16 has the same tiles as bfloat16
    TUNED = [pair for pair in TUNED if pair != ("triton", "float16")]


@pytest.fixture(params=TUNED, ids="-".join)
def tuned(request, monkeypatch):
    """Each back end that is compared with the torch bodies."""
    return back_end(*request.param, monkeypatch)


@pytest.fixture
def triton(monkeypatch):
    """Makes Triton kernels that keep their launches' `grids` and `outputs`, by name."""

    from polyrank.kernels.triton import TritonKernels
    from tests.support.capture import RecordingKernels

    def triton(dtype, **settings):
        torch.manual_seed(0)
        if torch.cuda.is_available():
            kernels = TritonKernels(torch.device("cuda"), dtype)
        else:
            kernels = RecordingKernels(torch.device("cpu"), dtype)
            if dtype == torch.bfloat16:
                teach_the_interpreter_bfloat16(monkeypatch.setattr)
        launch = kernels.launch
        kernels.grids = {}
        kernels.outputs = {}

        def noting(kernel, grid, *arguments, **constants):
            kernels.grids.setdefault(kernel.__name__, []).append(grid)
            kernels.outputs.setdefault(kernel.__name__, []).append(arguments[0])
            launch(kernel, grid, *arguments, **constants)

        for name, value in (settings | {"launch": noting}).items():
            monkeypatch.setattr(kernels, name, value)
        return kernels

    return triton
