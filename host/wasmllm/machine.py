"""What this machine, or the container on it, lets us use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")


def cache_directory(name: str) -> Path:
    """A cache folder that only this user can enter: some caches hold native code."""
    root = Path(os.environ.get("WASMLLM_CACHE_DIR") or platformdirs.user_cache_path("wasmllm"))
    directory = root / name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def usable_cores(cgroups: Path = CGROUP_ROOT, *, logical: bool = False) -> int:
    """Physical or logical cores, within this process's affinity mask and cgroup quota."""
    limits = [psutil.cpu_count(logical) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quotas = [tuple(text.split()) for text in _cgroup_values(cgroups, "cpu.max")]
    quotas += zip(
        _cgroup_values(cgroups / "cpu", "cpu.cfs_quota_us"),
        _cgroup_values(cgroups / "cpu", "cpu.cfs_period_us"),
        strict=False,
    )
    limits += [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return max(1, min(limits))


def usable_memory(cgroups: Path = CGROUP_ROOT) -> int:
    """Bytes of physical memory, within this process's cgroup limit."""
    limits = [
        *_cgroup_values(cgroups, "memory.max"),
        *_cgroup_values(cgroups / "memory", "memory.limit_in_bytes"),
    ]
    return min([psutil.virtual_memory().total, *(int(text) for text in limits if text.isdigit())])


def _cgroup_values(root: Path, name: str) -> Iterator[str]:
    """A control file's value in our own cgroup and in each of its ancestors."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        lines = []
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines} | {Path()}
    for group in sorted({ancestor for own in groups for ancestor in (own, *own.parents)}):
        try:
            yield (root / group / name).read_text().strip()
        except OSError:
            continue
