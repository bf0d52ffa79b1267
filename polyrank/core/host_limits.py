"""The cores and memory that this process may use. In a container, torch and psutil see the whole host's."""

import os
from pathlib import Path

import psutil
import torch

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
