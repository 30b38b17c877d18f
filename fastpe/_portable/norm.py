"""A rotation's RMSNorm in standard array operations."""

from __future__ import annotations

from .._call import rotations
from .._call.names import Array
from .._call.request import Options, Problem
from .space import contiguous


def mean(options: Options, problem: Problem, values: Array) -> Array:
    """Return the mean of each group of values that the norm takes together."""
    # A library adds in the order of memory, so other strides would round differently.
    return contiguous(values).mean(axis=rotations.mean_axes(options, problem), keepdims=True)


def inverse(options: Options, problem: Problem, x: Array) -> Array:
    """Return 1 over the root mean square of x, which must be float32 or wider."""
    assert options.norm is not None
    return (mean(options, problem, x * x) + options.norm.eps) ** -0.5


def weighted(options: Options, problem: Problem, values: Array, weight: Array) -> Array:
    """Multiply by the norm's weight plus its offset, if there is a weight."""
    assert options.norm is not None
    if weight is None:
        return values
    return values * (rotations.spread_weight(problem, weight) + options.norm.weight_offset)
