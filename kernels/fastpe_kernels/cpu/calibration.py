"""How to move data that is too large for the caches, found by timing it on this processor.

Streaming stores save a third on Zen 4 and Ice Lake, but a core of some servers has too few buffers
for them. So the first large job of each kind tries the alternatives on its own arrays, and the
answer stays in the disk cache. No choice changes a bit of the result.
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

#: A trial writes at most about this much.
TRIAL_BYTES = 128 << 20
PREFETCH_BYTES = 512
_ROUNDS, _FINALISTS, _FINAL_ROUNDS = 3, 3, 5
#: An alternative must take less than this share of the time, so that noise does not choose.
_CLEARLY = 0.95


class StorePolicy(NamedTuple):
    #: `LoopConfig.streams`.
    streams: int = 0
    #: `Schedule.prefetch_bytes`.
    prefetch_bytes: int = 0
    #: Take rows one at a time, in the order of memory, and not several abreast.
    row_by_row: int = 0
    #: `LoopConfig.out_prefetch_bytes`.
    out_prefetch_bytes: int = 0


_PACKING = struct.Struct(f"{len(StorePolicy._fields)}q")
_chosen: dict[Hashable, StorePolicy] = {}

#: Gets ready to run a job in that way, untimed, and returns what runs it.
Trial = Callable[[StorePolicy], Callable[[], object]]


def _ranked(candidates: list[StorePolicy], trial: Trial, rounds: int) -> list[StorePolicy]:
    """From the fastest. The first leads unless another is clearly faster."""
    seconds = dict.fromkeys(candidates, math.inf)
    for each in list(seconds) * rounds:
        run = trial(each)
        start = perf_counter()
        run()
        seconds[each] = min(seconds[each], perf_counter() - start)
    seconds[candidates[0]] *= _CLEARLY
    return sorted(seconds, key=seconds.__getitem__)


def _fastest(candidates: list[StorePolicy], trial: Trial) -> StorePolicy:
    """The best few are timed afresh beside the first, whose first turn may have paid for the
    result's pages. The choice is kept, so one busy or quiet moment must not make it."""
    best = _ranked(candidates, trial, _ROUNDS)[:_FINALISTS]
    return _ranked([candidates[0], *best], trial, _FINAL_ROUNDS)[0]


def _search(streams: int, trial: Trial) -> bytes:
    """Of every combination: on Zen 3, streaming stores win only with another walk or prefetch."""
    policies = itertools.product((streams, 0), (PREFETCH_BYTES, 0), (0, 1))
    return _PACKING.pack(*_fastest([StorePolicy(*each) for each in policies], trial))


def choose(kind: Hashable, streams: int, trial: Trial) -> StorePolicy:
    """For jobs of that kind, whose alignment allows streaming stores of `streams` bytes.

    The trials write the caller's arrays, so they stay on the caller's thread, unlike a compile.
    """
    key = ("store policy", processor(), kind, streams)
    if key not in _chosen:
        found = store.fetch("cpu", key, lambda: _search(streams, trial))
        _chosen[key] = StorePolicy(*_PACKING.unpack(found))
    return _chosen[key]
