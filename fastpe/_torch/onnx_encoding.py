"""Each token's encoding, in the operations that an ONNX runtime does fastest.

An exact value needs a float64 sine, which takes a hundred times as long as reading it from a table.
So integer positions are looked up. The graph holds the table's formula, which depends on no input,
and the runtime evaluates that once, when it loads the file. For `add_positional(x)`:

    x + table[:length]                         # The length is fixed, or has a declared maximum.
    x + cat([table[near], formula(far)])       # It has none, or the positions are an input.

The layers of a model write the same formula, so the exporter and the runtime keep only one of them.
"""

from __future__ import annotations

import bisect
import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._portable.encoding import SUMMED_INPUTS, Tokens, scaled
from .._portable.space import Space, cast
from ..encodings import Grid
from . import internals
from .symbols import is_symbolic

#: A declared maximum gets a table of up to this many values, which take 64 MiB in float32.
_LARGEST_TABLE = 2**24
#: Any other table keeps to both of these limits, so it has 4096 rows at width 512.
_USUAL_TABLE, _USUAL_ROWS = 2**21, 2**14
#: Computing this many values takes no longer than finding out whether a table has them.
_FEW_VALUES = 2**11


def is_sure(claim: bool | torch.SymBool) -> bool:
    """Return whether a claim about sizes holds for all that were declared. This adds no guard."""
    return torch.fx.experimental.symbolic_shapes.statically_known_true(claim)


def maximum(number: int, limit: int) -> int | None:
    """Return the least bound that a size is known to keep to, or None if that is above `limit`."""
    if not is_symbolic(number):  # Under the older exporter a size is a tensor, with no bound.
        return number if isinstance(number, int) and number <= limit else None
    bound = bisect.bisect_left(range(limit + 1), True, key=lambda n: is_sure(number <= n))
    return bound if bound <= limit else None


def _project(space: Space, coordinates: Tensor, axes: np.ndarray, rates: np.ndarray) -> Tensor:
    """Return a column for each rate, in which it multiplies the coordinate that `axes` names."""
    count = int(coordinates.shape[-1])
    found: Tensor
    if count == 1:
        found = coordinates * space.put(rates)
    elif count <= SUMMED_INPUTS:  # Up to here, a product with zeros is faster than a gather.
        found = coordinates @ space.put(rates * (axes == np.arange(count)[:, None]))
    else:
        found = coordinates[..., space.put(axes)] * space.put(rates)
    return found


class _Formula(NamedTuple):
    """The columns `sin(coordinates[axes] * rates + shifts)`, in radians, times the amplitude."""

    tokens: Tokens
    axes: np.ndarray
    rates: np.ndarray
    shifts: np.ndarray

    def at(self, coordinates: Tensor) -> Tensor:
        """Compute the columns. Runtimes have long had a float64 sine, but not a cosine."""
        space, amplitude = self.tokens.space, self.tokens.request.options.full_amplitude
        angles = _project(space, coordinates.double(), self.axes, self.rates)
        sines = scaled(space, torch.sin(angles + space.put(self.shifts)), amplitude)
        found: Tensor = cast(sines, self.tokens.compute)
        return found

    def along(self, axis: int) -> _Formula:
        """Return the formula of one coordinate, with zeros in the columns of the others."""
        own = self.axes == axis
        return self._replace(rates=self.rates * own, shifts=self.shifts * own)

    def table(self, first: int, rows: int) -> Tensor:
        return self.at(self.tokens.space.count(rows)[:, None] + first)

    def rows_for(self, length: int) -> int | None:
        """Return the rows that a length needs, or None if it has no maximum of ordinary size."""
        return maximum(length, _LARGEST_TABLE // len(self.rates))


def _looked_up(formula: _Formula, positions: Tensor, first: int, length: int) -> Tensor:
    """Return the rows of `first + positions`, which are a vector of any integers.

    A table of at least `length` rows, if that has a maximum, serves them up to the first one that
    it lacks. The rest are computed. There usually are none, and that costs next to nothing.
    """
    width = len(formula.rates)
    if maximum(positions.shape[0], _FEW_VALUES // width) is not None:
        return formula.at(positions[:, None] + first)
    rows = max(formula.rows_for(length) or 0, min(_USUAL_TABLE // width, _USUAL_ROWS))
    lacking = positions != positions.clamp(0, rows - 1)
    count: Any = (lacking.long().cumsum(0) == 0).sum()
    if not internals.is_tracing():  # The older exporter slices by a tensor, the newer by a size.
        count = count.item()
    near = formula.table(first, rows).index_select(0, positions[:count])
    return torch.cat([near, formula.at(positions[count:, None] + first)])


def _counted(formula: _Formula, offset: int, length: int) -> Tensor:
    """Return the rows of `length` positions that count up from `offset`."""
    count = formula.tokens.space.count
    if not isinstance(offset, int):
        return _looked_up(formula, count(length) + offset, 0, offset + length)
    if isinstance(length, int):
        return formula.table(offset, length)
    if rows := formula.rows_for(length):
        # A longer input fails, because too few rows come back. A single one would be broadcast.
        return formula.table(offset, max(rows, 2))[:length]
    return _looked_up(formula, count(length), offset, length)


def _of_grid(formula: _Formula, grid: Grid) -> Tensor:
    """Return a grid's encoding as a sum over its axes, each of which needs only its own length."""
    space, problem, _ = formula.tokens
    sizes, parts, width = grid.shape, [], len(formula.rates)
    if len(problem.counted) == len(sizes) and not grid.prefix:
        given = (problem.tokens[axis] for axis in problem.counted)
        sizes = [n if size is None else size for size, n in zip(sizes, given, strict=True)]
    for axis, size in enumerate(sizes):
        assert size is not None
        if grid.extent is None:
            rows = _counted(formula.along(axis), 0, size)
        else:  # The rates hold the whole extent, so a coordinate is a fraction of its axis.
            rows = formula.along(axis).at(space.count(size)[:, None].double() / size)
        parts.append(rows[(slice(None), *[None] * (len(sizes) - 1 - axis))])
    cells: Tensor = functools.reduce(operator.add, parts)
    if grid.prefix:
        cells = torch.cat([cells.new_zeros(grid.prefix, width), cells.reshape(-1, width)])
    return cells.reshape(*formula.tokens.shape(problem.counted), width)


def _of_positions(tokens: Tokens) -> Tensor:
    """Return a sinusoidal or rotary encoding, which is rounded only once, from float64."""
    problem, (options, arrays, *_), found = tokens.problem, tokens.request, tokens.waves("select")
    assert found.rows is not None and found.rates is not None
    formula = _Formula(tokens, found.rows, found.rates * math.tau, (found.shifts + 0.25) * math.tau)
    given, offset = arrays.positions, tokens.offset
    if given is not None and (problem.coordinates or given.is_floating_point()):
        rows = formula.at(tokens.unmasked(tokens.in_one_number("float64")))
    elif grid := options.encoding._whole_grid:
        rows = _of_grid(formula, grid)
        if arrays.mask is None:
            return rows  # The rows of its prefix are zeros already.
    elif given is None and arrays.offsets is None:
        (axis,), axes = problem.counted, range(len(problem.tokens))
        rows = _counted(formula, offset, problem.tokens[axis])
        rows = rows[tuple(slice(None) if k == axis else None for k in axes)]
    else:
        fixed = isinstance(offset, int)
        positions = tokens.by_row("int64") if fixed else tokens.in_one_number("int64")
        length = math.prod(tokens.shape(problem.counted))
        rows = _looked_up(formula, positions.flatten(), offset if fixed else 0, length)
        rows = rows.reshape(*positions.shape[:-1], len(found.rates))
    live = tokens.live()
    return rows if live is None else rows * live


def _of_points(tokens: Tokens) -> Tensor:
    """Return Fourier or NeRF features.

    Points have no table. Their angles are summed and reduced to one turn in float64, and only then
    rounded, so that the sines can be float32 ones, which take a quarter of the time.
    """
    space, (options, arrays, *_), found = tokens.space, tokens.request, tokens.waves("select")
    assert found.rows is not None and found.rates is not None
    twins, half = found.twins if tokens.compute == "float32" else None, len(found.rows) // 2
    columns, shifts = slice(None), found.shifts + 0.25
    if twins is not None:  # A sine shares the angle of its cosine, so only those are needed.
        pairs, second = twins.pairing == "pairs", int(twins.sine_first)
        columns = slice(second, None, 2) if pairs else slice(second * half, (second + 1) * half)
        shifts = found.shifts[columns]
    points, rows = arrays.positions.double(), found.rows[columns]
    if arrays.fourier_weights is None:
        turns = _project(space, points, rows, found.rates[columns])
    else:
        weights = space.real(arrays.fourier_weights, "float64")[space.put(rows)]
        turns = points @ scaled(space, weights, 1 / math.tau).T
    offsets = space.put(shifts) if shifts.any() else None
    if arrays.phase is not None:
        phase = scaled(space, space.real(arrays.phase, "float64"), 1 / math.tau)
        offsets = space.put(shifts) + (phase[space.put(rows)] if phase.ndim else phase)
    if offsets is not None:
        turns = turns + offsets
    angles = cast(scaled(space, turns - turns.round(), math.tau), tokens.compute)
    result = angles.sin()
    if twins is not None:
        both = [result, angles.cos()][:: 1 if twins.sine_first else -1]
        result = torch.stack(both, -1).flatten(-2) if pairs else torch.cat(both, -1)
    amplitude = options.amplitude if arrays.factor is None else arrays.factor
    features: Tensor = scaled(space, result, amplitude)
    return features


def of(tokens: Tokens) -> Tensor:
    """Return what the portable backend's `encoding.of` does, for any but a learned encoding."""
    return (_of_points if tokens.request.options.encoding._of_points else _of_positions)(tokens)
