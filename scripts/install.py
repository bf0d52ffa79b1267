"""Installs Polyrank's dependencies into the Python environment that runs it. The Makefile calls it.

    serving   only what a server needs, with a CPU build of torch if there is no GPU and one can be had
    dev       everything, for the tests and for lint

It needs only the standard library and pip.
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from requirements import dependencies, name_of

# PyTorch's own index of CPU builds. Set TORCH_CPU_INDEX to a mirror of it, or to nothing if it must not be asked.
CPU_INDEX = os.environ.get("TORCH_CPU_INDEX", "https://download.pytorch.org/whl/cpu")
_ONLY_FOR_BENCH_AND_VERIFY = "aiohttp", "peft"
_PIP = sys.executable, "-m", "pip"


def has_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) or Path("/dev/nvidiactl").exists()


def is_installed(package: str) -> bool:
    importlib.invalidate_caches()
    return importlib.util.find_spec(package) is not None


def install(*arguments: str) -> bool:
    """Bytecode is left to be written at first use. Compiling all of it would take longer than the install itself."""
    return not subprocess.run([*_PIP, "install", "--no-compile", "--no-warn-conflicts", *arguments]).returncode


def newest_cpu_build(package: str, *source: str) -> str | None:
    """Returns it as a requirement. Without a `source`, pip's own settings say where to look."""
    command = [*_PIP, "index", "versions", package, "--retries=0", "--timeout=15", *source]
    environment = os.environ | {"PIP_QUIET": "0"}  # a quiet pip lists nothing
    listing = subprocess.run(command, capture_output=True, text=True, env=environment).stdout
    versions = re.search(r"Available versions:.*?([\d.]+\+cpu)\b", listing)
    return f"{package}=={versions[1]}" if versions else None


def install_cpu_torch(requirements: list[str]) -> bool:
    """PyPI's torch for Linux brings about 5 GB of CUDA libraries. Returns whether a build without them was found."""
    sources: list[tuple[str, ...]] = [()]
    if CPU_INDEX:
        sources.append((f"--index-url={CPU_INDEX}",))
    for source in sources:
        torch = newest_cpu_build("torch", *source)
        if not torch:
            continue
        builds = [torch]
        if torchvision := newest_cpu_build("torchvision", *source):
            builds.append(torchvision)
        bounds = [line for line in requirements if name_of(line) in map(name_of, builds)]
        if install(*source, *builds, *bounds):
            return True
    print("No CPU build of torch could be had, so the usual one is installed, which is much larger", flush=True)
    return False


def install_for_serving() -> bool:
    requirements = [line for line in dependencies() if name_of(line) not in _ONLY_FOR_BENCH_AND_VERIFY]
    if sys.platform == "linux" and not has_gpu() and not is_installed("torch"):
        install_cpu_torch(requirements)
    if is_installed("torch") and not is_installed("torchvision"):  # PyPI's does not import beside a CPU build
        print("torchvision has no build for this torch, and is left out. Qwen-VL and Phi-4-multimodal need it")
        requirements = [line for line in requirements if name_of(line) != "torchvision"]
    return install(*requirements)


def install_for_development() -> bool:
    if is_installed("torch") and not is_installed("torchvision"):  # the tests need both, so that torch must go
        subprocess.run([*_PIP, "uninstall", "--yes", "torch"], check=True)
    return install(*dependencies("dev"))


if __name__ == "__main__":
    installers = {"serving": install_for_serving, "dev": install_for_development}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("purpose", choices=installers)
    sys.exit(0 if installers[parser.parse_args().purpose]() else 1)
