"""Repairs to Triton's interpreter."""

import dataclasses
import importlib.util
import os

import numpy as np
import torch


def teach_the_interpreter_bfloat16(patch):
    """It keeps bfloat16 as 16-bit integers, multiplies those, and truncates where a GPU rounds.

    `patch` is `setattr`, or pytest's `monkeypatch.setattr`.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot
    truncate = InterpreterBuilder.create_fp_trunc

    def dequantised(handle):
        if handle.data.dtype != np.uint16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def widening_dot(builder, left, right, *rest):
        return dot(builder, dequantised(left), dequantised(right), *rest)

    def rounding(builder, source, kind):
        if kind.scalar != tl.bfloat16:
            return truncate(builder, source, kind)
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    patch(InterpreterBuilder, "create_dot", widening_dot)
    patch(InterpreterBuilder, "create_fp_trunc", rounding)


def _allow_loaded_loop_bounds():
    """Triton 3.6 turns a loop's bound into an integer in a way that NumPy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too


def _speed_up():
    """Takes out work that changes no result. It is for a process that only ever interprets."""
    from triton.runtime import interpreter

    # It would compute each integer operation again in 64 bits, for an assertion that is dropped unless debugging.
    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It would patch all of `triton.language` at every launch, and again at every call within a kernel.
    patch_language = interpreter._patch_lang
    patched_modules = set()

    def patch_once(function):
        if function.__module__ not in patched_modules:
            patch_language(function)
            patched_modules.add(function.__module__)
        return interpreter._LangPatchScope()  # with nothing to restore

    interpreter._patch_lang = patch_once

    # It would build its table of types at every look-up.
    find_numpy_type = interpreter._get_np_dtype
    numpy_types = {}

    def cached_numpy_type(triton_type):
        name = triton_type.scalar.name
        if name not in numpy_types:
            numpy_types[name] = find_numpy_type(triton_type)
        return numpy_types[name]

    interpreter._get_np_dtype = cached_numpy_type


def set_up_the_interpreter():
    """For the whole process, if it has Triton and has asked for the interpreter."""
    if os.environ.get("TRITON_INTERPRET") and importlib.util.find_spec("triton"):
        _allow_loaded_loop_bounds()
        _speed_up()
