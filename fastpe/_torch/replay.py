"""Recording a call on tensors, with guards on all the state that could send it another way."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from fastpe_kernels.replay.tape import Held, Tape

from .._call.request import Request
from .._run import execute
from .._run.replay import Miss
from . import autograd, internals
from .state import needs_gradient

#: A tensor with no memory of its own gives its offset from 0 as its address.
_LOW_ADDRESS = 1 << 36

_requires_grad = operator.attrgetter("requires_grad")


def can_record(miss: Miss, request: Request) -> bool:
    if internals.forward_level() >= 0 or not miss.can_record(request):
        return False
    arrays = [each for each in (*request.arrays, request.out) if each is not None]
    if not any(isinstance(each, Tensor) and needs_gradient(each) for each in arrays):
        return True
    if request.out is not None or request.options.operation.derivative is None:
        return False
    device = getattr(request.leading_array(), "device", None)
    return all(isinstance(each, Tensor) and each.device == device for each in arrays)


def perform(tape: Tape, request: Request) -> Held:
    for watcher in internals.WATCHERS:
        tape.expect(0, watcher)
    tape.expect(-1, internals.forward_level)
    given = [each for each in (*request.arrays, request.out) if each is not None]
    tensors = [each for each in given if isinstance(each.value, Tensor)]
    for each in tensors:
        tape.expect(False, Tensor.is_neg, each)
        if each.address < _LOW_ADDRESS:
            tape.expect(False, internals.is_zero, each)
            tape.expect(False, internals.is_functional, each)

    real = [each for each in tensors if each.value.is_floating_point()]
    if not (tape.ask(torch.is_grad_enabled) and any(tape.ask(_requires_grad, t) for t in real)):
        return execute.perform(tape, request)
    arrays = list(request.arrays)
    while arrays[-1] is None:  # each argument costs `apply` a tenth of a microsecond
        arrays.pop()
    settings = tape.call(autograd.Settings, request.options, request.offset)
    return tape.effect(autograd.apply_replayed, settings, *arrays)
