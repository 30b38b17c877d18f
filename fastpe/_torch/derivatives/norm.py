"""The derivatives of a rotation with an RMSNorm.

An ordinary backward pass is one kernel, whose formulas are in the kernels' `parts/norm.py`. Every
other derivative applies the chain rule: the plain rotation's own rule, at the normed x, and the
norm's derivative in PyTorch's operations.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from fastpe_kernels.plan import SUMMED_ROWS

from ..._arrays.dtypes import short_name
from ..._call import rotations
from ..._call.operations import ROTATE
from ..._call.request import Arrays, Request
from ..._portable import norm
from . import positions, rotation
from .saved import Rule, SavedCall, backward, is_final, wide, with_adjacent_columns

#: The weight's gradient is summed in partial rows, each by one CPU thread or by a few GPU threads.
#: This many keep them all busy.
_ENOUGH_ON_CPU, _ENOUGH_ON_GPU = 64, 16384


def _fused(request: Request, gradient: Tensor, x: Tensor, count: int) -> Request:
    return backward(request.having(source=x), gradient).having(partial_rows=count)


def _fused_vjp(saved: SavedCall, gradient: Tensor) -> dict[str, Tensor]:
    x, weight = saved.arrays.source, saved.arrays.norm_weight
    heads = rotations.heads_apart(saved.options, saved.problem, weight)
    terms = math.prod(saved.problem.tokens) // heads
    least, greatest = (min, max) if type(terms) is int else (torch.sym_min, torch.sym_max)
    if x.is_cpu:
        count = least(terms // 32 + 1, _ENOUGH_ON_CPU)
    else:  # A GPU keeps its sums in float32 throughout, so more terms need more rows.
        count = greatest(least((terms + 7) // 8, _ENOUGH_ON_GPU), terms // SUMMED_ROWS)
    gradient, x = with_adjacent_columns(gradient), with_adjacent_columns(x)
    of_x, partials = saved.derived(_fused, gradient, x, count)
    if weight is None:
        return {"source": of_x}
    if type(count) is int and count * heads == 1:
        return {"source": of_x, "norm_weight": partials.view_as(weight)}
    return {"source": of_x, "norm_weight": partials.view(-1, *weight.shape).sum(0)}


class _Norm:
    """A call's norm at its inputs, in at least float32."""

    def __init__(self, saved: SavedCall) -> None:
        request, problem = saved.request, saved.problem
        x, weight = request.arrays.source, request.arrays.norm_weight
        self.call, self.dtype = (request.options, problem), wide(x.dtype)
        self.weight = None if weight is None else weight.to(self.dtype)
        self.inverse = norm.inverse(*self.call, x.to(self.dtype))
        self.unit = x * self.inverse
        #: The plain rotation, of the normed x.
        self.rotation = saved._replace(
            options=saved.options._replace(operation=ROTATE, norm=None),
            arrays=saved.arrays._replace(source=self.weighted(self.unit), norm_weight=None),
            problem=problem._replace(dtype=short_name(self.dtype)),
        )

    def weighted(self, values: Tensor) -> Tensor:
        result: Tensor = norm.weighted(*self.call, values, self.weight)
        return result

    def through(self, values: Tensor) -> Tensor:
        """Multiply by the Jacobian of `x * inverse`. It is symmetric, so it serves both modes."""
        result: Tensor = values - self.unit * norm.mean(*self.call, values * self.unit)
        return result * self.inverse


def _vjp(saved: SavedCall, gradient: Tensor, wanted: Collection[str]) -> dict[str, Tensor]:
    if is_final() and set(wanted) <= {"source", "norm_weight"} and 0 not in saved.problem.shape:
        return _fused_vjp(saved, gradient)
    at = _Norm(saved)
    found = rotation.RULE.vjp(at.rotation, gradient.to(at.dtype), {*wanted, "source"})
    back = found.pop("source")
    if "source" in wanted:
        found["source"] = at.through(at.weighted(back))
    if at.weight is not None and "norm_weight" in wanted:
        spread = rotations.spread_weight(saved.problem, at.weight).shape
        found["norm_weight"] = (back * at.unit).sum_to_size(spread).reshape(at.weight.shape)
    return found


def _jvp(saved: SavedCall, tangents: Arrays, zero: Tensor) -> Iterator[Tensor]:
    at, terms = _Norm(saved), []
    if tangents.source is not None:
        terms.append(at.weighted(at.through(tangents.source.to(at.dtype))))
    if tangents.norm_weight is not None:
        weight = rotations.spread_weight(saved.problem, tangents.norm_weight)
        terms.append(at.unit * weight.to(at.dtype))
    tangent = sum(terms[1:], terms[0]) if terms else None
    return rotation.RULE.jvp(at.rotation, tangents._replace(source=tangent), zero.to(at.dtype))


_INPUTS = ("source", "norm_weight", "cos", "sin", *positions.WHERE)
RULE = Rule(_vjp, _jvp, dict.fromkeys(_INPUTS, _INPUTS))
