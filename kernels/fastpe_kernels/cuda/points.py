"""The CUDA kernels in which a thread has one point: a hash grid's three, and spherical harmonics.

    level = the block's y                    # so one level's table is in the cache at a time
    rows, weights = corners(point, level)
    store(sum(weights * table[rows]))        # or, for the table's gradient:
    atomic_add(out[rows], weights * load(the features' gradient))

For the points' gradient a thread goes through all the levels itself, and so needs no atomics.
`parts/hashing.py` has the arithmetic, which the CPU shares.
"""

from __future__ import annotations

from functools import partial

from ..dsl.machine import Part
from ..dsl.values import Value, constant, when
from ..parts.harmonics import harmonics
from ..parts.hashing import Lookup
from ..parts.tokens import read_point
from ..plan import Cursor, Variant
from . import assignment
from .arguments import Arguments, KernelConfig
from .primitives import Gpu, atomic_add, special

#: A point's running sums, one for each of its coordinates.
Sums = tuple[Value, ...]


def _gradient_of_points(gpu: Gpu, lookup: Lookup, assign: Part) -> Part:
    variant, features = lookup.variant, lookup.variant.features
    zeros = gpu.part(lambda: (constant(0, variant.compute),) * variant.coordinates)
    finish = gpu.part(lambda a, at, sums: lookup.write(a, at, constant(0, "int64"), sums))

    @gpu.part
    def add_level(a: Arguments, at: Cursor, index: Value, sums: Sums) -> Sums:
        level = lookup.level(a, index)
        cell = lookup.cell(a, index, partial(read_point, gpu, variant, a, at))
        gradient = lookup.gradient(a, at, index)
        products = [lookup.product(a, row, gradient) for row in lookup.rows(level, cell)]
        terms = zip(sums, lookup.point_gradient(cell, products), strict=True)
        return tuple(total + term for total, term in terms)

    def fastpe_hash_pullback(a: Arguments) -> None:
        has_work, _, at, _ = assign(a)
        if has_work:
            sums, index = zeros(), 0
            while index * features < a.row.width:
                sums = add_level(a, at, index, sums)
                index += 1
            finish(a, at, sums)

    return fastpe_hash_pullback


def build(variant: Variant, config: KernelConfig, gpu: Gpu) -> Part:
    lookup = Lookup(gpu, variant, vectors=config.align == 16)
    assign = gpu.part(
        lambda a: assignment.assign(gpu, *assignment.own_arguments(a, config), variant, config)
    )
    if variant.combine.reduces:
        return _gradient_of_points(gpu, lookup, assign)

    def of_direction(a: Arguments, at: Cursor) -> None:
        direction = read_point(gpu, variant, a, at, "positions", variant.compute)
        for column, value in enumerate(harmonics(variant, direction)):
            gpu.write(at.out + column * a.row.out_step, value, variant.dtype)

    def of_level(a: Arguments, at: Cursor) -> None:
        index = special("ctaid.y").to("int64", signed=False)
        level = lookup.level(a, index)
        cell = lookup.cell(a, index, partial(read_point, gpu, variant, a, at))
        rows, weights = lookup.rows(level, cell), lookup.weights(cell)
        if not variant.combine.scatters:
            found = lookup.interpolated(a, rows, weights)
            lookup.write(a, at, index * variant.features, found.each())
            return
        with when(cell.finite):
            gradient = lookup.gradient(a, at, index)
            for row, weight in zip(rows, weights, strict=True):
                for k, term in enumerate((gradient * weight).each()):
                    atomic_add(lookup.address(a, row) + k * variant.itemsize, term)

    compute = gpu.part(of_direction if variant.encoding == "harmonics" else of_level)

    def fastpe_points(a: Arguments) -> None:
        has_work, _, at, _ = assign(a)
        if has_work:
            compute(a, at)

    return fastpe_points
