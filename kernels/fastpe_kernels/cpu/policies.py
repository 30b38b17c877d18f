"""Chooses how a kernel moves its data: the kind of store, the prefetching and the order of rows.

No choice is best on every processor. Streaming stores, which bypass the caches, save a third to a
half of the time on most, but nothing on Skylake, whose cores have few buffers. So a result that
outgrows the caches gets its policy from a table by processor family, unless `fastpe warm --tune`
has kept a faster one in the disk cache. A policy is data to the kernel, and never changes a bit of
the result.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import NamedTuple

from .. import loading, memo, store
from . import target

PREFETCH_BYTES = 512


class StorePolicy(NamedTuple):
    #: The fewest bytes in a streaming store that is worth using, or 0 to use none. In a job's
    #: policy, it is the bytes in each of them.
    streams: int = 0
    #: How many bytes ahead to prefetch the source, or 0 for no prefetching.
    prefetch_bytes: int = 0
    #: 1 to keep close to the order of memory. A channels-first loop is then not unrolled over batch
    #: rows, and the ordinary loop takes one batch row and only `STEPS` tokens at a time.
    row_by_row: int = 0
    #: How many bytes ahead to prefetch the result along with the source, or 0. A job that
    #: streams its result does not prefetch it.
    out_prefetch_bytes: int = 0


PREFETCHED = StorePolicy(prefetch_bytes=PREFETCH_BYTES)
BOTH_PREFETCHED = PREFETCHED._replace(out_prefetch_bytes=PREFETCH_BYTES)
_STREAMED = PREFETCHED._replace(streams=1)
_IN_ORDER = PREFETCHED._replace(row_by_row=1)
_STREAMED_IN_ORDER = _STREAMED._replace(row_by_row=1)
#: A result whose rows do not start on a vector boundary could only be streamed 16 bytes at a time.
#: On Emerald Rapids and Zen 4, that takes up to twice as long as ordinary stores.
_STREAMED_IF_ALIGNED = BOTH_PREFETCHED._replace(streams=32)

#: For each family, by the start of LLVM's name for it: the policy for a result whose pages are in
#: memory already, and the policy for one whose pages the system has yet to clear.
_FAMILIES = {
    ("skylake-avx512", "cascadelake", "cooperlake"): (_STREAMED, _IN_ORDER),
    ("znver1", "znver2", "znver3"): (_STREAMED_IN_ORDER, _STREAMED_IN_ORDER),
    ("znver4",): (_STREAMED_IF_ALIGNED, _STREAMED_IF_ALIGNED),
    ("znver",): (_STREAMED, _STREAMED),
}


def by_family(fresh_pages: bool) -> StorePolicy:
    """Return the table's policy. Only x86 is known to gain from streaming stores."""
    found = (each for names, each in _FAMILIES.items() if target.host().name.startswith(names))
    return next(found, (_STREAMED_IF_ALIGNED if target.is_x86() else PREFETCHED,) * 2)[fresh_pages]


def _key(fresh_pages: bool) -> object:
    return "store policy", target.host().name, fresh_pages


@loading.once
def _tuned(fresh_pages: bool) -> StorePolicy:
    tuned = store.read("cpu", _key(fresh_pages))
    return StorePolicy(*json.loads(tuned)) if tuned else by_family(fresh_pages)


_on_trial: list[StorePolicy] = []


def beyond_cache(fresh_pages: bool) -> StorePolicy:
    """Return the policy for a result that does not fit in the cache."""
    return _on_trial[-1] if _on_trial else _tuned(fresh_pages)


@contextlib.contextmanager
def trying(policy: StorePolicy) -> Iterator[None]:
    """Use that policy for every result beyond the cache, in place of the usual one."""
    _on_trial.append(policy)
    memo.forget()  # A recording holds the policy that it was made with.
    try:
        yield
    finally:
        _on_trial.pop()
        memo.forget()


def keep(fresh_pages: bool, policy: StorePolicy) -> None:
    """Store the policy that later processes on this model of processor use."""
    store.write("cpu", _key(fresh_pages), json.dumps(policy).encode())
