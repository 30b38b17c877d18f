"""The encoding of each token, with 1 on the axes that share it."""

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
from .._spec import Fourier, parse
from ..encodings import Grid
from . import phases
from .phases import Digits
from .space import Space, cast, name_of

#: Up to this many coordinates are summed in turn, as a matrix product may run in a narrower type.
_SUMMED_INPUTS = 16


def rates_need_sizes(space: Space, request: Request) -> bool:
    """If not, a traced program can leave a grid's sizes symbolic."""
    grid = request.options.encoding
    stretched = isinstance(grid, Grid) and grid.extent is not None
    return stretched and request.arrays.positions is None and not space.plain_angles


class Tokens(NamedTuple):
    """Those of a request as `views.plain` has it."""

    space: Space
    problem: Problem
    request: Request

    @property
    def compute(self) -> str:
        return "float64" if self.problem.dtype == "float64" else "float32"

    def given(self, field: str) -> Array:
        """Where the caller has it."""
        array = getattr(self.request.arrays, field)
        return None if array is None else shapes.spread(self.problem, field, array)

    def number(self) -> Array:
        """Along the sequence, or through the grid."""
        return self._count(self.problem.counted)

    def _shape(self, axes: Sequence[int]) -> Shape:
        return tuple(n if k in axes else 1 for k, n in enumerate(self.problem.tokens))

    def _count(self, axes: Sequence[int], size: int | None = None) -> Array:
        """Through those axes. Given their `size`, a traced program fails at any other."""
        shape = self._shape(axes)
        return self.space.xp.reshape(
            self.space.count(math.prod(shape) if size is None else size), shape
        )

    def live(self) -> Array:
        """Which get an encoding, on a last axis of 1, or None for all."""
        mask = self.given("mask")
        live = None if mask is None else self.space.put(mask != 0)
        if prefix := getattr(self.request.options.encoding, "prefix", 0):
            live = self.number() >= prefix if live is None else live & (self.number() >= prefix)
        return None if live is None else live[..., None]

    def coordinates(self) -> Array:
        """Before any offset, on a last axis."""
        given, grid = self.given("positions"), self.request.options.encoding
        if given is not None:
            return given if self.problem.coordinates else given[..., None]
        if not isinstance(grid, Grid):
            return self.number()[..., None]
        xp, counted, sizes = self.space.xp, self.problem.counted, grid._sizes
        if len(counted) == len(grid.shape) and not grid.prefix:
            sizes = tuple(self.problem.tokens[axis] for axis in counted)
            each = [
                xp.broadcast_to(self._count([axis], size), self._shape(counted))
                for axis, size in zip(counted, grid.shape, strict=True)
            ]
        else:
            cell = abs(self._count(counted, grid.prefix + math.prod(sizes)) - grid.prefix)
            runs = [cell // math.prod(sizes[k + 1 :]) for k in range(len(sizes))]
            # ONNX's exporter has no remainder by a symbolic size.
            each = [run - run // n * n for run, n in zip(runs, sizes, strict=True)]
        if grid.extent is not None and self.space.plain_angles:  # as shares of the extent
            each = [cast(cell, "float64") / n for cell, n in zip(each, sizes, strict=True)]
        return xp.stack(each, axis=-1)

    @property
    def offset(self) -> int:
        return self.request.offset + lowering.start(self.request.options)

    def moved(self, whole: Digits) -> Digits:
        """On the device, with the offsets added."""
        whole, offsets = (
            whole.map(self.space.put).plus(phases.of_number(self.offset)),
            self.given("offsets"),
        )
        if offsets is not None:
            whole = whole.plus(phases.of_integers(offsets[..., None]).map(self.space.put))
        return whole.carried()

    def digits(self) -> Digits:
        """Of integer positions, `moved`. Those that are known to be small need fewer products."""
        arrays, count = self.request.arrays, math.prod(self._shape(self.problem.counted))
        counts_up = arrays.positions is None and arrays.offsets is None
        if counts_up and phases.fit_one_digit(self.offset, count):
            return Digits(self.coordinates() + self.offset)
        return self.moved(phases.of_integers(self.coordinates()))

    def by_row(self, dtype: str) -> Array:
        """The coordinates and each batch row's offset, for a device that has that type."""
        total, offsets = self.space.put(cast(self.coordinates(), dtype)), self.given("offsets")
        return total if offsets is None else total + self.space.put(cast(offsets[..., None], dtype))

    def in_one_number(self, dtype: str) -> Array:
        """`by_row`, with the offset that all share."""
        total = self.by_row(dtype)
        if dtype == "float64" and isinstance(self.offset, int):  # which a tracer might narrow
            return (
                total + self.space.put(np.array(self.offset, np.float64)) if self.offset else total
            )
        return total + self.offset

    def waves(self, kind: EncodingKind) -> Waves:
        options, encoding = self.request.options, self.request.options.encoding
        if isinstance(encoding, Grid) and not rates_need_sizes(self.space, self.request):
            encoding = encoding._sized([1] * len(encoding.shape))
        options = options._replace(encoding=parse(encoding._text))  # with no symbolic size
        return waves(lowering.recipe(options, self.problem, self.request.arrays, kind))


def rows(space: Space, matrix: Array, where: Digits, dtype: str) -> Array:
    """`where` is carried, and ends in an axis of 1. A row outside the matrix is NaN."""
    low, middle, high = where.map(lambda each: each[..., 0])
    index = middle << 16 | low
    inside = (high == 0) & (index >= 0) & (index < matrix.shape[0])
    found = cast(space.put(matrix)[index * inside], dtype)
    return space.xp.where(inside[..., None], found, math.nan)


def looked_up(tokens: Tokens, table: Array) -> Array:
    """Of a learned table, or of a rotation's cos or sin."""
    space, dtype = tokens.space, tokens.compute
    if name_of(table) == "float64":  # which the device may lack
        table = cast(table, dtype)
    if tokens.problem.axes.cos is not None:
        return space.real(table, dtype)
    if not space.plain_angles:
        return rows(space, table, tokens.moved(phases.of_integers(tokens.coordinates())), dtype)
    index, live = tokens.in_one_number("int64"), tokens.live()
    return cast(table[(index if live is None else index * live)[..., 0]], dtype)


def _by_column(space: Space, array: Array, axes: np.ndarray | None) -> Array:
    """From a last axis of coordinates to one of columns, each of which has one of them."""
    if axes is None or array.shape[-1] == 1:
        return array
    if array.shape[-1] > _SUMMED_INPUTS:
        return array[..., space.put(axes)]
    chosen, named = array[..., :1], space.put(axes)
    for k in range(1, array.shape[-1]):
        chosen = space.xp.where(named == k, array[..., k : k + 1], chosen)
    return chosen


def _of_integers(tokens: Tokens) -> Array:
    space, found = tokens.space, tokens.waves("integer")
    assert found.rates is not None
    axes = found.axes
    if shapes.grid_of(tokens.request.options.encoding):
        axes = np.array([each.axis for each in found.blocks], np.int32)[found.rows]
    if tokens.compute == "float64":
        rates, shifts = (space.put(each.view(np.int64)) for each in (found.rates, found.shifts))
        return phases.cosine(
            _by_column(space, tokens.in_one_number("int64"), axes) * rates + shifts, 64
        )
    where = tokens.digits().map(lambda each: _by_column(space, each, axes))
    phase = phases.product(space, where, found.rates)
    return phases.cosine(phase + space.put(phases.top_word(found.shifts)), 32)


def _of_reals(tokens: Tokens) -> Array:
    space, found = tokens.space, tokens.waves("select")
    assert found.rates is not None

    def unmasked(values: Array) -> Array:
        """A masked position may be NaN, which times a zero gradient would still be NaN."""
        live = tokens.live()
        return values if live is None else space.xp.where(live, values, 0.0)

    if space.plain_angles or tokens.compute == "float64":
        where = _by_column(space, unmasked(tokens.in_one_number("float64")), found.rows)
        return _of_turns(space, where * space.put(found.rates) + space.put(found.shifts))
    levels = phases.levels_for(found.rates)
    (whole, *finer), rest = phases.of_reals(tokens.coordinates(), levels)
    phase = space.put(phases.top_word(phases.fractions(found.shifts)))
    for level, each in enumerate(
        [tokens.moved(whole), *(d.map(space.put).carried() for d in finer)]
    ):
        columns = each.map(lambda digit: _by_column(space, digit, found.rows))
        phase = phase + phases.product(space, columns, phases.fractions(found.rates, level))
    last = space.real(np.ldexp(found.rates, -16 * levels), "float32")
    return phases.cosine_with_rest(
        space, phase, _by_column(space, unmasked(space.put(rest)), found.rows) * last
    )


def _of_turns(space: Space, turns: Array) -> Array:
    """ONNX's runtimes have long had a float64 sine, but not a float64 cosine."""
    if not space.plain_angles:
        turns = turns - turns.round()
    return space.xp.sin((turns + 0.25) * space.put(np.array(math.tau)))


def _of_points(tokens: Tokens) -> Array:
    """Fourier features, whose angle has only the precision of the type that it is summed in."""
    space, arrays, found = tokens.space, tokens.request.arrays, tokens.waves("select")
    assert found.rows is not None
    dtype = "float64" if space.plain_angles else tokens.compute
    points, weights = (space.real(each, dtype) for each in (arrays.positions, arrays.weights))
    if points.shape[-1] > _SUMMED_INPUTS or space.plain_angles:
        angles = points @ weights.T
    else:
        angles = sum(points[..., k : k + 1] * weights[:, k] for k in range(points.shape[-1]))
    if arrays.phase is not None:
        angles = angles + space.real(arrays.phase, dtype)
    angles, quarters = angles[..., space.put(found.rows)], np.rint(4 * found.shifts) % 4
    if space.plain_angles:
        return space.xp.sin(angles + space.put((quarters + 1) * math.pi / 2))
    chosen = space.xp.where(
        space.put(quarters % 2 == 0), space.xp.cos(angles), space.xp.sin(angles)
    )
    return chosen * space.real(np.where((quarters + 1) % 4 < 2, 1.0, -1.0), dtype)


def of(tokens: Tokens) -> Array:
    """For a rotation by positions, all its cosines and then all its sines."""
    options, arrays, space = tokens.request.options, tokens.request.arrays, tokens.space
    real = arrays.positions is not None and not shapes.is_integer(name_of(arrays.positions))
    if arrays.table is not None:
        found = looked_up(tokens, arrays.table)
    elif isinstance(options.encoding, Fourier):
        amplitude = options.amplitude if arrays.factor is None else arrays.factor
        found = scaled(space, _of_points(tokens), amplitude)
    else:
        found = (_of_reals if real or space.plain_angles else _of_integers)(tokens)
        found = scaled(space, found, lowering.amplitude(options))
    found, live = cast(found, tokens.compute), tokens.live()
    return found if live is None else space.xp.where(live, found, 0.0)


def scaled(space: Space, array: Array, factor: Array) -> Array:
    """`factor` is a number, or a 0-d array on the device or the host."""
    if not hasattr(factor, "shape"):
        if factor == 1:
            return array
        factor = np.array(factor, np.float64)  # a tracer would make a bare float a float32
    with np.errstate(over="ignore"):
        return array * space.real(factor, name_of(array))
