"""Guards on the PyTorch state that lets a kernel read a call's tensors directly.

A replay skips `router.py`, yet the same arguments may need another path next time, because a
tracer has started or a tensor is a lazy one. So the recording asks PyTorch about all such state
at each replay, and applies only while the answers are the same.
"""

from __future__ import annotations

from torch import Tensor

from fastpe_kernels.replay.tape import Tape

from .._arrays.base import ArrayProxy
from .._call.request import Pair, Request, each_of
from . import internals
from .state import has_memory

#: A tensor with no memory gives its offset into its storage as its address. Real memory is seldom
#: this low, so only a tensor below it needs a closer look.
LOW_ADDRESS = 1 << 36


def guard(tape: Tape, asked: Request | Pair) -> list[ArrayProxy]:
    """Put those guards on the tape, and return the proxies of the call's tensors."""
    for watcher in internals.WATCHERS:
        tape.expect(0, watcher)
    tape.expect(-1, internals.forward_level)
    given = {id(a): a for each in each_of(asked) for a in (*each.arrays, each.out) if a is not None}
    tensors = [each for each in given.values() if isinstance(each.value, Tensor)]
    for each in tensors:
        tape.expect(False, Tensor.is_neg, each)
        if each.address < LOW_ADDRESS:
            tape.expect(True, has_memory, each)
    return tensors
