"""The path that a public function takes while torch.compile traces it.

Dynamo cannot trace the native dispatcher, so `dispatcher()` gives it `call` instead. That parses
the arguments in Python, and puts the call into the graph, usually as one operator:

    torch.compile(lambda x: fastpe.add_positional(x))  # Its graph calls torch.ops.fastpe.add.

This is a module of its own because importing it loads the compiler. Each global that is read here,
or in a function that is called from here, becomes a guard that every compiled call checks.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .._call.names import Array
from .._call.operations import OPERATIONS
from .._call.request import Arrays, Pair, Request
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
    """Run an operator's arguments through the autograd function, for torch.func's transforms.

    Dynamo cannot trace a Function with a `jvp`. It puts this call into the graph unread, and the
    next stage, AOTAutograd, traces it.
    """
    return autograd.differentiably(from_arguments(OPERATIONS[name], named))


@torch.compiler.allow_in_graph
def _in_standard_operations(name: str, **named: object) -> Tensor:
    """Run an operator's arguments on the portable backend.

    Dynamo cannot trace the code that computes the rates. It puts this call into the graph unread,
    and the next stage, AOTAutograd, traces it.
    """
    return portable.evaluate(from_arguments(OPERATIONS[name], named), autograd.run)


def _operator(request: Request) -> Tensor:
    """Put a request on plain tensors into the graph, as its operator wherever that will do."""
    like = request.like()
    # A CPU tensor always has a kernel. Testing for that first avoids reading the globals below,
    # each of which would add a guard.
    native = like.is_cpu and request.options.backend != "portable"
    # A scaling that follows the length keeps the operator, to read the positions as it runs.
    if not native and portable.is_wanted(request) and not request.options.encoding._follows_length:
        return _in_standard_operations(request.options.operation.name, **to_arguments(request))
    if transforms_active():
        return _transformed(request.options.operation.name, **to_arguments(request))
    return call_operator(request)


def _on_numpy(request: Request) -> np.ndarray:
    """Run a request on NumPy arrays. Dynamo holds those as tensors, so nothing is copied."""
    arrays = Arrays(*[each if each is None else adopt(each) for each in request.arrays])
    out = None if request.out is None else torch.from_numpy(request.out)
    result = dispatch.with_plain_tensors(
        _operator, Request(request.options, arrays, request.offset, out)
    )
    return result.numpy() if out is None else request.out


def call(entry: Entry, **arguments: object) -> Array:
    """Parse a public function's arguments and trace the call, in place of the native dispatcher."""
    asked = entry.parse(**arguments)
    if not isinstance(asked, Pair):
        return _single(asked)
    if isinstance(asked.queries.arrays.source, Tensor):
        return dispatch.with_plain_tensors(_operator, asked)
    return _single(asked.queries), _single(asked.keys)


def _single(request: Request) -> Array:
    """Trace one request. Arrays of libraries other than PyTorch and NumPy break the graph."""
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
