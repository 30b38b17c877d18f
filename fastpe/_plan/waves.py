"""Converts an encoding and a width to the kernels' `Waves`: a rate and a shift for every column.

Encodings differ in their frequencies, in the order of their columns and in how they are cropped. So
that one kernel serves them all, every column is written as `cos(2 pi * (position * rate + shift))`,
with the rate and the shift in turns. A sine is a cosine shifted back by a quarter turn, and a
column of zeros is a sine of rate 0. `Sinusoidal()` at width 4 becomes:

    column  sin(p)      cos(p)      sin(p / 100)   cos(p / 100)
    rate    1 / (2 pi)  1 / (2 pi)  0.01 / (2 pi)  0.01 / (2 pi)
    shift   -1/4        0           -1/4           0

The rates are computed in slow, high-precision arithmetic, so `waves` caches each result under its
`Recipe`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from fastpe_kernels import memo
from fastpe_kernels.plan import Block, EncodingKind, Pairing, Twins, Waves
from fastpe_kernels.replay.tape import reciprocal

from .._call.shapes import grid_blocks
from .._spec import Cells, Fourier, Nerf, Spec
from ..encodings import Grid, Rotary, Sinusoidal
from . import frequencies

_COSINE, _SINE = 0, -1  # These are the two functions' shifts, in quarter turns.
#: For each NeRF convention, the order of its columns and the rate at level 0, in turns per unit.
#: The order nests the axis (a), the level (k) and the trigonometric function (t), outermost first.
NERF_CONVENTIONS = {
    "paper": ("akt", 0.5),
    "nerf-code": ("kta", 1 / math.tau),
    "shap-e": ("tka", 1 / math.tau),
    "nerfstudio": ("tak", 1.0),
}

_cache = memo.cache()


class _Column(NamedTuple):
    rate: Any  # A Decimal or a float, in turns per unit of the coordinate.
    quarters: int  # The shift that makes the column a sine or a cosine, in quarter turns.
    coordinate: int = 0
    start: Decimal = Decimal(0)  # A further shift, in turns, from a grid's first position.


def _arrange(count: int, layout: str, cos_first: bool) -> list[tuple[int, int]]:
    """Returns the index of each column's frequency, and whether it is `_SINE` or `_COSINE`."""
    functions = (_COSINE, _SINE) if cos_first else (_SINE, _COSINE)
    if layout == "halves":
        return [(k, function) for function in functions for k in range(count)]
    return [(k, function) for k in range(count) for function in functions]


def _sinusoidal(encoding: Sinusoidal, width: int) -> list[_Column]:
    rates = frequencies.sinusoidal(encoding.base, encoding.freq_shift, width)
    order = _arrange(len(rates), encoding.layout, encoding.cos_first)
    columns = [_Column(rates[k], function) for k, function in order]
    return [*columns, _Column(Decimal(0), _SINE)][:width]


def _grid(grid: Grid, width: int, stepped: bool) -> list[_Column]:
    assert isinstance(grid.axis, Sinusoidal)
    steps = grid._steps if stepped else [1.0] * len(grid.shape)
    return [
        _Column(rate * Decimal(steps[axis]), function, axis, rate * grid.axis.start)
        for axis, size in grid_blocks(grid, width)
        for rate, function, *_ in _sinusoidal(grid.axis, size)
    ][:width]


def _rotary(rotary: Rotary, width: int, sign: int) -> list[_Column]:
    if rotary.frequencies is None:
        rates = frequencies.rotary(rotary.base, rotary.scaling, width)
    else:
        rates = [Decimal(each) / frequencies.turn() for each in rotary.frequencies]
    pairs = list(zip(rates, rotary.axes or [0] * len(rates), strict=True))
    return [_Column(sign * rate, wave, axis) for wave in (_COSINE, _SINE) for rate, axis in pairs]


def _paired_within(rotary: Rotary, waves: Waves) -> Waves:
    """Adds a rotation's blocks to its waves, if its channels are paired within several blocks.

    `Waves.rows` then holds the block of each column.
    """
    if rotary.layout != "halves" or len(widths := rotary.blocks or ()) < 2:
        return waves
    bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
    rows = np.arange(len(widths), dtype=np.int32).repeat([each // 2 for each in widths])
    return dataclasses.replace(
        waves, rows=np.tile(rows, 2), blocks=tuple(Block(*b) for b in bounds)
    )


def _nerf(nerf: Nerf, coordinates: int) -> list[_Column]:
    order, rate = NERF_CONVENTIONS[nerf.convention]
    values: dict[str, Sequence[int]] = {
        "a": range(coordinates),
        "k": nerf.levels,
        "t": (_SINE, _COSINE),
    }
    picks = (
        dict(zip(order, p, strict=True)) for p in itertools.product(*(values[k] for k in order))
    )
    return [_Column(math.ldexp(rate, pick["k"]), pick["t"], pick["a"]) for pick in picks]


def _blocks(grid: Grid, columns: list[_Column]) -> tuple[Block, ...]:
    """Returns a `Block` for each run of columns that encode the same axis of the grid."""
    blocks, first = [], 0
    for axis, run in itertools.groupby(column.coordinate for column in columns):
        last, size = first + len(list(run)), grid._sizes[axis]
        stride = math.prod(grid._sizes[axis + 1 :])
        blocks.append(Block(first, last, axis, stride, reciprocal(stride), size, reciprocal(size)))
        first = last
    return tuple(blocks)


class Recipe(NamedTuple):
    """Everything that a call's waves depend on, which makes it their key in the cache."""

    encoding: Spec
    #: How the kernel gets its encoding, as in `Variant.encoding`.
    kind: EncodingKind
    #: The number of columns. A rotation's columns are all its cosines and then all its sines.
    width: int
    #: The number of coordinates of a point, or the number of rows of the Fourier weights.
    inputs: int = 1
    #: The order of the derivative. Each order advances every column by a quarter turn.
    order: int = 0
    #: Whether a grid's step applies, as it does unless the caller gives coordinates.
    stepped: bool = False
    backwards: bool = False


def _columns(recipe: Recipe) -> list[_Column]:
    encoding, width = recipe.encoding, recipe.width
    if isinstance(encoding, Sinusoidal):
        return _sinusoidal(encoding, width)
    if isinstance(encoding, Rotary):
        return _rotary(encoding, width, -1 if recipe.backwards else 1)
    if isinstance(encoding, Nerf):
        return _nerf(encoding, recipe.inputs)
    if isinstance(encoding, Fourier):
        order = _arrange(recipe.inputs, encoding.layout, encoding.cos_first)
        return [_Column(1 / math.tau, function, row) for row, function in order[:width]]
    assert isinstance(encoding, Grid)
    return _grid(encoding, width, recipe.stepped)


def _twins(columns: list[_Column], encoding: Spec) -> Twins | None:
    """Finds how the columns pair up as the sine and the cosine of one phase, if they all do.

    A kernel can then compute one phase for both columns of a pair.
    """
    half = len(columns) // 2
    splits: dict[Pairing, tuple[list[_Column], list[_Column]]] = {}
    if not isinstance(encoding, Rotary):
        splits["pairs"] = columns[::2], columns[1::2]
    if not isinstance(encoding, Grid):
        splits["halves"] = columns[:half], columns[half:]
    for (pairing, (firsts, seconds)), shift in itertools.product(splits.items(), (-1, 1)):
        if half and [each._replace(quarters=each.quarters + shift) for each in firsts] == seconds:
            return Twins(pairing, sine_first=shift == 1)
    return None


def _build(recipe: Recipe) -> Waves:
    columns = _columns(recipe)
    count, twins = len(columns), _twins(columns, recipe.encoding)
    starts = [frequencies.fraction(column.start) if column.start else 0 for column in columns]
    quarters = np.array([(column.quarters + recipe.order) % 4 for column in columns], np.uint64)
    shifts = np.array(starts, np.uint64) + (quarters << np.uint64(62))
    rows = np.array([column.coordinate for column in columns], np.int32)
    if recipe.kind == "integer":
        rates = np.array([frequencies.fraction(column.rate) for column in columns], np.uint64)
        if not isinstance(recipe.encoding, Grid):
            return Waves(shifts, rates, twins=twins, axes=rows if recipe.inputs > 1 else None)
        blocks = _blocks(recipe.encoding, columns)
        sizes = [block.last - block.first for block in blocks]
        rows = np.arange(len(blocks), dtype=np.int32).repeat(sizes)
        return Waves(shifts, rates, rows, blocks, twins)

    real_rates = np.array([float(column.rate) for column in columns])
    waves = Waves(shifts.view(np.int64) * 2.0**-64, real_rates, rows, twins=twins)
    if recipe.kind in ("weights", "table", "given"):
        return dataclasses.replace(waves, rates=None)
    if recipe.kind == "select":
        return waves
    matrix = np.zeros((recipe.inputs, count))
    matrix[rows, np.arange(count)] = real_rates
    return dataclasses.replace(waves, rates=matrix)


def waves(recipe: Recipe) -> Waves:
    if isinstance(recipe.encoding, Cells):
        recipe = recipe._replace(encoding=recipe.encoding.grid, stepped=True)
    found: Waves | None = _cache.get(recipe)
    if found is None:
        with frequencies.precisely():
            found = _build(recipe)
        # The "select" kind needs `Waves.rows` for each column's coordinate, so it gets no blocks.
        if isinstance(recipe.encoding, Rotary) and recipe.kind != "select":
            found = _paired_within(recipe.encoding, found)
        size = sum(values.nbytes for values in found.arrays("float64").values())
        memo.remember(_cache, recipe, found, size)
    return found


@functools.lru_cache(maxsize=8)  # Every layer of a decoding step asks for the same length.
def dynamic_rates(rotary: Rotary, width: int, length: int, backwards: bool) -> np.ndarray:
    """Returns the rates for `Plan.rates`, for dynamic NTK scaling beyond its trained length."""
    assert rotary.scaling is not None
    fractions = frequencies.dynamic_fractions(rotary.base, rotary.scaling, width // 2, length)
    rates = np.array(fractions, np.uint64)
    return -rates if backwards else rates
