"""Compiles the stand-in, and gives the environment in which a process uses it."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


class Unavailable(Exception):
    """This machine lacks something that the stand-in needs."""


def _package_folder(name):
    spec = importlib.util.find_spec(name)
    return Path(next(iter(spec.submodule_search_locations))) if spec else None


def _header_folders():
    """torch's own CUDA headers come first, since its structures must match. They lack `crt/`, which Triton ships."""
    nvidia = _package_folder("nvidia")
    triton = _package_folder("triton")
    if not nvidia or not (nvidia / "cu13/include/cuda_runtime_api.h").exists():
        raise Unavailable("The stand-in CUDA driver needs a CUDA 13 build of torch")
    if not triton:
        raise Unavailable("The stand-in CUDA driver needs Triton")
    return [nvidia / "cu13/include", triton / "backends/nvidia/include"]


def build(folder):
    """Returns the library. Only a missing tool is `Unavailable`: a compile error must not skip tests."""
    if sys.platform != "linux" or not shutil.which("g++"):
        raise Unavailable("The stand-in CUDA driver needs Linux and g++")
    includes = [f"-isystem{headers}" for headers in _header_folders()]
    library = folder / "libcuda.so.1"
    flags = ["-std=c++17", "-Wall", "-Werror", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run(["g++", *flags, *includes, HERE / "csrc/library.cpp", "-o", library], check=True)
    (folder / "libcuda.so").symlink_to(library.name)  # Triton links its launchers against it
    return library


def environment(library, values=False):
    variables = dict(os.environ)
    variables.pop("TRITON_INTERPRET", None)
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    variables["LD_PRELOAD"] = str(library)
    variables["TRITON_LIBCUDA_PATH"] = str(library.parent)
    if values:
        variables["TRITON_INTERPRET"] = "1"
        variables["CUDA_STAND_IN_VALUES"] = "1"
        paths = [str(HERE / "site"), str(ROOT), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return variables
