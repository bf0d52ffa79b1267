"""Makes results right on the stand-in, by repeating the device's work on the CPU over the same bytes.

A torch operation first runs on the stand-in, where torch checks it and allocates its results. Triton kernels run in the
interpreter. During a capture this work is only recorded, with fixed addresses, and each replay does it.
"""

import ctypes
import threading

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

from tests.support.cuda_stand_in.counts import library
from tests.support.interpreter import set_up_the_interpreter, teach_the_interpreter_bfloat16

CPU = torch.device("cpu")
aten = torch.ops.aten
_WITHOUT_VALUES = ("empty", "record_stream", "pin", "set_", "resize_", "detach", "_unsafe_view", "_has_compatible")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SIZED_BY_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

library.stand_in_host_address.restype = ctypes.c_void_p


class _ThreadState(threading.local):
    recorded = None  # the work of the graph that is being captured
    in_operation = False


_thread = _ThreadState()


def _is_on_device(value):
    if isinstance(value, torch.Tensor):
        return value.is_cuda
    return isinstance(value, torch.device) and value.type == "cuda"


def _on_host(value):
    """A CPU tensor over a device tensor's bytes. Like an address in a real graph, it does not keep them allocated."""
    if not _is_on_device(value):
        return value
    if isinstance(value, torch.device):
        return CPU
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    address = library.stand_in_host_address(ctypes.c_void_p(storage.data_ptr()))
    shadow = torch._C._construct_storage_from_data_pointer(address, CPU, storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(shadow, value.storage_offset(), value.shape, value.stride())


def _do_or_record(work):
    if _thread.recorded is None:
        work()
    else:
        _thread.recorded.append(work)


def _flash_attention(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    """Its causal mask ends at the last key."""
    queries = query.shape[2]
    keys = key.shape[2]
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) if is_causal else None
    return [functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)]


def _efficient_attention(query, key, value, bias, with_log_sum_exp, dropout_p=0.0, is_causal=False, *, scale=None):
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
    return [functional.scaled_dot_product_attention(query, key, value, bias, **options)]


def _softmax_to_float(operation):
    return lambda values, dimension, to_float: operation(values.float() if to_float else values, dimension, False)


# Operations that the CPU lacks, or has with fewer options.
_CPU_VERSIONS = {
    aten._scaled_dot_product_flash_attention.default: _flash_attention,
    aten._scaled_dot_product_efficient_attention.default: _efficient_attention,
    aten._log_softmax.default: _softmax_to_float(aten._log_softmax.default),
    aten._softmax.default: _softmax_to_float(aten._softmax.default),
}


def _runs_only_on_the_cpu(operation, args):
    """The size of its result depends on values that the stand-in does not compute, or it needs cuDNN."""
    name = operation.name()
    if name.startswith(("aten::index.", "aten::index_put")):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool(_SIZED_BY_VALUES & set(operation.tags)) or "convolution" in name or "repeat_interleave" in name


def _run_only_on_the_cpu(operation, args, kwargs):
    device = next(value.device for value in tree_leaves(args) if _is_on_device(value))
    torch.cuda.current_stream(device).synchronize()  # as a GPU would, which a capture refuses

    def on_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        uploaded = torch.empty_like(value, device=device)
        _on_host(uploaded).copy_(value)
        return uploaded

    result = operation(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
    return args[0] if operation._schema.is_mutable else tree_map(on_device, result)


class _RepeatOnCpu(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.is_view and operation.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # inference mode hands on `to` and `reshape` whole, and they may copy
                return operation.decompose(*args, **kwargs)
        has_values = not operation.is_view and not any(word in operation.name() for word in _WITHOUT_VALUES)
        if not has_values or not any(map(_is_on_device, tree_leaves((args, kwargs)))):
            return operation(*args, **kwargs)
        if _runs_only_on_the_cpu(operation, args):
            return _run_only_on_the_cpu(operation, args, kwargs)
        _thread.in_operation = True
        try:
            result = operation(*args, **kwargs)
        finally:
            _thread.in_operation = False
        host_args = tree_map(_on_host, args)
        host_kwargs = tree_map(_on_host, kwargs)
        if generator := kwargs.get("generator"):  # a device's generator cannot draw on the CPU
            host_kwargs["generator"] = torch.Generator().manual_seed(generator.initial_seed() + generator.get_offset())
        outputs = [] if operation._schema.is_mutable else [_on_host(value) for value in tree_leaves(result)]

        def repeat():
            computed = _CPU_VERSIONS.get(operation, operation)(*host_args, **host_kwargs)
            for output, values in zip(outputs, tree_leaves(computed), strict=False):
                if isinstance(output, torch.Tensor) and output.numel():
                    output.copy_(values.view_as(output))

        _do_or_record(repeat)
        return result


def _repeat_on_every_thread():
    """Dispatch modes belong to a thread."""
    start = threading.Thread._bootstrap_inner

    def start_with_mode(thread):
        torch._C._push_on_torch_dispatch_stack(_RepeatOnCpu())
        start(thread)

    threading.Thread._bootstrap_inner = start_with_mode
    _RepeatOnCpu().__enter__()


def _interpret_over_host_bytes():
    interpret = InterpretedFunction.run

    def run(kernel, *args, **kwargs):
        if _thread.in_operation:  # torch has written it in Triton, and it is repeated on the CPU as a whole
            return
        assert all(value.is_cuda for value in args if isinstance(value, torch.Tensor)), "An argument is on the host"
        with _disable_current_modes():
            host_args = [_on_host(value) for value in args]
            _do_or_record(lambda: interpret(kernel, *host_args, **kwargs))

    InterpretedFunction.run = run
    teach_the_interpreter_bfloat16(setattr)
    set_up_the_interpreter()


def _record_graphs():
    graph_class = torch.cuda.CUDAGraph
    begin = graph_class.capture_begin
    end = graph_class.capture_end
    launch = graph_class.replay

    def capture_begin(graph, *args, **kwargs):
        begin(graph, *args, **kwargs)
        graph.work = []
        _thread.recorded = graph.work

    def capture_end(graph):
        _thread.recorded = None
        end(graph)

    def replay(graph):
        launch(graph)
        with _disable_current_modes():
            for work in graph.work:
                work()

    graph_class.capture_begin = capture_begin
    graph_class.capture_end = capture_end
    graph_class.replay = replay


def install():
    _interpret_over_host_bytes()
    _record_graphs()
    _repeat_on_every_thread()
