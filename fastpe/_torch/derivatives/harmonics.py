"""The derivatives of spherical harmonics, in PyTorch's operations.

A column is a polynomial in z times a part of `(x + iy)**m`. The derivative of either factor is a
multiple of a neighbouring one, so it needs no new polynomial.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from fastpe_kernels import harmonics

from ..._call.request import Arrays
from .saved import Rule, SavedCall, wide


def _slopes(saved: SavedCall) -> Iterator[tuple[int, int, Any]]:
    """Yield a column, an axis, and the derivative of one by the other, unless that is always 0."""
    given, levels = saved.arrays.positions, math.isqrt(saved.problem.encoded)
    (x, y, z), how = given.to(wide(given.dtype)).unbind(-1), harmonics.Arithmetic()
    of_z, of_xy = harmonics.along(how, z, levels), harmonics.around(how, x, y, levels)
    for column, (n, m) in enumerate(harmonics.indices(levels)):
        size, sign = abs(m), 1 if m > 0 else -1
        if size > 1:
            yield column, 0, of_z[n, size] * size * of_xy[m - sign]
            yield column, 1, of_z[n, size] * (-sign * size) * of_xy[sign - m]
        elif size:
            yield column, int(m < 0), of_z[n, 1]
        if size < n:
            ratio = -math.sqrt((n - size) * (n + size + 1) / (1 if m else 2))
            yield column, 2, of_z[n, size + 1] * ratio * of_xy[m]


def _vjp(saved: SavedCall, gradient: Tensor, _wanted: Collection[str]) -> dict[str, Tensor]:
    columns = gradient.to(wide(gradient.dtype)).movedim(-1, 0).contiguous().unbind()
    totals = [torch.zeros_like(columns[0])] * 3
    for column, axis, slope in _slopes(saved):
        totals[axis] = totals[axis] + columns[column] * slope
    return {"positions": torch.stack(totals, -1)}


def _jvp(saved: SavedCall, tangents: Arrays, zero: Tensor) -> Iterator[Tensor]:
    steps = tangents.positions.to(wide(zero.dtype)).unbind(-1)
    totals = [torch.zeros_like(steps[0])] * saved.problem.encoded
    for column, axis, slope in _slopes(saved):
        totals[column] = totals[column] + steps[axis] * slope
    yield torch.stack(totals, -1)


RULE = Rule(_vjp, _jvp, {"positions": ("positions",)})
