"""Recording a call on tensors, as a launch or as a call of an autograd function.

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

from .._call.request import Pair, Request
from .._run import pipeline
from .._run.replay import Miss
from . import autograd, guards, internals, pairs
from .state import needs_gradient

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

    If a gradient is needed, the launch is followed by a call of an autograd function, which only
    ties the finished result to the inputs.
    """
    real = [each for each in guards.guard(tape, asked) if each.value.is_floating_point()]
    has_gradients = bool(tape.ask(torch.is_grad_enabled))
    varying = {id(each) for each in real if has_gradients and tape.ask(_requires_grad, each)}
    if not varying:
        return pipeline.run(tape, asked)
    if isinstance(asked, Pair):
        arguments = pairs.tied(asked, lambda each: id(each) in varying, pipeline.run(tape, asked))
        return tape.effect(pairs.apply, *arguments)
    options, arrays = asked.options, asked.arrays
    wanted = tuple(field for field, each in arrays.given() if id(each) in varying)
    call = options, asked.offset, autograd.described(arrays), wanted
    kept = autograd.to_save(options.operation, wanted, arrays)
    arguments = autograd.tied(call, arrays._asdict(), kept, pipeline.run(tape, asked))
    return tape.effect(autograd.apply_replayed, *arguments)
