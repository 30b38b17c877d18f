"""Computing each token's encoding in standard array operations.

The encoding has size 1 on the axes along which tokens share it. For x of shape `(B, S, D)` with
default positions, `of(tokens)` has shape `(1, S, D)`, and broadcasts against x.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastpe_kernels.plan import EncodingKind, Waves

from .._call import shapes
from .._call.names import Array
from .._call.request import Problem, Request, Shape
from .._plan import lowering
from .._plan.waves import waves
from .._spec import parse
from . import phases
from .phases import Digits
from .space import Space, cast, name_of

#: Up to this many coordinates are handled one by one in elementwise operations, because a matrix
#: product may run in a narrower type.
SUMMED_INPUTS = 16


def rates_need_sizes(space: Space, request: Request) -> bool:
    """Return whether the rates depend on a grid's sizes, as they do when `extent` sets its step.

    If they do not, a traced program can leave the sizes symbolic.
    """
    grid = request.options.encoding._whole_grid
    stretched = grid is not None and grid.extent is not None
    return stretched and request.arrays.positions is None and not space.plain_angles


class Tokens(NamedTuple):
    """The positions and the mask of a request's tokens, as arrays of one library.

    The request must have been through `views.normalized`, so that its channels are last. The arrays
    that the methods return have an axis for each token axis, of size 1 where the tokens share a
    value.
    """

    space: Space
    problem: Problem
    request: Request

    @property
    def compute(self) -> str:
        """The name of the dtype in which the arithmetic is done."""
        return "float64" if self.problem.dtype == "float64" else "float32"

    def given(self, field: str) -> Array:
        """Return a per-token input, or None if it is absent. It is not moved to the device."""
        array = getattr(self.request.arrays, field)
        return None if array is None else shapes.spread(self.problem, field, array)

    def number(self) -> Array:
        """Return each token's index along the sequence, or through the grid in row-major order."""
        return self._count(self.problem.counted)

    def shape(self, axes: Sequence[int]) -> Shape:
        """Return the shape of an array that varies only along those token axes."""
        return tuple(n if k in axes else 1 for k, n in enumerate(self.problem.tokens))

    def _count(self, axes: Sequence[int], size: int | None = None) -> Array:
        """Return indices that count through those token axes in row-major order.

        If `size` gives the number of indices, a traced program fails on an input of any other size.
        """
        shape = self.shape(axes)
        return self.space.xp.reshape(
            self.space.count(math.prod(shape) if size is None else size), shape
        )

    def live(self) -> Array:
        """Return which tokens get an encoding, with a last axis of 1, or None if all of them do."""
        mask = self.given("mask")
        live = None if mask is None else self.space.put(mask != 0)
        if prefix := self.request.options.encoding._prefix:
            live = self.number() >= prefix if live is None else live & (self.number() >= prefix)
        return None if live is None else live[..., None]

    def unmasked(self, values: Array) -> Array:
        """Zero the masked positions. One may be NaN, which a product with zero would not cancel."""
        live = self.live()
        return values if live is None else self.space.xp.where(live, values, 0.0)

    def coordinates(self) -> Array:
        """Return each token's coordinates on a last axis, before any offset is added."""
        given, grid = self.given("positions"), self.request.options.encoding._whole_grid
        if given is not None:
            return given if self.problem.coordinates else given[..., None]
        if grid is None:
            return self.number()[..., None]
        xp, counted, sizes = self.space.xp, self.problem.counted, grid._sizes
        if len(counted) == len(grid.shape) and not grid.prefix:
            each = [
                xp.broadcast_to(self._count([axis], size), self.shape(counted))
                for axis, size in zip(counted, grid.shape, strict=True)
            ]
        else:
            cell = abs(self._count(counted, grid.prefix + math.prod(sizes)) - grid.prefix)
            runs = [cell // math.prod(sizes[k + 1 :]) for k in range(len(sizes))]
            each = [run % n for run, n in zip(runs, sizes, strict=True)]
        return xp.stack(each, axis=-1)

    @property
    def offset(self) -> int:
        """The call's offset plus the encoding's start, which is added to every position."""
        return self.request.offset + self.request.options.encoding._start

    def with_offsets(self, whole: Digits) -> Digits:
        """Return the positions `whole` on the device, with all offsets added and carried."""
        whole, offsets = (
            whole.map(self.space.put).plus(phases.of_number(self.offset)),
            self.given("offsets"),
        )
        if offsets is not None:
            whole = whole.plus(phases.of_integers(offsets[..., None]).map(self.space.put))
        return whole.carried()

    def digits(self) -> Digits:
        """Return integer positions as `Digits` on the device, with all offsets added.

        Positions that are known to be small get a single digit, which needs fewer products.
        """
        arrays, count = self.request.arrays, math.prod(self.shape(self.problem.counted))
        counts_up = arrays.positions is None and arrays.offsets is None
        if counts_up and phases.fit_one_digit(self.offset, count):
            return Digits(self.coordinates() + self.offset)
        return self.with_offsets(phases.of_integers(self.coordinates()))

    def by_row(self, dtype: str) -> Array:
        """Return the coordinates plus each batch row's offset. The device must have that dtype."""
        total, offsets = self.space.put(cast(self.coordinates(), dtype)), self.given("offsets")
        return total if offsets is None else total + self.space.put(cast(offsets[..., None], dtype))

    def in_one_number(self, dtype: str) -> Array:
        """Return the positions plus all offsets, as one array of that dtype and not as digits."""
        total = self.by_row(dtype)
        # A tracer might narrow a bare Python number, so the offset becomes a float64 array.
        if dtype == "float64" and isinstance(self.offset, int):
            return (
                total + self.space.put(np.array(self.offset, np.float64)) if self.offset else total
            )
        return total + self.offset

    def waves(self, kind: EncodingKind) -> Waves:
        """Return the rate and the shift of each column, as NumPy arrays."""
        options, encoding = self.request.options, self.request.options.encoding
        if (grid := encoding._whole_grid) and not rates_need_sizes(self.space, self.request):
            encoding = grid._sized([1] * len(grid.shape))
        # Parsing the encoding's text gives a copy of it in which no size is symbolic.
        options = options._replace(encoding=parse(encoding._text))
        return waves(lowering.recipe(options, self.problem, self.request.arrays, kind))


def rows(space: Space, matrix: Array, where: Digits, dtype: str) -> Array:
    """Return the rows of the matrix at the indices `where`, with NaN for an index outside it.

    `where` must have been carried, and must end in an axis of size 1.
    """
    low, middle, high = where.map(lambda each: each[..., 0])
    index = middle << 16 | low
    inside = (high == 0) & (index >= 0) & (index < matrix.shape[0])
    found = cast(space.put(matrix)[index * inside], dtype)
    return space.xp.where(inside[..., None], found, math.nan)


def gathered(space: Space, matrix: Array, index: Array) -> Array:
    """Return rows of the matrix, for a runtime that fails on an index beyond them.

    It would count a negative index from the end, so such an index is moved beyond them too.
    """
    return matrix[space.xp.where(index < 0, 2**31 - 1, index)]


def looked_up(tokens: Tokens, table: Array) -> Array:
    """Return each token's row of a learned table, or of a rotation's cos or sin."""
    space, dtype = tokens.space, tokens.compute
    if name_of(table) == "float64":  # The device may lack float64, so it is cast before it moves.
        table = cast(table, dtype)
    if tokens.problem.axes.cos is not None:
        return space.real(shapes.spread(tokens.problem, "cos", table), dtype)
    if not space.plain_angles:
        return rows(
            space, table, tokens.with_offsets(phases.of_integers(tokens.coordinates())), dtype
        )
    index, live = tokens.in_one_number("int64"), tokens.live()
    return cast(gathered(space, table, (index if live is None else index * live)[..., 0]), dtype)


def _by_column(space: Space, array: Array, axes: np.ndarray | None) -> Array:
    """Map a last axis of coordinates to one of columns. Column k gets coordinate `axes[k]`."""
    if axes is None or array.shape[-1] == 1:
        return array
    if array.shape[-1] > SUMMED_INPUTS:
        return array[..., space.put(axes)]
    chosen, named = array[..., :1], space.put(axes)
    for k in range(1, array.shape[-1]):
        chosen = space.xp.where(named == k, array[..., k : k + 1], chosen)
    return chosen


def integer_phases(tokens: Tokens) -> Array:
    """Return the phases of integer positions, as integers that wrap at one turn."""
    space, found = tokens.space, tokens.waves("integer")
    assert found.rates is not None
    axes = found.axes
    if tokens.request.options.encoding._grid:
        axes = np.array([each.axis for each in found.blocks], np.int32)[found.rows]
    if tokens.compute == "float64":
        rates, shifts = (space.put(each.view(np.int64)) for each in (found.rates, found.shifts))
        return _by_column(space, tokens.in_one_number("int64"), axes) * rates + shifts
    where = tokens.digits().map(lambda each: _by_column(space, each, axes))
    return phases.product(space, where, found.rates) + space.put(phases.top_word(found.shifts))


def _of_integers(tokens: Tokens) -> Array:
    if tokens.space.of_integers is not None:
        return tokens.space.of_integers(tokens)
    return phases.cosine(integer_phases(tokens))


def _of_reals(tokens: Tokens) -> Array:
    """Return the encoding of real positions."""
    space, found = tokens.space, tokens.waves("select")
    assert found.rates is not None
    if tokens.compute == "float64":
        where = _by_column(space, tokens.unmasked(tokens.in_one_number("float64")), found.rows)
        turns = where * space.put(found.rates) + space.put(found.shifts)
        return space.xp.sin((turns - turns.round() + 0.25) * space.put(np.array(math.tau)))
    levels = phases.levels_for(found.rates)
    (whole, *finer), rest = phases.of_reals(tokens.coordinates(), levels)
    phase = space.put(phases.top_word(phases.fractions(found.shifts)))
    for level, each in enumerate(
        [tokens.with_offsets(whole), *(d.map(space.put).carried() for d in finer)]
    ):
        columns = each.map(lambda digit: _by_column(space, digit, found.rows))
        phase = phase + phases.product(space, columns, phases.fractions(found.rates, level))
    last = space.real(np.ldexp(found.rates, -16 * levels), "float32")
    return phases.cosine_with_rest(
        space, phase, _by_column(space, tokens.unmasked(space.put(rest)), found.rows) * last
    )


def _of_points(tokens: Tokens) -> Array:
    """Return Fourier features, whose angles are only as precise as the dtype they are summed in."""
    space, arrays, found = tokens.space, tokens.request.arrays, tokens.waves("select")
    assert found.rows is not None
    dtype = tokens.compute
    points, weights = (
        space.real(each, dtype) for each in (arrays.positions, arrays.fourier_weights)
    )
    if points.shape[-1] > SUMMED_INPUTS:
        angles = points @ weights.T
    else:
        angles = sum(points[..., k : k + 1] * weights[:, k] for k in range(points.shape[-1]))
    if arrays.phase is not None:
        angles = angles + space.real(arrays.phase, dtype)
    angles, quarters = angles[..., space.put(found.rows)], np.rint(4 * found.shifts) % 4
    chosen = space.xp.where(
        space.put(quarters % 2 == 0), space.xp.cos(angles), space.xp.sin(angles)
    )
    return chosen * space.real(np.where((quarters + 1) % 4 < 2, 1.0, -1.0), dtype)


def of(tokens: Tokens) -> Array:
    """Return the encoding of each token, with zeros for the tokens that get none.

    For a rotation by positions, the columns are all its cosines and then all its sines.
    """
    options, arrays, space = tokens.request.options, tokens.request.arrays, tokens.space
    real = arrays.positions is not None and not shapes.is_integer(name_of(arrays.positions))
    if arrays.table is not None:
        found = looked_up(tokens, arrays.table)
    elif space.sinusoids is not None:
        return space.sinusoids(tokens)
    elif options.encoding._weighted:
        amplitude = options.amplitude if arrays.factor is None else arrays.factor
        found = scaled(space, _of_points(tokens), amplitude)
    else:
        found = (_of_reals if real else _of_integers)(tokens)
        found = scaled(space, found, options.full_amplitude)
    found, live = cast(found, tokens.compute), tokens.live()
    return found if live is None else space.xp.where(live, found, 0.0)


def scaled(space: Space, array: Array, factor: Array) -> Array:
    """Multiply by `factor`, which is a number, or a 0-d array on the device or the host."""
    if not hasattr(factor, "shape"):
        if factor == 1:
            return array
        factor = np.array(factor, np.float64)  # A tracer would make a bare float a float32.
    with np.errstate(over="ignore"):
        return array * space.real(factor, name_of(array))
