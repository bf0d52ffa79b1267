"""A CUDA graph without a GPU: record every operation with its arguments frozen, and replay only that.

Recording refuses whatever a real capture would refuse or silently freeze: reading a tensor's values on the host, and
making a tensor from host data.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from polyrank.kernels.triton import TritonKernels

_HOST_TRAFFIC = {"tolist", "item", "numpy", "__array__", "cpu", "tensor", "as_tensor", "new_tensor"}
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class UnsafeToCapture(Exception):
    pass


class _NoHostTraffic(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in _HOST_TRAFFIC:
            raise UnsafeToCapture(function.__name__)
        return function(*args, **kwargs or {})


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        masked = "index_put" in op.name() and any(each is not None and each.dtype == torch.bool for each in args[1])
        if masked or _VALUE_DEPENDENT & set(op.tags) or "lift_fresh" in op.name():
            raise UnsafeToCapture(op.name())
        recorded = op(*args, **kwargs)

        def replay():
            for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        if "empty" in op.name():  # graphs share their scratch memory, so it may hold anything at a replay
            poison = torch.nan if recorded.is_floating_point() else min(1 << 30, torch.iinfo(recorded.dtype).max)
            self.calls.append(lambda: recorded.fill_(poison))
        else:
            self.calls.append(replay)
        return recorded


class RecordingKernels(TritonKernels):
    _tape = None

    def launch(self, kernel, grid, *arguments, **constants):
        def run():
            TritonKernels.launch(self, kernel, grid, *arguments, **constants)

        if self._tape is None:
            return run()
        assert all(type(value) in (int, float) for value in (*grid, *constants.values()))
        return self._tape.calls.append(run)  # as in a real capture, the kernel does not run now

    def record(self, calls):
        try:
            with _NoHostTraffic(), _Tape() as self._tape:
                calls()
            recorded = self._tape.calls
        finally:
            self._tape = None
        return lambda: [call() for call in recorded]
