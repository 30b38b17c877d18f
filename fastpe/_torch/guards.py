"""Recording a call on tensors, with guards on the PyTorch state that decided its path.

A replay skips `router.py`, yet the same arguments may need another path next time, because a
tracer has started or a gradient is now wanted. So the recording asks PyTorch about all such state
at each replay, and applies only while the answers are the same:

    x = torch.randn(2, 16, 64, requires_grad=True)
    with torch.no_grad():
        fastpe.add_positional(x)  # This records a launch, with a guard that grad mode is off.
    fastpe.add_positional(x)  # That guard fails. A second recording calls an autograd function.
"""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from fastpe_kernels.replay.tape import Tape, TracedObject

from .._call.request import Pair, Request, each_of
from .._run import pipeline
from .._run.replay import Miss
from . import autograd, internals, pairs
from .state import has_memory, needs_gradient

#: A tensor with no memory gives its offset into its storage as its address. Real memory is seldom
#: this low, so only a tensor below it needs a closer look.
LOW_ADDRESS = 1 << 36
_requires_grad = operator.attrgetter("requires_grad")


def can_record(miss: Miss, request: Request | Pair) -> bool:
    """Return whether `run_guarded` can record this call.

    The kernels must be able to use its arrays as they are, and forward mode must be off. A call
    that needs a gradient must also have no `out`, and only tensors as its inputs.
    """
    if isinstance(request, Pair):
        if not all(can_record(miss, each) for each in request):
            return False
        if not all(isinstance(each.arrays.source, Tensor) for each in request):
            return False
        ordinary = (
            each.out is None and all(isinstance(a, Tensor | None) for a in each.arrays)
            for each in request
        )
        tensors = [a for each in request for a in each.arrays if isinstance(a, Tensor)]
        return not any(map(needs_gradient, tensors)) or (all(ordinary) and pairs.can_join(request))
    if internals.forward_level() >= 0 or not miss.can_record(request):
        return False
    arrays = [each for each in (*request.arrays, request.out) if each is not None]
    if not any(isinstance(each, Tensor) and needs_gradient(each) for each in arrays):
        return True
    if request.out is not None or request.options.operation.derivative is None:
        return False
    device = getattr(request.like(), "device", None)
    return all(isinstance(each, Tensor) and each.device == device for each in arrays)


def run_guarded(tape: Tape, asked: Request | Pair) -> TracedObject:
    """Guard PyTorch's state on the tape, and then run the call, whose arrays are `ArrayProxy`s.

    If a gradient is needed, the tape gets a call of an autograd function in place of the launch.
    """
    for watcher in internals.WATCHERS:
        tape.expect(0, watcher)
    tape.expect(-1, internals.forward_level)
    given = {id(a): a for each in each_of(asked) for a in (*each.arrays, each.out) if a is not None}
    tensors = [each for each in given.values() if isinstance(each.value, Tensor)]
    for each in tensors:
        tape.expect(False, Tensor.is_neg, each)
        if each.address < LOW_ADDRESS:
            tape.expect(True, has_memory, each)

    real = [each for each in tensors if each.value.is_floating_point()]
    if not (tape.ask(torch.is_grad_enabled) and any(tape.ask(_requires_grad, t) for t in real)):
        return pipeline.run(tape, asked)
    request, keys = asked.joined() if isinstance(asked, Pair) else (asked, None)
    arrays = list(request.arrays)
    while arrays[-1] is None:  # Each argument costs `apply` a tenth of a microsecond.
        arrays.pop()
    settings = tape.call(autograd.Settings, request.options, request.offset)
    if isinstance(asked, Pair):
        for each in pairs.constants(request.arrays):
            tape.expect(False, _requires_grad, each)
        return tape.effect(pairs.apply, settings, keys, *arrays)
    return tape.effect(autograd.apply_replayed, settings, *arrays)
