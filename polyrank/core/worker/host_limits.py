"""Finds the cores and memory that this process may use. In a container, torch and psutil see the whole host's."""

import ctypes
import os
import platform
import sys
from pathlib import Path

import psutil
import torch

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


def _cgroup_settings(*names: str) -> list[list[str]]:
    """Returns the words in these files, for the process's control group and for each ancestor that has them."""
    folders = {CGROUPS, CGROUPS / "cpu"}
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.is_file() else []
    for line in lines:
        _, controllers, group = line.split(":", 2)  # version 2 names no controllers
        own = Path(group.lstrip("/"))
        folders |= {CGROUPS / controllers / ancestor for ancestor in (own, *own.parents)}
    return [
        " ".join((folder / name).read_text() for name in names).split()
        for folder in folders
        if all((folder / name).is_file() for name in names)
    ]


def core_quota() -> float | None:
    pairs = _cgroup_settings("cpu.max") + _cgroup_settings("cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((int(quota) / int(period) for quota, period in pairs if quota.isdecimal()), default=None)


def usable_cores() -> float:
    """The logical cores that this process may run on, or its control group's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, core_quota() or cores)


def fit_threads() -> None:
    """Lowers torch's thread count to the control group's CPU quota, unless the user has set OMP_NUM_THREADS.

    More threads would spend the quota early in each period, and then all be throttled.
    """
    if "OMP_NUM_THREADS" in os.environ:
        return
    quota = core_quota()
    if quota and quota < torch.get_num_threads():
        torch.set_num_threads(max(1, int(quota)))


def free_bytes() -> int:
    used = psutil.Process().memory_info().rss
    limits = [int(limit) - used for (limit,) in _cgroup_settings("memory.max") if limit.isdecimal()]
    return min([psutil.virtual_memory().available, *limits])


def return_freed_memory() -> None:
    """Has glibc give the system what has been freed so far, such as the temporary tensors of loading."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory instead of returning it to the system. This is a setting of the whole process.

    A tower, like the general model, frees and allocates megabytes at every layer. glibc would hand them back each time,
    and the page faults then take a third of its time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        sizes = {_M_MMAP_THRESHOLD: 32 << 20, _M_TOP_PAD: 64 << 20, _M_TRIM_THRESHOLD: 128 << 20}
        for setting, size in sizes.items():
            ctypes.CDLL(None).mallopt(setting, size)
