"""Calls as torch.compile traces them. Apart, because importing this loads the compiler.

Each global that is read here, or below, becomes a guard that every compiled call checks.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .._call.names import Array
from .._call.operations import OPERATIONS
from .._call.request import Arrays, Pair, Request
from .._call.shapes import follows_length
from .._run.pipeline import execute
from .._run.replay import Entry
from . import autograd, dispatch, portable
from .internals import transforms_active
from .schemas import call_operator, from_arguments, to_arguments
from .tokens import adopt

_OF_NUMPY = (np.ndarray, list, tuple, range, float)
_outside_the_graph = torch.compiler.disable(execute)


@torch.compiler.allow_in_graph
def _transformed(name: str, **named: object) -> Tensor:
    """Dynamo cannot trace a Function with a `jvp`, but the stage after it can."""
    return autograd.differentiably(from_arguments(OPERATIONS[name], named))


@torch.compiler.allow_in_graph
def _in_standard_operations(name: str, **named: object) -> Tensor:
    """Dynamo cannot trace the making of rates, but the stage after it can."""
    return portable.evaluate(from_arguments(OPERATIONS[name], named), autograd.run)


def _operator(request: Request) -> Tensor:
    like = request.like()
    native = like.is_cpu and request.options.backend != "portable"  # with no global to guard
    # A scaling that follows the length keeps the operator, to read the positions as it runs.
    if not native and portable.is_wanted(request) and not follows_length(request.options.encoding):
        return _in_standard_operations(request.options.operation.name, **to_arguments(request))
    if transforms_active():
        return _transformed(request.options.operation.name, **to_arguments(request))
    return call_operator(request)


def _on_numpy(request: Request) -> Array:
    """Dynamo holds NumPy's arrays as tensors, so this copies nothing."""
    arrays = Arrays(*[each if each is None else adopt(each) for each in request.arrays])
    out = None if request.out is None else torch.from_numpy(request.out)
    result = dispatch.with_plain_tensors(
        _operator, Request(request.options, arrays, request.offset, out)
    )
    return result.numpy() if out is None else request.out


def call(entry: Entry, **arguments: object) -> Array:
    asked = entry.parse(**arguments)
    if not isinstance(asked, Pair):
        return _single(asked)
    if isinstance(asked.queries.arrays.source, Tensor):
        return dispatch.with_plain_tensors(_operator, asked)
    return _single(asked.queries), _single(asked.keys)


def _single(request: Request) -> Array:
    arrays = [each for each in request.arrays if each is not None]
    ordinary = request.out is None
    for each in arrays:
        ordinary = (
            ordinary
            and type(each) is Tensor
            and not each.is_nested
            and each.device == arrays[0].device
        )
    if ordinary and arrays:
        return _operator(request)
    if any(isinstance(each, Tensor) for each in arrays):
        return dispatch.with_plain_tensors(_operator, request)
    if all(isinstance(each, _OF_NUMPY) for each in (*arrays, request.out) if each is not None):
        return _on_numpy(request)
    return _outside_the_graph(request)
