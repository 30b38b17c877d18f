"""The values of ids and positions, read on the host: their exact check, and their range."""

from __future__ import annotations

import functools
import math
import operator
from types import ModuleType

import numpy as np

from .._arrays.registry import compute, host_values
from .._call import values
from .._call.names import Array
from .._call.request import Problem, Request
from .._call.shapes import looks_up, spread
from .._portable.space import cast, name_of
from ..encodings import Rotary


def _values_of(problem: Problem, request: Request, field: str) -> Array:
    """With size 1 on each broadcast axis, which may stand for more values than could be read."""
    array = getattr(request.arrays, field)
    if array is None:
        return None
    array = spread(problem, field, host_values(array))
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def position_range(problem: Problem, request: Request) -> tuple[float, float]:
    """The least and the greatest position of the unmasked tokens; the reverse if there are none."""
    positions, offsets, mask = (
        _values_of(problem, request, field) for field in ("positions", "offsets", "mask")
    )
    length = 1
    if positions is None:
        length = problem.tokens[problem.counted[0]]
        if mask is not None:
            shape = [n if k in problem.counted else 1 for k, n in enumerate(problem.tokens)]
            positions, length = np.arange(length).reshape(shape), 1
    if positions is None:
        positions = offsets
    elif offsets is not None:
        offsets = offsets[..., None] if problem.coordinates else offsets
        positions = positions.astype(np.float64) + offsets  # mixed integer types could wrap
    if positions is None:
        return request.offset, request.offset + length - 1
    if mask is not None:
        positions, mask = np.broadcast_arrays(positions, mask)
        positions = positions[mask != 0]
    if positions.dtype.kind not in "iu":
        positions = positions[np.isfinite(positions)].astype(np.float64)
    if positions.size == 0:
        return 0, -1
    least, greatest = positions.min().item(), positions.max().item()
    return least + request.offset, greatest + request.offset + length - 1


def length(problem: Problem, request: Request) -> int:
    """One more than the greatest position."""
    greatest = position_range(problem, request)[1]
    return math.floor(greatest) + 1 + int(request.options.extra_length)


def is_longer(problem: Problem, request: Request, limit: int) -> Array:
    """Whether `length` is over the limit, as a 0-d array on x's device. The host does not wait."""
    first = limit - request.offset - request.options.extra_length
    if request.arrays.positions is None:
        first -= problem.tokens[problem.counted[0]] - 1

    def any_from_first(xp: ModuleType, _x: Array, *given: Array) -> Array:
        terms: list[Array] = []
        for field, each in zip(("positions", "offsets"), given, strict=True):
            if each is not None:  # A narrow type could wrap, in the sum or in the comparison.
                each = each if name_of(each) == "int64" else cast(each, "float64")
                each = spread(problem, field, each)
                terms.append(each[..., None] if terms and problem.coordinates else each)
        total = functools.reduce(operator.add, terms)
        beyond = total >= first
        return (beyond if name_of(total) == "int64" else beyond & xp.isfinite(total)).any()

    arrays = request.arrays
    return compute(any_from_first, arrays.source, arrays.positions, arrays.offsets)


def at_its_length(problem: Problem, request: Request) -> Request:
    """With a scaling that follows the length fixed at this call's."""
    rotary = request.options.encoding
    assert isinstance(rotary, Rotary)
    return request.having(encoding=rotary.at_length(length(problem, request)))


def _check_rows(what: str, least: float, greatest: float, name: str, rows: int) -> None:
    if least < 0 or greatest >= rows:
        raise IndexError(
            f"{what} {int(least if least < 0 else greatest)} is outside {name}, whose rows are "
            f"0 to {rows - 1}"
        )


def check(problem: Problem, request: Request) -> None:
    arrays = request.arrays
    if arrays.factor is not None:
        values.check_finite(request.options.name("factor"), float(host_values(arrays.factor)))
    if arrays.offsets is not None:
        offsets = _values_of(problem, request, "offsets")
        for extreme in (offsets.min(), offsets.max()):
            values.within_reach("offset", int(extreme))
    if arrays.ids is not None:
        ids = _values_of(problem, request, "ids")
        _check_rows("id", int(ids.min()), int(ids.max()), "weight", arrays.source.shape[0])
    if looks_up(request.options, problem, arrays):
        rows, name = arrays.table.shape[-2], "the learned table" if arrays.phase is None else "cos"
        _check_rows("position", *position_range(problem, request), name, rows)
