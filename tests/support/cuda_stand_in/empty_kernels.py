"""Spares Triton the making of machine code that the stand-in would never run.

Triton still decides which variants to compile, checks their source, and loads and launches each. compile_triton.py is
what takes the kernels through the rest of the compiler.
"""

import triton
from triton.compiler import ASTSource


@triton.jit
def _nothing():
    pass


def install():
    """The process needs a Triton cache of its own, since that will hold empty kernels under real kernels' keys."""
    make_ir = ASTSource.make_ir

    def check_and_discard(source, *arguments):
        make_ir(source, *arguments)
        return make_ir(ASTSource(_nothing, {}), *arguments)

    ASTSource.make_ir = check_and_discard
