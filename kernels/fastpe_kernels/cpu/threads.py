"""How many threads to use, and whose.

Numba's `parallel=True` is no option for a library: its OpenMP layer kills forked children, and its
workqueue aborts when two threads call it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_PF_FORKNOEXEC = 0x40  # in a Linux process's flags

_chosen: int | None = None
_pool: Any = None
_forked = False


def _after_fork() -> None:
    global _pool, _forked
    _pool, _forked = None, True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def choose(count: int) -> None:
    global _chosen
    _chosen = count


def _setting(name: str) -> int | None:
    first = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP allows a list
    return int(first) or None if first.isdecimal() else None


def _processors() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def limit(tensors: bool = False) -> int:
    """The most threads a call may use now."""
    own = _chosen or _setting("FASTPE_NUM_THREADS")
    if tensors:  # torch's count began as OMP_NUM_THREADS, and is the later word on it
        theirs: int = sys.modules["torch"].get_num_threads()
        return min(own or _processors(), theirs)
    return own or min(_setting("OMP_NUM_THREADS") or sys.maxsize, _processors())


@functools.cache
def _openmp() -> Any:
    """`GOMP_parallel` from the OpenMP runtime that torch itself uses, if it is safe to call."""
    try:
        # The team of a forked process is gone, and the fork may have come before our import.
        with open("/proc/self/stat") as stat:
            if int(stat.read().rpartition(")")[2].split()[6]) & _PF_FORKNOEXEC:
                return None
        parallel = ctypes.CDLL(sys.modules["torch"]._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel


def team_size() -> int:
    """The size of torch's OpenMP team, or 0 if we cannot use it.

    Its workers spin for a while after each torch operation. They start on our job within a
    microsecond or two, whereas threads of our own would have to fight them for the cores.
    """
    torch = sys.modules.get("torch")
    if _forked or not hasattr(torch, "get_num_threads") or _openmp() is None:
        return 0
    return int(torch.get_num_threads())  # type: ignore[union-attr]


def run_on_team(worker: int, job: Any, size: int) -> None:
    """Always with the whole team: OpenMP would end the spare threads of a smaller one."""
    _openmp()(worker, job, size, 0)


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
