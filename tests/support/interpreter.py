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


def _cache_types():
    """Most of an operation's time goes on deriving the same types and shapes again. None of them is ever changed."""
    from triton.language import core

    init_block_type = core.block_type.__init__
    block_types = {}

    def cached_block_type(block_type, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in block_types:
            init_block_type(block_type, element_ty, shape)
            block_types[key] = dict(vars(block_type))
        vars(block_type).update(block_types[key])

    init_tensor = core.tensor.__init__
    tensors = {}

    def cached_tensor(tensor, handle, type):
        if type.name not in tensors:  # a block's name has its shape too
            init_tensor(tensor, None, type)
            tensors[type.name] = dict(vars(tensor))
        vars(tensor).update(tensors[type.name], handle=handle)

    def cached_by_name(to_ir):
        results = {}

        def cached_to_ir(type, builder):
            if type.name not in results:
                results[type.name] = to_ir(type, builder)
            return results[type.name]

        return cached_to_ir

    equals = core.dtype.__eq__
    core.dtype.__eq__ = lambda type, other: type is other or equals(type, other)
    core.block_type.__init__ = cached_block_type
    core.tensor.__init__ = cached_tensor
    core.dtype.to_ir = cached_by_name(core.dtype.to_ir)
    core.block_type.to_ir = cached_by_name(core.block_type.to_ir)


def _cache_operand_checks():
    """A binary operation checks and converts its operands. How it does so depends only on their types, or constants."""
    from triton.language import core
    from triton.runtime import interpreter

    check = interpreter.TritonSemantic.binary_op_type_checking_impl
    first_results = {}

    def kind(operand):
        return operand.type.name if isinstance(operand, core.tensor) else (type(operand), operand)

    def convert(semantic, operand, like):
        if not isinstance(operand, core.tensor):
            return like
        if operand.dtype.name != like.dtype.name:
            operand = semantic.cast(operand, like.dtype)
        if operand.type.name == like.type.name:
            return operand
        values = np.empty(like.handle.data.shape, like.handle.data.dtype)
        values[...] = operand.handle.data
        return core.tensor(interpreter.TensorHandle(values, like.handle.dtype), like.type)

    def cached_check(semantic, left, right, *flags, **named_flags):
        key = kind(left), kind(right), flags, *named_flags.items()
        if key not in first_results:
            first_results[key] = check(semantic, left, right, *flags, **named_flags)
            return first_results[key]
        like_left, like_right = first_results[key]
        return convert(semantic, left, like_left), convert(semantic, right, like_right)

    interpreter.TritonSemantic.binary_op_type_checking_impl = cached_check


def set_up_the_interpreter():
    """For the whole process, if it has Triton and has asked for the interpreter."""
    if os.environ.get("TRITON_INTERPRET") and importlib.util.find_spec("triton"):
        _allow_loaded_loop_bounds()
        _speed_up()
        _cache_types()
        _cache_operand_checks()
