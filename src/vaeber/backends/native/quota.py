"""The CPU quota of this process's cgroup, which OpenMP ignores."""

import math
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> int:
    """The tightest quota of the cgroup and its ancestors, rounded up to whole CPUs; 0 for none."""
    return min(_quotas(root), default=0)


def _quotas(root: Path) -> Iterator[int]:
    top = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2 has one tree
            mounts, files = [top, top / "unified"], ["cpu.max"]
        elif "cpu" in controllers.split(","):  # version 1 names a tree by controllers, in any order
            mounts = [mount for mount in top.glob("*cpu*") if "cpu" in mount.name.split(",")]
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for mount, ancestor in product(mounts, (group, *group.parents)):
            words = " ".join(_read(mount / ancestor / name) for name in files).split()
            if len(words) == 2 and words[0].isdigit():
                yield math.ceil(int(words[0]) / int(words[1]))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
