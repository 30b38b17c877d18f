"""How many threads to use, and whose.

Numba's `parallel=True` is no option for a library: its OpenMP layer kills forked children, and its
workqueue aborts when two threads call it.
"""

from __future__ import annotations

import ctypes
import math
import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from .. import loading
from ..plan import Word, offsets_in
from . import quota
from .job import ThreadTeam


class _Pool(NamedTuple):
    """The first line of the memory of `pool.py`. A line for each helper follows."""

    busy: Word
    started: Word  # helpers
    help: Word  # the function that they run


class _Helper(NamedTuple):
    state: Word
    kernel: Word
    job: Word
    wake: Word  # two locks, each released by one thread to let the other go on
    done: Word


class Limits(NamedTuple):
    """The most threads for arrays, and for tensors before torch's own count applies."""

    arrays: int
    tensors: int


POOL, HELPER = offsets_in(_Pool), offsets_in(_Helper)
HELPER_BYTES = 128  # so that no two threads watch one cache line
POOL_THREADS = 1024

_PF_FORKNOEXEC = 0x40  # in a Linux process's flags

#: Reading the environment and the affinity takes 5 us, so a reading serves for this long.
_FRESH_SECONDS = 0.02

_chosen: int | None = None
_limits, _read_at = Limits(1, 1), -math.inf
#: `torch.get_num_threads`, and whether its threads can be used, once it is fully imported.
_torchs: tuple[Callable[[], int], bool] | None = None
_pool = (ctypes.c_int64 * (POOL_THREADS * HELPER_BYTES // 8))()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_pool))  # its threads outlive the interpreter
_forked = False


def _after_fork() -> None:
    global _forked, _read_at, _torchs
    _forked, _read_at, _torchs = True, -math.inf, None
    ctypes.memset(ctypes.addressof(_pool) + HELPER_BYTES, 0, ctypes.sizeof(_pool) - HELPER_BYTES)
    _pool[POOL.busy // 8] = _pool[POOL.started // 8] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def choose(count: int) -> None:
    global _chosen, _read_at
    _chosen, _read_at = count, -math.inf


def _setting(name: str) -> int | None:
    first = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP allows a list
    return int(first) or None if first.isdecimal() else None


_quota = loading.once(quota.processors)


def _processors() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, _quota() or POOL_THREADS)


def limits() -> Limits:
    global _limits, _read_at
    own, processors = _chosen or _setting("FASTPE_NUM_THREADS"), _processors()
    # torch's count began as OMP_NUM_THREADS, and is the later word on it.
    capped = min(_setting("OMP_NUM_THREADS") or processors, processors)
    _limits = Limits(arrays=own or capped, tensors=own or processors)
    _read_at = monotonic()
    return _limits


@loading.once
def openmp() -> ThreadTeam | None:
    """A team of the OpenMP runtime that torch uses, or None if it is unsafe.

    Its threads spin for a while after each torch operation. They start on our job within a
    microsecond or two, whereas threads of our own would have to fight them for the cores.
    """
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    try:
        # A forked process has lost those threads, and the fork may have come before our import.
        with open("/proc/self/stat") as stat:
            if int(stat.read().rpartition(")")[2].split()[6]) & _PF_FORKNOEXEC:
                return None
        torchs = ctypes.CDLL(sys.modules["torch"]._C.__file__)
        # Torch's own calls go to the first runtime in the global scope, such as a preloaded one.
        functions = [getattr(ctypes.CDLL(None), name, getattr(torchs, name)) for name in names]
    except (OSError, AttributeError):
        return None
    parallel, number, count = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)
    return ThreadTeam(1, parallel, get_thread_num=number, get_num_threads=count)


def available(tensors: bool) -> tuple[int, int]:
    """The most threads that a call may use now, and how many torch has, if we can use those."""
    global _torchs
    limit = (_limits if monotonic() - _read_at < _FRESH_SECONDS else limits())[tensors]
    if _torchs is None:
        torch = sys.modules.get("torch")
        # Another thread may be half way through importing it.
        if torch is None or getattr(torch.__spec__, "_initializing", False):
            return limit, 0
        _torchs = torch.get_num_threads, not _forked and openmp() is not None
    get_count, usable = _torchs
    count = get_count()
    return count if tensors and count < limit else limit, count if usable else 0


def pool(help_address: int) -> int:
    """The address of our own pool, whose threads are to run that function."""
    _pool[POOL.help // 8] = help_address
    return ctypes.addressof(_pool)
