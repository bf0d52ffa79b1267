"""The cores and memory that this process may use. In a container, torch and psutil see the whole host's."""

import ctypes
import os
import platform
from pathlib import Path

import psutil
import torch

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def _settings(*names: str) -> list[list[str]]:
    """The words in these files, for the process's control group and for each above it that has them."""
    folders = {CGROUPS, CGROUPS / "cpu"}
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.is_file() else ():
        _, controllers, group = line.split(":", 2)  # version 2 names no controllers
        own = Path(group.lstrip("/"))
        folders |= {CGROUPS / controllers / each for each in (own, *own.parents)}
    return [
        " ".join((folder / name).read_text() for name in names).split()
        for folder in folders
        if all((folder / name).is_file() for name in names)
    ]


def core_quota() -> float | None:
    pairs = _settings("cpu.max") + _settings("cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min((int(quota) / int(period) for quota, period in pairs if quota.isdecimal()), default=None)


def fit_threads() -> None:
    """Threads beyond the quota would spend it early in each period, and then all stand still. The user's count wins."""
    if "OMP_NUM_THREADS" not in os.environ and (quota := core_quota()) and quota < torch.get_num_threads():
        torch.set_num_threads(max(1, int(quota)))


def free_bytes() -> int:
    used = psutil.Process().memory_info().rss
    limits = [int(limit) - used for (limit,) in _settings("memory.max") if limit.isdecimal()]
    return min([psutil.virtual_memory().available, *limits])


def keep_freed_memory() -> None:
    """A tower frees and allocates megabytes at every layer. glibc would hand them back to the system each time, and
    the page faults then take a third of the tower's time on a CPU. This is a setting of the whole process."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in (_M_MMAP_THRESHOLD, 32 << 20), (_M_TOP_PAD, 64 << 20), (_M_TRIM_THRESHOLD, 128 << 20):
            ctypes.CDLL(None).mallopt(setting, size)
