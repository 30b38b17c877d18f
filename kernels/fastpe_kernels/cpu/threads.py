"""How many threads to use, and whose.

Numba's `parallel=True` is no option for a library: its OpenMP layer kills forked children, and its
workqueue aborts when two threads call it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

_PF_FORKNOEXEC = 0x40  # in a Linux process's flags

#: Reading the environment and the affinity takes 5 us, so a reading serves for this long.
_FRESH_SECONDS = 0.02

_chosen: int | None = None
_limits, _read_at = (1, 1), -math.inf
_pool: Any = None
_forked = False


def _after_fork() -> None:
    global _pool, _forked, _read_at
    _pool, _forked, _read_at = None, True, -math.inf


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def choose(count: int) -> None:
    global _chosen, _read_at
    _chosen, _read_at = count, -math.inf


def _setting(name: str) -> int | None:
    first = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP allows a list
    return int(first) or None if first.isdecimal() else None


def _processors() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def limits() -> tuple[int, int]:
    """The most threads for arrays, and for tensors before torch's own count applies."""
    global _limits, _read_at
    own, processors = _chosen or _setting("FASTPE_NUM_THREADS"), _processors()
    # torch's count began as OMP_NUM_THREADS, and is the later word on it.
    _limits = own or min(_setting("OMP_NUM_THREADS") or processors, processors), own or processors
    _read_at = monotonic()
    return _limits


@functools.cache
def openmp() -> int:
    """The address of `GOMP_parallel` in the runtime that torch uses, or 0 if it is unsafe.

    That team's workers spin for a while after each torch operation. They start on our job within a
    microsecond or two, whereas threads of our own would have to fight them for the cores.
    """
    try:
        # The team of a forked process is gone, and the fork may have come before our import.
        with open("/proc/self/stat") as stat:
            if int(stat.read().rpartition(")")[2].split()[6]) & _PF_FORKNOEXEC:
                return 0
        parallel = ctypes.CDLL(sys.modules["torch"]._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(parallel, ctypes.c_void_p).value or 0


def available(tensors: bool) -> tuple[int, int]:
    """The most threads that a call may use now, and the size of torch's team if we can use it."""
    limit = (_limits if monotonic() - _read_at < _FRESH_SECONDS else limits())[tensors]
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if count is None:
        return limit, 0
    team = count()
    return min(limit, team) if tensors else limit, team if not _forked and openmp() else 0


def run_on_pool(work: Callable[[Any], None], job: Any, count: int) -> None:
    """Run `work(job)` here and on up to `count - 1` other threads, until all have returned."""
    global _pool
    helpers = []
    try:
        # Threads cannot start while the interpreter exits; then this one does everything.
        with contextlib.suppress(RuntimeError):
            if _pool is None and count > 1:
                from concurrent.futures import ThreadPoolExecutor

                _pool = ThreadPoolExecutor(1024, "fastpe")  # starts threads only as needed
            for _ in range(count - 1):
                helpers.append(_pool.submit(work, job))
        work(job)
    finally:
        _join(helpers)


def _join(helpers: list[Any]) -> None:
    try:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    except KeyboardInterrupt:
        _join(helpers)  # the arrays must outlive the threads that write to them
        raise
