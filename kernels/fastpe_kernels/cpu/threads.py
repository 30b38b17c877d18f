"""Decides how many threads a job may use, and whether they are torch's or our own pool's.

Numba's `parallel=True` is no option for a library: its OpenMP layer kills forked children, and its
workqueue aborts when two threads call it. So a job runs on torch's OpenMP threads where that is
safe, and otherwise on the pool in `pool.py`, whose memory is kept here.

For example, on 16 processors after `torch.set_num_threads(4)`, `available` allows 4 threads for a
tensor and 16 for a NumPy array. The tensor's job can use torch's threads, but the array's job may
need more than torch has, so it uses the pool.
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
    """The header of the pool's memory. A `_Helper` follows it every `HELPER_BYTES` bytes."""

    #: 1 while a call is using the pool.
    busy: Word
    #: The number of helper threads that have been started.
    started: Word
    #: The address of the function that the helpers run.
    help: Word


class _Helper(NamedTuple):
    state: Word
    kernel: Word
    job: Word
    #: The caller releases this lock to wake a sleeping helper.
    wake: Word
    #: The helper releases this lock when it has finished a job, to let the caller go on.
    done: Word


class Limits(NamedTuple):
    """The most threads for a call on arrays, and on tensors before torch's own count applies."""

    arrays: int
    tensors: int


POOL, HELPER = offsets_in(_Pool), offsets_in(_Helper)
#: Helpers lie this far apart, so that no two threads watch the same cache line.
HELPER_BYTES = 128
POOL_THREADS = 1024

#: Linux sets this flag on a process that has been forked and has not called exec since.
_PF_FORKNOEXEC = 0x40

#: Reading the environment and the affinity takes 5 us, so a reading is reused for this long.
_FRESH_SECONDS = 0.02

_chosen: int | None = None
_limits, _read_at = Limits(1, 1), -math.inf
#: `torch.get_num_threads`, and whether we can use torch's threads. This is None until torch is
#: fully imported.
_torch_threads: tuple[Callable[[], int], bool] | None = None
_pool = (ctypes.c_int64 * (POOL_THREADS * HELPER_BYTES // 8))()
# The pool's threads outlive the interpreter, so its memory must never be freed.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_pool))
_forked = False


def _after_fork() -> None:
    global _forked, _read_at, _torch_threads
    _forked, _read_at, _torch_threads = True, -math.inf, None
    ctypes.memset(ctypes.addressof(_pool) + HELPER_BYTES, 0, ctypes.sizeof(_pool) - HELPER_BYTES)
    _pool[POOL.busy // 8] = _pool[POOL.started // 8] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def choose(count: int) -> None:
    global _chosen, _read_at
    _chosen, _read_at = count, -math.inf


def _setting(name: str) -> int | None:
    first = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP allows a list.
    return int(first) or None if first.isdecimal() else None


_quota = loading.once(quota.processors)


def _processors() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, _quota() or POOL_THREADS)


def limits() -> Limits:
    global _limits, _read_at
    own, processors = _chosen or _setting("FASTPE_NUM_THREADS"), _processors()
    # OMP_NUM_THREADS does not limit tensors. Torch's own count starts from it, and the user may
    # have changed that count since.
    capped = min(_setting("OMP_NUM_THREADS") or processors, processors)
    _limits = Limits(arrays=own or capped, tensors=own or processors)
    _read_at = monotonic()
    return _limits


@loading.once
def openmp() -> ThreadTeam | None:
    """Return a thread team of the OpenMP runtime that torch uses, or None if that is unsafe.

    Its threads spin for a while after each torch operation. They start on our job within a
    microsecond or two, whereas threads of our own would have to fight them for the cores.
    """
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    try:
        # A forked process has lost OpenMP's threads. Linux is asked, because the fork may have
        # happened before this module was imported.
        with open("/proc/self/stat") as stat:
            if int(stat.read().rpartition(")")[2].split()[6]) & _PF_FORKNOEXEC:
                return None
        torch_library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
        # Torch's own calls go to the first runtime in the global scope, such as a preloaded one.
        functions = [
            getattr(ctypes.CDLL(None), name, getattr(torch_library, name)) for name in names
        ]
    except (OSError, AttributeError):
        return None
    parallel, number, count = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)
    return ThreadTeam(1, parallel, get_thread_num=number, get_num_threads=count)


def available(tensors: bool) -> tuple[int, int]:
    """Return the most threads that a call may use now, and the number of torch's threads.

    The second number is 0 if torch is not imported, or if we cannot use its threads.
    """
    global _torch_threads
    limit = (_limits if monotonic() - _read_at < _FRESH_SECONDS else limits())[tensors]
    if _torch_threads is None:
        torch = sys.modules.get("torch")
        # Another thread may be half way through importing it.
        if torch is None or getattr(torch.__spec__, "_initializing", False):
            return limit, 0
        _torch_threads = torch.get_num_threads, not _forked and openmp() is not None
    get_count, usable = _torch_threads
    count = get_count()
    return count if tensors and count < limit else limit, count if usable else 0


def pool(help_address: int) -> int:
    """Return the address of our own pool, and set the function that its helpers will run."""
    _pool[POOL.help // 8] = help_address
    return ctypes.addressof(_pool)
