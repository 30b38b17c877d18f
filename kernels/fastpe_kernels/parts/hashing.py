"""The arithmetic of a multiresolution hash grid, for one level and a point in each lane.

    p = scale * point + 1/2                           # along each axis
    corners = floor(p) + (0 or 1)                     # two for each axis, so eight in a volume
    rows = hash(corners) % level.rows
    features = sum(weight(corner, p - floor(p)) * table[row])

The backward kernels reuse these steps. The table's gradient adds `weight * gradient` into the same
rows, and the point's interpolates `table[row] @ gradient` with the derivatives of the weights. For
a second derivative, each kernel first differentiates the weights along a given direction.

Bit d of a corner's number says whether it is the upper one along axis d.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..dsl.machine import Machine
from ..dsl.values import Value, branch, constant, fma, where
from ..plan import ITEMSIZE, WRITE, Cursor, KernelArguments, Level, Variant, flatten, offsets_in

_LEVEL_BYTES = 8 * len(list(flatten(offsets_in(Level))))


class Cell(NamedTuple):
    """Where some points lie in one level."""

    #: The int32 coordinates of the lowest corner.
    lowest: list[Value]
    #: For each axis, the upper corner's share, and its first and second derivatives by the point.
    shares: list[tuple[Value, Value, Value]]
    finite: Value
    #: The level's weight, or for a point that is not finite what its result is to be.
    gain: Value
    direction: list[Value] | None


def _remainder(index: Value, level: Level) -> Value:
    """Returns `index % level.rows`, where the index is unsigned."""
    rows, wide = level.rows.to("int32"), index.to("int64", signed=False)
    quotient = (wide * (level.reciprocal & 0xFFFFFFFF) >> 32).to("int32")  # It may be 1 too small.
    rest = index - quotient * rows
    return where(rest.below(rows), rest, rest - rows)


class Lookup:
    def __init__(self, machine: Machine, variant: Variant, vectors: bool) -> None:
        """`vectors` says whether a row of the table can be loaded as one vector."""
        self.machine, self.variant, self.vectors = machine, variant, vectors

    def level(self, a: KernelArguments, index: Value) -> Level:
        return self.machine.record(a.tables.hash_grid + index * _LEVEL_BYTES, Level)

    def cell(
        self, a: KernelArguments, index: Value, read: Callable[[str, str], list[Value]]
    ) -> Cell:
        """Finds points in the level of that index. `read(field, dtype)` gives their coordinates."""
        machine, variant, level = self.machine, self.variant, self.level(a, index)
        compute, scale = variant.compute, level.scale.view("float64")
        dtype = "float64" if variant.positions == "float64" else "float32"
        places = [fma(scale.to(dtype), x, 0.5) for x in read("positions", dtype)]
        finite = functools.reduce(operator.and_, (abs(p) < math.inf for p in places))
        lowest, shares, slope = [], [], scale.to(compute)
        for p in places:
            nearest = machine.nearest_integer(p)
            floor = where(nearest > p, nearest - 1, nearest)
            t = where(finite, p - floor, 0).to(compute)
            smooth = (
                t * t * fma(t, -2, 3),
                t * (1 - t) * (slope * 6),
                fma(t, -12, 6) * slope * slope,
            )
            linear = t, slope, constant(0, compute)
            value, first, second = (
                where(level.smooth.equals(1), *each) for each in zip(smooth, linear, strict=True)
            )
            lowest.append(machine.to_int32(floor))
            shares.append((value, first, second))
        gain = constant(1, compute)
        if variant.level_weights:
            place = a.addresses.level_weights + index * a.row.level_weights_step
            gain = machine.read(place, variant.level_weights, compute)
        direction = read("direction", compute) if variant.direction else None
        # The features of a point that is not finite are a constant NaN, whose derivatives are 0.
        otherwise = math.nan if variant.combine == WRITE and direction is None else 0
        return Cell(lowest, shares, finite, where(finite, gain, otherwise), direction)

    def rows(self, level: Level, cell: Cell) -> list[Value]:
        """Returns each corner's row of the table, as int32."""

        def indices(combine: Callable[[Value, Value], Value]) -> list[Value]:
            found = [constant(0, "int32")]
            for lowest, word in zip(cell.lowest, level.multipliers, strict=False):
                low = lowest * (multiplier := word.to("int32"))
                found = [combine(each, term) for term in (low, low + multiplier) for each in found]
            return found

        def in_general() -> list[Value]:
            both = zip(indices(operator.xor), indices(operator.add), strict=True)
            return [_remainder(where(level.hashed.equals(1), *each), level) for each in both]

        # Most levels are hashed into a power of two rows, and so need no division.
        last = level.rows - 1
        is_rare = level.hashed.equals(0) | ~(level.rows & last).equals(0)
        found = branch(
            is_rare, in_general, lambda: [k & last.to("int32") for k in indices(operator.xor)]
        )
        return [each + level.first.to("int32") for each in found]

    def weights(self, cell: Cell) -> list[Value]:
        """Returns each corner's weight, or its derivative along the direction if there is one."""
        values, slopes = [cell.gain], [constant(0, self.variant.compute)]
        for axis, (share, first, _) in enumerate(cell.shares):
            if cell.direction is not None:
                change, both = first * cell.direction[axis], list(zip(values, slopes, strict=True))
                sides = (1 - share, -change), (share, change)
                slopes = [fma(slope, s, value * ds) for s, ds in sides for value, slope in both]
            values = [value * each for each in (1 - share, share) for value in values]
        return values if cell.direction is None else slopes

    def point_gradient(self, cell: Cell, products: Sequence[Value]) -> list[Value]:
        """Returns the level's term of each coordinate's gradient, given each corner's `product`."""

        def derivative(*axes: int) -> Value:
            """Interpolates the products, differentiated once along each of those axes."""
            values = list(products)
            for axis, share in enumerate(cell.shares):
                order, pairs = axes.count(axis), zip(values[::2], values[1::2], strict=True)
                values = [
                    (high - low) * share[order] if order else fma(high - low, share[0], low)
                    for low, high in pairs
                ]
            return values[0]

        def term(axis: int) -> Value:
            if cell.direction is None:
                return derivative(axis)
            total = constant(0, self.variant.compute)
            for other, step in enumerate(cell.direction):
                total = fma(derivative(axis, other), step, total)
            return total

        return [where(cell.finite, term(axis) * cell.gain, 0) for axis in range(len(cell.shares))]

    def address(self, a: KernelArguments, row: Value) -> Value:
        """Returns the address of a row of the table, or of its gradient if that is the result."""
        variant, first = self.variant, row.to("int64", signed=False) * self.variant.features
        if variant.combine.scatters:
            return first * variant.itemsize + a.addresses.out
        step = ITEMSIZE[str(variant.table)] if self.vectors else a.row.table_step
        return first * step + a.addresses.table

    def features(self, a: KernelArguments, row: Value) -> Value:
        machine, count, dtype = self.machine, self.variant.features, str(self.variant.table)
        if self.vectors:
            return machine.read(self.address(a, row), dtype, self.variant.compute, count)
        stored = machine.fetch_spaced(self.address(a, row), a.row.table_step, dtype, count)
        return machine.widen(stored, dtype, self.variant.compute)

    def interpolated(
        self, a: KernelArguments, rows: Sequence[Value], weights: Sequence[Value]
    ) -> Value:
        """Returns the features of one point, as a vector."""
        total = self.features(a, rows[0]) * weights[0]
        for row, weight in zip(rows[1:], weights[1:], strict=True):
            total = fma(self.features(a, row), weight, total)
        return total

    def gradient(self, a: KernelArguments, at: Cursor, index: Value) -> Value:
        """Reads the gradient of one point's features in the level of that index."""
        machine, count, step = self.machine, self.variant.features, a.row.source_step
        dtype = str(self.variant.gradient)
        stored = machine.fetch_spaced(at.source + index * count * step, step, dtype, count)
        return machine.widen(stored, dtype, self.variant.compute)

    def product(self, a: KernelArguments, row: Value, gradient: Value) -> Value:
        """Returns the dot product of a row of the table with a gradient."""
        total = self.features(a, row) * gradient
        while total.lanes > 1:
            total = operator.add(*total.halves())
        return total

    def write(self, a: KernelArguments, at: Cursor, first: Value, values: Sequence[Value]) -> None:
        """Stores one point's results from the column `first` on."""
        for k, value in enumerate(values):
            self.machine.write(at.out + (first + k) * a.row.out_step, value, self.variant.dtype)
