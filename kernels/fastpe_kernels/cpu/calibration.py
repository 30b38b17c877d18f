"""Chooses how to write a result that is too large for the caches, by timing the alternatives.

No store policy is best on every processor. Streaming stores, which bypass the caches, save a third
of the time on Zen 4 and Ice Lake, but on some servers a core has too few buffers for them. So the
first large job of each kind tries every policy on its own arrays, and the winner is kept in the
disk cache. The policy never changes a bit of the result.

For example, the first add with a result of 1 GiB times up to eight policies on about 128 MiB of it:
streaming or ordinary stores, with or without prefetching, unrolled or row by row. If
`StorePolicy(streams=64, prefetch_bytes=512)` wins, later jobs of that kind use it with no trial.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import NamedTuple

from .. import store
from .target import processor

#: A trial writes at most about this many bytes.
TRIAL_BYTES = 128 << 20
PREFETCH_BYTES = 512
_ROUNDS, _FINALISTS, _FINAL_ROUNDS = 3, 3, 5
#: An alternative wins only if it takes less than this share of the first candidate's time, so that
#: noise does not decide.
_CLEARLY = 0.95


class StorePolicy(NamedTuple):
    """How a kernel moves its data: the kind of store, the prefetching and the order of the rows."""

    #: The bytes in each streaming store, or 0 for ordinary stores.
    streams: int = 0
    #: How many bytes ahead to prefetch the source, or 0 for no prefetching.
    prefetch_bytes: int = 0
    #: 1 to keep close to the order of memory. A channels-first loop is then not unrolled over batch
    #: rows, and the ordinary loop takes one batch row and only `STEPS` tokens at a time.
    row_by_row: int = 0
    #: How many bytes ahead to prefetch the result, or 0 for no prefetching.
    out_prefetch_bytes: int = 0


_PACKING = struct.Struct(f"{len(StorePolicy._fields)}q")
_chosen: dict[Hashable, StorePolicy] = {}

#: A trial prepares a job with the given policy, and returns a function that runs the job. Only that
#: function is timed.
Trial = Callable[[StorePolicy], Callable[[], object]]


def _ranked(candidates: list[StorePolicy], trial: Trial, rounds: int) -> list[StorePolicy]:
    """Return the candidates, fastest first. The first stays ahead unless one is clearly faster."""
    seconds = dict.fromkeys(candidates, math.inf)
    for each in list(seconds) * rounds:
        run = trial(each)
        start = perf_counter()
        run()
        seconds[each] = min(seconds[each], perf_counter() - start)
    seconds[candidates[0]] *= _CLEARLY
    return sorted(seconds, key=seconds.__getitem__)


def _fastest(candidates: list[StorePolicy], trial: Trial) -> StorePolicy:
    """Return the fastest candidate, after timing the best few again beside the first candidate.

    The first is always timed again, because its first run may have paid for the result's page
    faults. The choice is kept on disk, so one busy or quiet moment must not decide it.
    """
    best = _ranked(candidates, trial, _ROUNDS)[:_FINALISTS]
    return _ranked([candidates[0], *best], trial, _FINAL_ROUNDS)[0]


def _search(streams: int, trial: Trial) -> bytes:
    """Time every combination of store, prefetch and row order, and return the winner as bytes.

    The three cannot be chosen one by one: on Zen 3, streaming stores win only together with another
    row order or prefetch.
    """
    policies = itertools.product((streams, 0), (PREFETCH_BYTES, 0), (0, 1))
    return _PACKING.pack(*_fastest([StorePolicy(*each) for each in policies], trial))


def choose(kind: Hashable, streams: int, trial: Trial) -> StorePolicy:
    """Return the best policy for jobs of this `kind`, timing the candidates if it is not known.

    `streams` is the widest streaming store, in bytes, that the job's alignment allows. The trials
    write to the caller's arrays, so they run on the caller's thread, unlike a compile.
    """
    key = ("store policy", processor(), kind, streams)
    if key not in _chosen:
        found = store.fetch("cpu", key, lambda: _search(streams, trial))
        _chosen[key] = StorePolicy(*_PACKING.unpack(found))
    return _chosen[key]
