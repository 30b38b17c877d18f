"""Makes an ONNX file fail on the inputs that fastpe would refuse, or that it was not built for.

An export checks only its example. A runtime does not compare two dynamic axes, so it would
broadcast one position over five tokens, where fastpe refuses that call. So the graph tests each
*claim* that the example does not settle. ONNX has no assertion, so the graph reads a zero from
a table of one entry, at an index that is out of range if a claim fails. It adds that zero to a
small input or to the encoding, so that no optimiser can drop it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._call import operations, scalings, values
from .._call.request import Pair, Problem, Request
from . import internals
from .onnx_encoding import is_sure, maximum

#: A bool tensor with one element, or a bool if the export has settled it.
Claim = Any


def _shape(tensor: Tensor) -> Tensor:
    """Return a tensor's shape at run time. The exporter takes sizes of one name to be equal."""
    return torch.onnx.ops.symbolic("Shape", (tensor,), dtype=torch.int64, shape=(tensor.ndim,))


def _size(tensor: Tensor, axis: int) -> Any:
    size = tensor.shape[axis]  # Under the older exporter, this is a tensor already.
    return _shape(tensor)[axis] if isinstance(size, torch.SymInt) else size


def _of_sizes(problem: Problem, request: Request) -> Iterator[Claim]:
    options, arrays = request.options, request.arrays
    main = getattr(arrays, options.operation.tokens_from)

    def in_main(axis: int) -> int:
        return axis + (0 <= problem.channel_axis <= axis)

    tokens = [_size(main, in_main(axis)) for axis in range(len(problem.tokens))]
    for field, array in arrays.given():
        along = getattr(problem.axes, field) or ()
        if array is main:
            free = list(map(in_main, along))
        else:
            # A table, or an embedding matrix, may have any number of rows.
            is_matrix = field in ("source", "table", "cos", "sin") and not along
            free = list(range(array.ndim - 1 if is_matrix else len(along)))
            for own, axis in enumerate(along):
                size, may_share = (
                    _size(array, own),
                    axis not in problem.counted or field in ("cos", "sin"),
                )
                if not (may_share and isinstance(size, int) and size == 1):
                    yield (
                        (size == tokens[axis]) | (size == 1) if may_share else size == tokens[axis]
                    )
        if internals.is_tracing():  # The older exporter lets any axis vary, even a width.
            yield from (n == int(n) for axis, n in enumerate(array.shape) if axis not in free)
    if arrays.cos is not None:
        yield from (_size(arrays.cos, k) == _size(arrays.sin, k) for k in range(arrays.cos.ndim))

    encoding, counted = options.encoding, [tokens[axis] for axis in problem.counted]
    if grid := encoding._whole_grid:
        sizes = grid.shape
        if len(counted) != len(sizes) or grid.prefix:
            sizes = [grid.prefix + math.prod(grid._sizes)]
        yield from (n == size for n, size in zip(counted, sizes, strict=False) if type(size) is int)
    # `at_length` of a size is a constant only because the size has a declared maximum.
    trained = scalings.trained_length(encoding._scaling)
    if trained and (most := maximum(problem.tokens[problem.counted[0]], trained)):
        yield counted[0] <= most


def _of_values(problem: Problem, request: Request) -> Iterator[Claim]:
    offset, offsets, factor = request.offset, request.arrays.offsets, request.arrays.factor
    limit = values.MAX_OFFSET
    if isinstance(offset, torch.SymInt) and not (
        is_sure(offset <= limit) and is_sure(offset >= -limit)
    ):
        yield torch.full((), offset, dtype=torch.int64).abs() <= limit
    if offsets is not None:
        yield (offsets.double().abs() <= limit).all()
    if factor is not None:
        yield (
            factor.to(torch.float64 if problem.dtype == "float64" else torch.float32).abs()
            < math.inf
        )


def of_lengths(pair: Pair) -> list[Claim]:
    """Return the claim about q's length and k's, if their alignment makes one."""
    options, both = pair.queries.options, [each.arrays.source for each in pair]
    if options.align == "start" or any(operations.length(x, options.axis) is None for x in both):
        return []
    of_q, of_k = (_size(x, options.axis) for x in both)
    if internals.is_tracing():
        operations.check_lengths(options.align, of_q, of_k)
    return [of_q == of_k if options.align is None else of_q <= of_k]


def checked(
    problem: Problem, request: Request, others: Iterable[Claim]
) -> tuple[Request, Tensor | None]:
    """Return the request with its checks in the graph, and any zero that its encoding must add."""
    claims = *others, *_of_sizes(problem, request), *_of_values(problem, request)
    if not (unsettled := [each for each in claims if isinstance(each, Tensor)]):
        return request, None
    broken = (~functools.reduce(operator.and_, unsettled)).long()
    zero = broken.new_zeros(1).index_select(0, broken[None])[0]
    for field in ("factor", "offsets", "mask", "ids", "positions", "cos"):
        if (array := getattr(request.arrays, field)) is not None:
            array = array if array.is_floating_point() else array.long()
            return request.having(**{field: array + zero.to(array.dtype)}), None
    if not internals.is_tracing():
        return request, zero
    # The older exporter has claims about every x, and adding to its sizes costs nothing.
    x = request.arrays.source
    return request.having(source=x.reshape([n + zero for n in x.shape])), None
