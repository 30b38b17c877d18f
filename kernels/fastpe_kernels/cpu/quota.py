"""Reads a container's CPU quota, which neither the processor count nor the affinity shows."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path


def _quotas(root: Path) -> Iterator[float]:
    for line in (root / "proc/self/cgroup").read_text("utf-8").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # Any ancestor of the process's group may set a quota, and a container may see its own group
        # as the top one.
        own = Path(group.lstrip("/"))
        for each in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / each
            # The group may not exist, or its quota may be "max", which means that it has none.
            with contextlib.suppress(OSError, ValueError):
                quota, period = " ".join((folder / n).read_text("utf-8") for n in names).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


def processors(root: Path = Path("/")) -> int | None:
    """Return how many processors the quota lets this process keep busy, or None if it has none.

    Both versions of cgroups are understood.
    """
    try:
        return min(map(math.ceil, _quotas(root)), default=None)
    except (OSError, ValueError):
        return None
