"""Imports, compiles and other first-use work, kept safe from signals and from forks.

A signal handler can raise between any two bytecodes of the main thread, and Numba does not survive
that in the middle of its import or of a compile. So the work runs on another thread. The main one
only waits, and if that is interrupted the work still finishes, for the next call to find.

    @once
    def compiled(variant): ...  # This runs once for each variant, away from the main thread.

The main thread does the work itself only if no other thread can be started.
"""

from __future__ import annotations

import _thread
import atexit
import builtins
import contextlib
import functools
import logging  # noqa: F401
import math
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])
_NUMBA_DEVICES = "numba.cuda.cudadrv.devices"
_OWN = {(builtins, "min"): min, (builtins, "max"): max, (math, "pow"): math.pow}

#: This lock is held during the work. A child forked then would inherit the import system's locks,
#: and LLVM's, with no thread to release them, so a fork waits for this lock. The fork must wait
#: before `logging` takes its own lock, which the compiler needs too. That is why `logging` is
#: imported first: of the hooks that run before a fork, the last registered runs first.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


@atexit.register
def _finish() -> None:
    """Waits for any work in progress, since LLVM must not run while the process destroys it."""
    with LOCK:
        pass


def _away_from_signals(work: Callable[[], None]) -> None:
    """Runs `work` on a thread where no signal handler runs, and waits for it to finish."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    # This uses a bare thread and lock, because `threading.Thread` has Python steps that an
    # interrupt can break.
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
        if "new thread" not in str(error):  # A signal handler raised this error.
            raise
        return work()  # Python is exiting, or the system has no thread to give.
    done.acquire()
    if raised:
        raise raised.pop()


def _keep_numbas_main_thread() -> None:
    """Tells Numba which thread is the main one, after our worker has imported its CUDA devices.

    Numba takes the thread that imports them for the main one, and on any other thread
    `numba.cuda.close()` silently leaves the GPU as it is.
    """
    runtime = getattr(sys.modules.get(_NUMBA_DEVICES), "_runtime", None)
    if runtime is not None:
        runtime._mainthread = threading.main_thread()


@contextlib.contextmanager
def _pythons_own_functions() -> Iterator[None]:
    """Puts back the functions that `torch.export` replaces while it traces.

    Numba knows functions by their identity. If it were imported during an export, it could never
    again compile a call of the real `min`.
    """
    replaced = [(*each, getattr(*each)) for each, own in _OWN.items() if getattr(*each) is not own]
    for module, name, _ in replaced:
        setattr(module, name, _OWN[module, name])
    try:
        yield
    finally:
        for module, name, other in replaced:
            setattr(module, name, other)


def once(function: _Function) -> _Function:
    """Caches a function as `functools.cache` does, but runs it under `LOCK`, away from signals."""
    results: dict[Hashable, object] = {}

    def work(*arguments: Hashable) -> None:
        with LOCK, _pythons_own_functions():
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
