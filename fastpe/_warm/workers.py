"""Compiles kernels into the disk cache on all cores. Numba holds the GIL, so it takes processes."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing.process import BaseProcess
from typing import Any

from tqdm import tqdm

from fastpe_kernels import store
from fastpe_kernels.cpu import compiler as cpu
from fastpe_kernels.cpu import target, threads
from fastpe_kernels.cpu.target import Processor
from fastpe_kernels.cuda import compiler as cuda

from .wanted import Wanted

#: Windows allows no larger pool.
_MOST_WORKERS = 61


def _end_with_parent() -> None:
    """Makes this worker exit when the command does, even if a signal kills that."""

    def watch(parent: BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def _compile(level: Processor | None, form: tuple[Any, ...]) -> None:
    """Compiles one form for a CPU of that level, or for a GPU if the level is None."""
    if level is None:
        cuda.image(*form)
    else:
        target.foreign = level
        cpu.object_code(*form)
    store.require_writable()


def _compile_each(level: Processor | None, forms: Collection[tuple[Any, ...]]) -> Iterator[None]:
    """Yields once for each form that is done.

    Each level gets new processes, because a process keeps the routines that it has compiled. They
    are not forked, since a script may have started threads or CUDA.
    """
    # This is the limit that OMP_NUM_THREADS does not lower, which many images set to 1.
    count = min(threads.limits().tensors, _MOST_WORKERS)
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _end_with_parent)
    try:
        for done in as_completed([pool.submit(_compile, level, form) for form in forms]):
            yield done.result()
    finally:
        pool.shutdown(cancel_futures=True)


def compile_all(wanted: Wanted, levels: Sequence[Processor]) -> None:
    """Compiles what the cache lacks, with a progress bar if standard error is a terminal."""
    total = len(wanted.cuda) + len(wanted.cpu) * len(levels)
    with tqdm(total=total, unit="kernel", disable=None) as bar:
        # The GPU's come first, so that a missing compiler or a wrong architecture fails at once.
        for level in (None, *levels):
            for _ in _compile_each(level, wanted.cuda if level is None else wanted.cpu):
                bar.update()
