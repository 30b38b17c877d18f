"""Imports, compiles and other first-use work, kept safe from signals and from forks.

A signal handler can raise between any two bytecodes of the main thread, and Numba does not survive
that in the middle of its import or of a compile. So the work runs on another thread. The main one
only waits, and if that is interrupted the work still finishes, for the next call to find.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import logging  # noqa: F401
import os
import sys
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])
_NUMBA_DEVICES = "numba.cuda.cudadrv.devices"

#: Held during the work. A child forked then would inherit the import system's locks, and LLVM's,
#: with no thread to release them, so a fork waits for it. It must wait before `logging` takes the
#: lock that the compiler needs too, so its hook is registered after that one.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


@atexit.register
def _finish() -> None:
    """LLVM must not be running as the process destroys it."""
    with LOCK:
        pass


def _away_from_signals(work: Callable[[], None]) -> None:
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    # A bare thread and lock: `threading.Thread` has Python steps that an interrupt can break.
    done, raised = _thread.allocate_lock(), list[BaseException]()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            raised.append(error)
        finally:
            done.release()

    done.acquire()
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError as error:
        if "new thread" not in str(error):  # it is a signal handler's
            raise
        return work()  # Python is exiting, or the system has no thread to give
    done.acquire()
    if raised:
        raise raised.pop()


def _keep_numbas_main_thread() -> None:
    """Numba takes the thread that imports its CUDA devices for the main one, and on any other
    thread `numba.cuda.close()` silently leaves the GPU as it is."""
    runtime = getattr(sys.modules.get(_NUMBA_DEVICES), "_runtime", None)
    if runtime is not None:
        runtime._mainthread = threading.main_thread()


def once(function: _Function) -> _Function:
    """As `functools.cache`, for such work."""
    results: dict[Hashable, object] = {}

    def work(*arguments: Hashable) -> None:
        with LOCK:
            imported = _NUMBA_DEVICES in sys.modules
            try:
                if arguments not in results:
                    results[arguments] = function(*arguments)
            finally:
                if not imported:
                    _keep_numbas_main_thread()

    @functools.wraps(function)
    def cached(*arguments: Hashable) -> object:
        if arguments not in results:
            _away_from_signals(functools.partial(work, *arguments))
        return results[arguments]

    vars(cached)["cache_clear"] = results.clear
    return cast(_Function, cached)
