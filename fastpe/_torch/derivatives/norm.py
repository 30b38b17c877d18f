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
from ..._call.request import Arrays
from ..._portable import norm
from . import positions, rotation
from .saved import Rule, SavedCall, is_final, wide

#: The weight's gradient is summed in partial rows, each by one CPU thread or by a few GPU threads.
#: This many keep them all busy.
_ENOUGH_ON_CPU, _ENOUGH_ON_GPU = 64, 16384


def _fused_vjp(saved: SavedCall, gradient: Tensor) -> dict[str, Tensor]:
    request = saved.request
    x, weight = request.arrays.source, request.arrays.norm_weight
    heads = rotations.heads_apart(request.options, saved.problem, weight)
    terms = math.prod(saved.problem.tokens) // heads
    if x.is_cpu:
        count = torch.sym_min(terms // 32 + 1, _ENOUGH_ON_CPU)
    else:  # A GPU keeps its sums in float32 throughout, so more terms need more rows.
        count = torch.sym_max(torch.sym_min((terms + 7) // 8, _ENOUGH_ON_GPU), terms // SUMMED_ROWS)
    of_x, partials = saved.backward(gradient, partial_rows=count)
    if weight is None:
        return {"source": of_x}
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
            request=request.having(
                operation=ROTATE, source=self.weighted(self.unit), norm=None, norm_weight=None
            ),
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
        return {name: each for name, each in _fused_vjp(saved, gradient).items() if name in wanted}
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
