"""The table of operations. No other file tells them apart by name."""

from __future__ import annotations

import dataclasses
from types import MappingProxyType
from typing import Any

import numpy as np

from fastpe_kernels import plan

from .._spec import NO_ENCODING
from . import oracle, points, rotations, shapes, values
from .names import Align, Array
from .request import Arrays, Derivative, Operation, Options, Pair, Request

#: The public names of the inputs, by their fields of `Arrays`: see `Operation.arguments`.
_OF_X = {"source": "x", "table": "encoding", "offsets": "offset", "factor": "scale"}
_OF_POINTS = {"positions": "points", "fourier_weights": "weights", "factor": "amplitude"}


def _through_dropout(request: Request, gradient: Array) -> Request | None:
    if not request.options.drop_below:
        return None
    options = Options(DROPOUT, NO_ENCODING, drop_below=request.options.drop_below)
    return Request(options, Arrays(source=gradient, seed=request.arrays.seed))


def _rotated_back(request: Request, gradient: Array) -> Request:
    return request.having(source=gradient, backwards=not request.options.backwards)


def _through_norm(request: Request, gradient: Array) -> Request:
    x = request.arrays.source
    return _rotated_back(request, gradient).having(operation=NORM_PULLBACK, norm_input=x)


ADD = Operation(
    "add",
    _OF_X,
    tokens_from="source",
    result_like=("source",),
    shape_rule=shapes.sequence,
    combine=plan.ADD,
    formula=oracle.add,
    derivative=Derivative.SUM,
    schema=None,
    backward=_through_dropout,
    in_place=True,
)
#: Scales a gradient or a tangent, and applies the mask of the call that had the same seed.
DROPOUT = dataclasses.replace(
    ADD,
    name="dropout",
    shape_rule=shapes.rows,
    formula=None,
    schema=("source", "seed", "drop_below", "scale", "factor"),
    adjacent_columns=True,
    in_place=False,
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
    schema=None,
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
    schema=None,
    backward=_through_dropout,
)
ENCODE = Operation(
    "encode",
    _OF_X,
    tokens_from="positions",
    result_like=("table", "positions"),
    shape_rule=shapes.sequence,
    combine=plan.WRITE,
    formula=oracle.encode,
    derivative=Derivative.CONCATENATION,  # It concatenates the encoding to an empty source.
    schema=None,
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
    schema=None,
    backward=_rotated_back,
    in_place=True,
)
#: A rotation with an RMSNorm before it. It shares the operator of `ROTATE`.
NORMED_ROTATE = dataclasses.replace(
    ROTATE, derivative=Derivative.NORMED_ROTATION, backward=_through_norm
)
#: Copies of those two whose error messages call the source q or k, as `apply_rotary_qk` does.
_IN_A_PAIR = [
    [dataclasses.replace(row, arguments={**row.arguments, "source": name}) for name in "qk"]
    for row in (ROTATE, NORMED_ROTATE)
]
#: The vjp of `NORMED_ROTATE`. Its source is the gradient of the rotation. Its results are the
#: gradient of x, and `Options.partial_rows` rows that add up to the gradient of the weight.
NORM_PULLBACK = dataclasses.replace(
    ROTATE,
    name="norm_pullback",
    shape_rule=rotations.gradient_of_norm,
    formula=None,
    derivative=None,
    backward=lambda request, gradient: None,
    adjacent_columns=True,
    in_place=False,
    results=2,
)
FEATURES = Operation(
    "features",
    _OF_POINTS,
    tokens_from="positions",
    result_like=("positions",),
    shape_rule=points.features,
    combine=plan.WRITE,
    formula=oracle.features,
    derivative=Derivative.FEATURES,
    schema=None,
)
#: The vjp of `FEATURES`. Its source is the gradient of the features, and its result is the gradient
#: of the points.
PULLBACK = Operation(
    "pullback",
    _OF_POINTS,
    tokens_from="positions",
    result_like=("positions",),
    shape_rule=points.gradient_of_points,
    combine=plan.PULLBACK,
    formula=None,
    derivative=None,
    schema=None,
)
HARMONICS = Operation(
    "harmonics",
    {"positions": "directions"},
    tokens_from="positions",
    result_like=("positions",),
    shape_rule=points.harmonics,
    combine=plan.WRITE,
    formula=oracle.harmonics,
    derivative=Derivative.HARMONICS,
    schema=("positions", "encoding", "backend"),
)


def hash_derivative(request: Request, field: str) -> Request:
    """Returns the request for the derivative of `sum(source * features)` by one of its inputs.

    If the request has a `direction`, the features are first differentiated along that.
    """
    if field == "positions":
        return request.having(operation=HASH_PULLBACK)
    return request.having(operation=HASH if field == "source" else HASH_SCATTER, **{field: None})


def _hash_kernels(request: Request, gradient: Array) -> list[Request]:
    both = (request.having(source=gradient, direction=u) for u in (None, request.arrays.positions))
    return [hash_derivative(each, f) for each in both for f in ("source", "params", "positions")]


HASH = Operation(
    "hash",
    {"positions": "points"},
    tokens_from="positions",
    result_like=("params",),
    shape_rule=points.hash_features,
    combine=plan.WRITE,
    formula=oracle.hash_features,
    derivative=Derivative.HASHING,
    schema=("positions", "params", "encoding", "level_weights", "direction", "backend"),
    other_kernels=_hash_kernels,
)
#: The source of these two is the gradient of the features. Their results are the gradients of the
#: points and of `params`.
HASH_PULLBACK = dataclasses.replace(
    HASH,
    name="hash_pullback",
    result_like=("positions",),
    shape_rule=points.gradient_in_grid,
    combine=plan.PULLBACK,
    formula=None,
    schema=("positions", "params", "source", "encoding", "level_weights", "direction"),
    other_kernels=lambda request, gradient: [],
)
HASH_SCATTER = dataclasses.replace(
    HASH_PULLBACK,
    name="hash_scatter",
    result_like=("source",),
    shape_rule=points.gradient_of_params,
    combine=plan.SCATTER,
    schema=("positions", "source", "encoding", "level_weights", "direction", "partial_rows"),
)

_OF_SEQUENCES = ADD, DROPOUT, CONCAT, EMBED, ENCODE, ROTATE, NORM_PULLBACK
_OF_FIELDS = FEATURES, PULLBACK, HARMONICS, HASH, HASH_PULLBACK, HASH_SCATTER
#: The operations that have a PyTorch operator of their own, by its name.
OPERATIONS = MappingProxyType({each.name: each for each in _OF_SEQUENCES + _OF_FIELDS})


def length(array: Array, axis: Any) -> int | None:
    """Returns the size of an axis, or None if it is missing, which the shape rule refuses later."""
    shape = array.shape if hasattr(array, "shape") else np.shape(array)
    return shape[axis] if values.is_integer(axis) and -len(shape) <= axis < len(shape) else None


def check_lengths(align: Align | None, of_q: int, of_k: int) -> None:
    if align is None and of_q != of_k:
        raise ValueError(
            f"q has {int(of_q)} tokens along seq_axis and k has {int(of_k)}, so their positions "
            'are unclear: pass align="end" to give q the last of k\'s positions, as in cached '
            'decoding, or align="start" to give it the first'
        )
    if align == "end" and of_q > of_k:
        raise ValueError(
            f'q has {int(of_q)} tokens along seq_axis and k has {int(of_k)}, but with align="end" '
            "q must be no longer than k"
        )


def paired(request: Request, keys: Array, out: Array = None, own: Request | None = None) -> Pair:
    """Pairs a rotation of queries with the same rotation of `keys`.

    `own` is the queries' rotation, if they have only some of the rows of the positions, cos or sin.
    If the frequencies depend on the length, the one that ends first gets an `extra_length`, so that
    both are rotated with the same frequencies.
    """
    align, axis = request.options.align, request.options.axis
    of_q, of_k = length(request.arrays.source, axis), length(keys, axis)
    more = after_q = after_k = 0
    if of_q is not None and of_k is not None:
        more = of_k - of_q
        # Under `jit.trace` a size is a tensor. The operator then makes this check when it runs.
        if values.is_integer(more) or align == "end":
            check_lengths(align, of_q, of_k)
    queries = request if own is None else own
    if align == "end" and own is None:
        queries = request.having(offset=request.offset + more)
    elif align == "start" and request.options.encoding._follows_length:
        # This is max(more, 0) without a comparison, which would tie a traced program to one side.
        after_q = (abs(more) + more) // 2
        after_k = after_q - more
    for_q, for_k = _IN_A_PAIR[0 if request.options.norm is None else 1]
    both = {"key_norm_weight": None, "apart": own is not None}
    of_keys = {"source": keys, "norm_weight": request.arrays.key_norm_weight, "out": out}
    return Pair(
        queries.having(operation=for_q, extra_length=after_q, **both),
        request.having(operation=for_k, extra_length=after_k, **of_keys, **both),
    )
