"""Builds the CPU kernels: one source, compiled into one small shared library per instruction set.

The libraries have a C ABI and link against neither Python nor torch. Each is optional, so an install without a
compiler succeeds and runs on the reference kernels.
"""

import copy
import os
import platform
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

COMMON = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-wrapv"]
COMMON += ["-Wno-uninitialized"]  # GCC 12 raises it inside its own AVX-512 header
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
AVX512_BF16 = [*AVX512, "-mavx512bf16"]
AMX = [*AVX512_BF16, "-mamx-tile", "-mamx-bf16", "-mamx-int8"]
INSTRUCTION_SETS = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": AVX512_BF16, "amx": AMX}


class BuildApart(build_ext):
    """Compiles the libraries side by side. Each gets a build folder, since their object files have the same name."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or len(INSTRUCTION_SETS)  # an editable install ignores setup()'s `options`

    def build_extension(self, extension: Extension) -> None:
        apart = copy.copy(self)
        apart.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(apart, extension)


setup(
    cmdclass={"build_ext": BuildApart},
    ext_modules=[
        Extension(
            f"polyrank.kernels.cpu._{name}",
            sources=["polyrank/kernels/cpu/csrc/library.cpp"],
            depends=sorted(glob("polyrank/kernels/cpu/csrc/*.h")),
            extra_compile_args=[*COMMON, *flags],
            py_limited_api=True,
            optional=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
