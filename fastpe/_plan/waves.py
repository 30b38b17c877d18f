"""Converts an encoding and a width to the kernels' `Waves`: a rate and a shift for every column.

The rates are computed in slow, high-precision arithmetic, so `waves` caches each result under its
`Recipe`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastpe_kernels import memo
from fastpe_kernels.plan import Block, EncodingKind, Pairing, Twins, Waves
from fastpe_kernels.replay.tape import reciprocal

from .._spec import Spec
from ..encodings import Grid, Rotary
from . import frequencies
from .columns import Column

_cache = memo.cache()


def _paired_within(widths: Sequence[int], waves: Waves) -> Waves:
    """Adds a rotation's blocks to its waves, given their widths.

    `Waves.rows` then holds the block of each column.
    """
    bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
    rows = np.arange(len(widths), dtype=np.int32).repeat([each // 2 for each in widths])
    return dataclasses.replace(
        waves, rows=np.tile(rows, 2), blocks=tuple(Block(*b) for b in bounds)
    )


def _blocks(grid: Grid, columns: list[Column]) -> tuple[Block, ...]:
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
    #: Whether the columns rotate channels, and if so whether they turn them the other way.
    rotates: bool = False
    backwards: bool = False


def _twins(columns: list[Column], recipe: Recipe) -> Twins | None:
    """Finds how the columns pair up as the sine and the cosine of one phase, if they all do.

    A kernel can then compute one phase for both columns of a pair.
    """
    half = len(columns) // 2
    splits: dict[Pairing, tuple[list[Column], list[Column]]] = {}
    if not recipe.rotates:
        splits["pairs"] = columns[::2], columns[1::2]
    if recipe.encoding._grid is None:
        splits["halves"] = columns[:half], columns[half:]
    for (pairing, (firsts, seconds)), shift in itertools.product(splits.items(), (-1, 1)):
        if half and [each._replace(quarters=each.quarters + shift) for each in firsts] == seconds:
            return Twins(pairing, sine_first=shift == 1)
    return None


def _build(recipe: Recipe) -> Waves:
    columns = recipe.encoding._columns(recipe.width, recipe.inputs, recipe.stepped)
    if recipe.backwards:
        columns = [each._replace(rate=-each.rate) for each in columns]
    count, twins = len(columns), _twins(columns, recipe)
    starts = [frequencies.fraction(column.start) if column.start else 0 for column in columns]
    quarters = np.array([(column.quarters + recipe.order) % 4 for column in columns], np.uint64)
    shifts = np.array(starts, np.uint64) + (quarters << np.uint64(62))
    rows = np.array([column.coordinate for column in columns], np.int32)
    if recipe.kind == "integer":
        rates = np.array([frequencies.fraction(column.rate) for column in columns], np.uint64)
        if recipe.encoding._grid is None:
            return Waves(shifts, rates, twins=twins, axes=rows if recipe.inputs > 1 else None)
        blocks = _blocks(recipe.encoding._grid, columns)
        sizes = [block.last - block.first for block in blocks]
        rows = np.arange(len(blocks), dtype=np.int32).repeat(sizes)
        return Waves(shifts, rates, rows, blocks, twins)

    real_rates = np.array([float(column.rate) for column in columns])
    waves = Waves(shifts.view(np.int64) * 2.0**-64, real_rates, rows, twins=twins)
    if recipe.kind in ("weights", "table", "given"):
        return dataclasses.replace(waves, rates=None)
    if recipe.encoding._of_points:
        levels = np.array([column.level for column in columns], np.int32)
        decays = (math.tau * real_rates) ** 2 / (-2 * math.log(2))
        waves = dataclasses.replace(waves, levels=levels, decays=decays)
    if recipe.kind == "select":
        return waves
    matrix = np.zeros((recipe.inputs, count))
    matrix[rows, np.arange(count)] = real_rates
    return dataclasses.replace(waves, rates=matrix)


def waves(recipe: Recipe) -> Waves:
    found: Waves | None = _cache.get(recipe)
    if found is None:
        with frequencies.precisely():
            found = _build(recipe)
        # The "select" kind needs `Waves.rows` for each column's coordinate, so it gets no blocks.
        if len(widths := recipe.encoding._paired_within) > 1 and recipe.kind != "select":
            found = _paired_within(widths, found)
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
