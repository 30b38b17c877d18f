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
from . import operators, router  # noqa: F401 (registers the operators)
from .schemas import call_operator, from_arguments, to_arguments
from .tokens import adopt

_OF_NUMPY = (np.ndarray, list, tuple, range, float)
_outside_the_graph = torch.compiler.disable(execute)


@torch.compiler.allow_in_graph
def _routed_later(name: str, **named: object) -> Tensor:
    """Route an operator's arguments. Dynamo puts this call into the graph without reading it.

    It can trace neither an autograd function with a `jvp`, nor the code that computes the portable
    backend's rates. The next stage, AOTAutograd, can.
    """
    return router.run(from_arguments(OPERATIONS[name], named))


def _operator(request: Request) -> Tensor:
    """Put a request on plain tensors into the graph, as its operator wherever that will do."""
    if router.is_one_operator(request):
        return call_operator(request)
    return _routed_later(request.options.operation.name, **to_arguments(request))


def _on_numpy(request: Request) -> np.ndarray:
    """Run a request on NumPy arrays. Dynamo holds those as tensors, so nothing is copied."""
    arrays = Arrays(*[each if each is None else adopt(each) for each in request.arrays])
    out = None if request.out is None else torch.from_numpy(request.out)
    result = router.converted(_operator, Request(request.options, arrays, request.offset, out))
    return result.numpy() if out is None else request.out


def call(entry: Entry, **arguments: object) -> Array:
    """Parse a public function's arguments and trace the call, in place of the native dispatcher."""
    asked = entry.parse(**arguments)
    if not isinstance(asked, Pair):
        return _single(asked)
    if isinstance(asked.queries.arrays.source, Tensor):
        return router.converted(_operator, asked)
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
        return router.converted(_operator, request)
    if all(isinstance(each, _OF_NUMPY) for each in (*arrays, request.out) if each is not None):
        return _on_numpy(request)
    return _outside_the_graph(request)
