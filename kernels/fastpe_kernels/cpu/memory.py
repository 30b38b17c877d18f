"""Finds the size of the cache, and advises the operating system about a result's pages."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable
from pathlib import Path

from .. import loading

HUGE_PAGE = 2 << 20
#: glibc maps new pages for every block of at least this size. It reuses smaller blocks, whose pages
#: are then already in memory.
ALWAYS_MAPPED_AFRESH = 32 << 20
#: A job counts on at most this much cache. A larger one belongs to a whole socket, and a job gets
#: only a part of it. On Emerald Rapids, with 300 MiB of cache, streaming a result of 16 MiB already
#: saves a fifth of the time, including that of the result's next reader.
_MOST_CACHE = 32 << 20


@loading.once
def cache_bytes() -> int:
    """Return the size of the last-level cache that one core sees, or a guess if it is unknown."""
    try:
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(size.read_text().strip().removesuffix("K")) for size in sizes) << 10
    except (OSError, ValueError):
        return _MOST_CACHE


def stays_in_cache(written: int) -> bool:
    """Return whether a result of `written` bytes and a source as large both fit in the cache."""
    return 2 * written <= min(cache_bytes(), _MOST_CACHE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return advise


def use_huge_pages(address: int, size: int) -> None:
    """Ask the operating system to back newly allocated memory with huge pages.

    Faulting in pages of 4 KiB takes several times as long as copying their contents.
    """
    if size >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        # The result is ignored, since a refusal does no harm.
        _madvise()(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)
