"""A hash grid in standard array operations. The kernels' `parts/hashing.py` explains the formula.

The arrays here have the points' leading axes, then an axis of levels, and then one of corners. All
integers are int32, whose products wrap as the formula's uint32 do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .._call.names import Array
from .._call.request import Request
from ..hash_grid import HashGrid
from .encoding import Tokens
from .space import Space, cast, name_of


class Corners:
    """The corners around a request's points, in the levels that `chosen` selects."""

    def __init__(self, space: Space, request: Request, dtype: str, chosen: slice = slice(None)):
        grid, (_, arrays, *_), xp = request.options.encoding, request, space.xp
        assert isinstance(grid, HashGrid)
        self.space, self.grid, self.dtype, self.levels = space, grid, dtype, grid._levels[chosen]
        precise = "float64" if name_of(arrays.positions) == "float64" else "float32"
        scales = space.put(np.array([[each.scale] for each in self.levels], precise))
        place = space.real(arrays.positions, precise)[..., None, :] * scales + 0.5
        self.finite = (abs(place) < math.inf).all(-1)[..., None]
        place = xp.where(self.finite, place, 0.0)
        floor = xp.floor(space.detach(place))
        self.fraction, self.scales = cast(place - floor, dtype), cast(scales, dtype)
        inside = cast(xp.clip(xp.where(floor < 2.0**31, floor, 0.0), -(2.0**31), None), "int32")
        self.lowest = xp.where(floor < 2.0**31, inside, self._integers([2**31 - 1]))
        self.gains = cast(self.finite, dtype)
        if arrays.level_weights is not None:
            self.gains = self.gains * space.real(arrays.level_weights, dtype)[chosen, None]

    def _integers(self, values: Sequence[int]) -> Array:
        """Return a column of int32, with a row for each level."""
        wrapped = np.array(values, np.int64).astype(np.uint32).view(np.int32)
        return cast(self.space.put(wrapped[:, None]), "int32")

    def rows(self) -> Array:
        """Return each corner's row, counted from the first of the chosen levels."""
        xp, levels = self.space.xp, self.levels
        multipliers = zip(*map(self.grid._multipliers, levels), strict=True)
        # `a ^ b` is `a + b - 2 * (a & b)`, a form that the older ONNX exporter can write too.
        carries, index = self._integers([2 * each.hashed for each in levels]), self._integers([0])
        for axis, multiplier in enumerate(map(self._integers, multipliers)):
            low = self.lowest[..., axis : axis + 1] * multiplier
            terms = [index + each - carries * (index & each) for each in (low, low + multiplier)]
            index = xp.concatenate(terms, -1)
        # A negative index stands for one that is 2**32 greater.
        rows, lacking = (
            self._integers([count(each.rows) for each in levels])
            for count in (lambda n: n, lambda n: n - 2**32 % n)
        )
        index = xp.where(index < 0, index % rows - lacking, index) % rows
        return index + self._integers([each.first - levels[0].first for each in levels])

    def _share(self, axis: int, order: int) -> Array:
        """Return the upper corner's share along an axis, or a derivative of it by the point."""
        t, smooth = self.fraction[..., axis : axis + 1], self.grid.interpolation == "smoothstep"
        terms = np.polynomial.Polynomial([0, 0, 3, -2] if smooth else [0, 1]).deriv(order).coef
        total = 0 * t + float(terms[-1])
        for term in terms[-2::-1]:
            total = total * t + float(term)
        return total * self.scales**order if order else total

    def weights(self, directions: Sequence[Array] = (), axes: Sequence[int] = ()) -> Array:
        """Return each corner's weight, differentiated along each of the directions and the axes."""
        if directions:
            (direction, *others), every = directions, range(self.grid.in_dim)
            steps = self.space.real(direction, self.dtype)[..., None, None]
            return sum(steps[..., k, :, :] * self.weights(others, (*axes, k)) for k in every)
        found = self.gains
        for axis in range(self.grid.in_dim):
            share = self._share(axis, axes.count(axis))
            low = -share if axis in axes else 1 - share
            found = self.space.xp.concatenate([found * low, found * share], -1)
        return found

    def table_rows(self, params: Array) -> Array:
        """Return the features at each corner, on a last axis."""
        table = self.space.real(params, self.dtype).reshape(-1, self.grid.features)
        rows = self.rows() + self.levels[0].first
        return table[cast(rows, "int64") if self.space.plain_angles else rows]


def features(tokens: Tokens) -> Array:
    space, problem, request = tokens
    corners, direction = Corners(space, request, tokens.compute), request.arrays.direction
    weights = corners.weights([] if direction is None else [direction])
    found = (weights[..., None] * corners.table_rows(request.arrays.params)).sum(-2)
    if direction is None:
        found = space.xp.where(corners.finite, found, math.nan)
    return found.reshape(*found.shape[:-2], problem.encoded)
