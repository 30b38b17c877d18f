"""The table of operations. No other file tells them apart by name."""

from __future__ import annotations

import dataclasses
from types import MappingProxyType

import numpy as np

from fastpe_kernels import plan

from . import oracle, rotations, shapes
from .names import Array
from .request import Derivative, Operation, Pair, Request

_OF_X = {"source": "x", "table": "encoding", "offsets": "offset", "factor": "scale"}
_OF_POINTS = {"positions": "points", "weights": "weights", "factor": "amplitude"}

ADD = Operation(
    "add",
    _OF_X,
    tokens_from="source",
    result_like=("source",),
    shape_rule=shapes.sequence,
    combine=plan.ADD,
    formula=oracle.add,
    derivative=Derivative.SUM,
    in_place=True,
)
CONCAT = Operation(
    "concat",
    _OF_X,
    tokens_from="source",
    result_like=("source",),
    shape_rule=shapes.sequence,
    combine=plan.WRITE,
    formula=oracle.concat,
    derivative=Derivative.CONCATENATION,
)
EMBED = Operation(
    "embed",
    _OF_X | {"source": "weight"},
    tokens_from="ids",
    result_like=("source",),
    shape_rule=shapes.sequence,
    combine=plan.ADD,
    formula=oracle.add,
    derivative=Derivative.LOOKUP,
)
ENCODE = Operation(
    "encode",
    _OF_X,
    tokens_from="positions",
    result_like=("table", "positions"),
    shape_rule=shapes.sequence,
    combine=plan.WRITE,
    formula=oracle.encode,
    derivative=Derivative.CONCATENATION,  # to nothing
)
ROTATE = Operation(
    "rotate",
    _OF_X | {"cos": "cos", "sin": "sin"},
    tokens_from="source",
    result_like=("source",),
    shape_rule=rotations.shape_rule,
    combine=plan.ROTATE,
    formula=oracle.rotate,
    derivative=Derivative.ROTATION,
    in_place=True,
)
#: The same, under the names that `apply_rotary_qk` has for x.
_OF_QUERIES, _OF_KEYS = (
    dataclasses.replace(ROTATE, arguments={**ROTATE.arguments, "source": name}) for name in "qk"
)
FEATURES = Operation(
    "features",
    _OF_POINTS,
    tokens_from="positions",
    result_like=("positions",),
    shape_rule=shapes.features,
    combine=plan.WRITE,
    formula=oracle.features,
    derivative=Derivative.FEATURES,
)
#: The gradient of the points, given that of their features as the source.
PULLBACK = Operation(
    "pullback",
    _OF_POINTS,
    tokens_from="positions",
    result_like=("positions",),
    shape_rule=shapes.gradient_of_points,
    combine=plan.PULLBACK,
    formula=None,
    derivative=None,
)

OPERATIONS = MappingProxyType(
    {each.name: each for each in (ADD, CONCAT, EMBED, ENCODE, ROTATE, FEATURES, PULLBACK)}
)


def _length(array: Array, axis: int) -> int:
    """0 if it has no such axis, which the shape rule will refuse."""
    shape = array.shape if hasattr(array, "shape") else np.shape(array)
    return shape[axis] if -len(shape) <= axis < len(shape) else 0


def paired(request: Request, keys: Array, out: Array = None) -> Pair:
    """A rotation of queries, and the same one of keys."""
    after_q = after_k = 0
    if shapes.follows_length(request.options.encoding):
        axis = request.options.axis
        more = _length(keys, axis) - _length(request.arrays.source, axis)
        # This is max(more, 0) without a comparison, which would tie a traced program to one side.
        after_q = (abs(more) + more) // 2
        after_k = after_q - more
    return Pair(
        request.having(operation=_OF_QUERIES, extra_length=after_q),
        request.having(operation=_OF_KEYS, source=keys, out=out, extra_length=after_k),
    )
