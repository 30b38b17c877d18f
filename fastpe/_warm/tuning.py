"""Times a large add under every store policy, and keeps one that clearly beats the table's.

The kind of store, the prefetch and the order of rows cannot be chosen one by one: on Zen 3,
streaming stores win only together with another order or prefetch. So every combination is tried.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from time import perf_counter

import numpy as np

from fastpe_kernels.cpu import policies
from fastpe_kernels.cpu.policies import StorePolicy

from ..additive import add_positional

#: In float32 this has 128 MiB, which is well beyond the cache that a job counts on.
_SHAPE = (16, 2048, 1024)
_ROUNDS, _FINALISTS, _FINAL_ROUNDS = 3, 3, 5
#: A policy wins only if it takes less than this share of the table's time, so noise cannot decide.
_CLEARLY = 0.95

#: Returns the seconds that one call takes under a policy.
Timer = Callable[[StorePolicy], float]


def _timer(x: np.ndarray, out: np.ndarray | None) -> Timer:
    def seconds(policy: StorePolicy) -> float:
        with policies.trying(policy):
            add_positional(x, out=out)
            start = perf_counter()
            add_positional(x, out=out)
            return perf_counter() - start

    return seconds


def _best_times(
    candidates: list[StorePolicy], timer: Timer, rounds: int
) -> dict[StorePolicy, float]:
    """Times the candidates in turn, so that a busy moment slows them all alike."""
    seconds = dict.fromkeys(candidates, math.inf)
    for each in list(seconds) * rounds:
        seconds[each] = min(seconds[each], timer(each))
    return seconds


def fastest(usual: StorePolicy, timer: Timer) -> tuple[StorePolicy, float]:
    """Returns the policy to keep, and its time over that of the `usual` one.

    The best few are timed again beside the usual one. The choice is kept on disk, and among eight
    candidates one is often lucky once.
    """
    choices = itertools.product((1, 0), (policies.PREFETCH_BYTES, 0), (0, 1))
    first = _best_times([StorePolicy(*each) for each in choices], timer, _ROUNDS)
    finalists = sorted(first, key=first.__getitem__)[:_FINALISTS]
    final = _best_times([usual, *finalists], timer, _FINAL_ROUNDS)
    best = min(final, key=final.__getitem__)
    share = final[best] / final[usual]
    return (best, share) if share < _CLEARLY else (usual, 1.0)


def _in_words(policy: StorePolicy) -> str:
    stores = "streaming stores" if policy.streams else "ordinary stores"
    prefetch = "prefetch" if policy.prefetch_bytes else "no prefetch"
    return f"{stores}, {prefetch}, {'row by row' if policy.row_by_row else 'rows in groups'}"


def tune() -> Iterator[str]:
    """Keeps a policy for existing and for new memory, and yields a line about each."""
    x = np.ones(_SHAPE, np.float32)
    for name, out in (("existing", np.ones_like(x)), ("new", None)):
        fresh_pages = out is None
        policy, share = fastest(policies.by_family(fresh_pages), _timer(x, out))
        # The table's policy is stored too, so that it replaces the winner of an earlier search.
        policies.keep(fresh_pages, policy)
        gain = f"{1 - share:.0%} less time than the default" if share < 1 else "the default stays"
        yield f"A large add into {name} memory: {gain} ({_in_words(policy)})."
