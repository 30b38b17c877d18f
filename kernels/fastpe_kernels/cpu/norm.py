"""The `walk` of a rotation with an RMSNorm. It wraps the walk of the plain rotation.

    forward:   sum the squares of each row of the item, and keep its factor in scratch memory
               rotate the item, with each row scaled by its factor and its weight
    backward:  rotate the item's gradient back, into out
               sum over each row, and then replace it by the gradient of x

An item is small enough to stay in the cache between those steps. If the mean is across heads, an
item has all the heads of its tokens. `parts/norm.py` has the formulas.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence

from ..dsl.machine import Part
from ..dsl.values import (
    Value,
    accumulate,
    constant,
    constants,
    fma,
    repeat,
    unzipped,
    vector,
    where,
)
from ..parts import norm
from ..parts.tokens import advance, number
from ..plan import ITEMSIZE, Cursor, Variant
from .job import Job
from .routines import routine
from .target import vector_bytes
from .totals import Totals
from .vectors import Cpu, stack

#: A sum has this many lanes whatever the dtype, the strides and the processor, so that its terms
#: are always added in the same order.
_LANES = 32


def _summer(cpu: Cpu, variant: Variant) -> Callable[[Job, Cursor], Iterator[Value]]:
    """Return a function that yields a row's sum of x * x, and for backward that of g * w * x."""
    compute, half = variant.compute, _LANES // 2

    def split(values: Value) -> Sequence[Value]:
        return unzipped(values) if variant.dtype == "bfloat16" else values.halves()

    def widened(stored: Value, dtype: str) -> Sequence[Value]:
        """Return two vectors. The even and the odd lanes of bfloat16 widen with no shuffle."""
        if dtype == variant.dtype == "bfloat16":
            words = stored.view("int32")
            return [each.view("float32") for each in (words << 16, words & -65536)]
        return split(cpu.widen(stored, dtype, compute))

    def arrays(a: Job, at: Cursor) -> list[tuple[Value, Value, str]]:
        """Return the address, the step and the dtype of x, and for backward of g and w."""
        if not variant.norm_input:
            return [(at.source, a.row.source_step, variant.dtype)]
        found = [(row, a.row.out_step, variant.dtype) for row in (at.norm_input, at.out)]
        if variant.norm_weight:
            row = norm.weight_row(variant, a, at)
            found.append((row, a.row.norm_weight_step, variant.norm_weight))
        return found

    def added(a: Job, at: Cursor, sums: Sequence[Value], stored: Sequence[Value]) -> list[Value]:
        x, *others = (widened(v, each[2]) for v, each in zip(stored, arrays(a, at), strict=True))
        terms = [*x, *(others[0] if others else ())]
        for k, each in enumerate(others[1] if variant.norm_input and variant.norm_weight else ()):
            terms[2 + k] *= each + number(a.row.weight_offset, variant)
        return [fma(term, x[k % 2], sums[k]) for k, term in enumerate(terms)]

    def gathered(a: Job, first: Value, row: Value, step: Value, dtype: str) -> Value:
        """Load `_LANES` columns at any stride. Those before the row's start repeat column 0."""
        size = ITEMSIZE[dtype]
        copy = stack(_LANES * size // 8)

        def move(k: Value) -> None:
            column = where(first + k < 0, 0, first + k)
            cpu.store(copy + k * size, cpu.fetch(row + column * step, dtype))

        is_direct = ~a.schedule.dense.equals(0) & (first >= 0)
        repeat(where(is_direct, 0, constant(_LANES, "int64")), move)
        return cpu.fetch(where(is_direct, row + first * size, copy), dtype, _LANES)

    def row_sums(a: Job, at: Cursor) -> Iterator[Value]:
        width = a.row.columns(variant)
        whole = where(a.schedule.dense.equals(0), 0, width >> 5)

        def add_vector(k: Value, sums: Sequence[Value]) -> list[Value]:
            rows = ((row + k * (_LANES * ITEMSIZE[t]), t) for row, _, t in arrays(a, at))
            return added(a, at, sums, [cpu.fetch(*each, _LANES) for each in rows])

        def add_rest(k: Value, sums: Sequence[Value]) -> list[Value]:
            """The last vector ends with the row, so x is zeroed where it overlaps another."""
            done = (whole + k) * _LANES
            first = where(done + _LANES > width, width - _LANES, done)
            x, *others = (gathered(a, first, *each) for each in arrays(a, at))
            lane = constants(range(_LANES), "int16")
            return added(a, at, sums, [where(lane >= (done - first).to("int16"), x, 0), *others])

        zeros = [vector([constant(0, compute)] * half)] * (4 if variant.norm_input else 2)
        sums = accumulate(whole, zeros, add_vector)
        sums = accumulate((width + (_LANES - 1) >> 5) - whole, sums, add_rest)
        for first, second in zip(sums[::2], sums[1::2], strict=True):
            if variant.dtype != "bfloat16":
                first, second = unzipped(first.pick(range(_LANES), second))
            total = first + second
            while total.lanes > 1:
                low, high = total.halves()
                total = low + high
            yield total

    return row_sums


def _measurer(cpu: Cpu, variant: Variant) -> Part:
    """Return a routine that puts the `Factors` of each row of an item at its `Cursor.sums`."""
    assert variant.norm is not None
    across, kinds = variant.norm.across, 1 + bool(variant.norm_input)
    row_sums, place = _summer(cpu, variant), cpu.part(Job.place)

    @cpu.part
    def measure_run(a: Job, at: Cursor, step: Cursor, count: Value) -> None:
        """Store the factors of `count` rows that lie `step` apart."""

        def store(k: Value, sums: Sequence[Value]) -> None:
            found = norm.factors(cpu, variant, a, sums)
            cpu.store(at.sums + k * step.sums, vector(found[:kinds]))

        def add(k: Value, sums: Sequence[Value]) -> list[Value]:
            return list(map(operator.add, sums, row_sums(a, advance(at, step, k))))

        zeros = [constant(-0.0, variant.compute)] * kinds
        totals = accumulate(count, zeros, add) if across else None
        repeat(count, lambda k: store(k, totals or add(k, zeros)))

    @routine
    def measure(a: Job, at: Cursor, count: int, first: int, end: int) -> None:
        own, shared, rows = a.own.step, a.shared.step, end - first
        # A run has the heads if they share a mean, and otherwise follows the memory.
        by_token = shared.head if across else abs(shared.source) < abs(own.source) and rows > 1
        for k in range(count if by_token else rows):
            start = place(a, at, k if by_token else 0, first if by_token else first + k)
            measure_run(a, start, shared if by_token else own, rows if by_token else count)

    return measure


def wrap(cpu: Cpu, variant: Variant, rotate: Part) -> Part:
    """Return the `walk` with a norm, given the one that rotates."""
    compute, size = variant.compute, ITEMSIZE[variant.compute]
    measure, place, wide = _measurer(cpu, variant), cpu.part(Job.place), vector_bytes() // size

    @cpu.part
    def in_scratch(a: Job, at: Cursor, first: Value, scratch: Value) -> Cursor:
        return at._replace(sums=scratch + a.schedule.sums - first * a.shared.step.sums)

    @routine
    def forward(a: Job, corner: Cursor, count: int, first: int, end: int, scratch: int) -> None:
        at = in_scratch(a, corner, first, scratch)
        measure(a, at, count, first, end)
        rotate(a, at, count, first, end, scratch)

    def finisher(lanes: int) -> Part:
        def finish(a: Job, at: Cursor, column: Value) -> None:
            found = norm.Factors(*cpu.load(at.sums, compute, 2).each())
            x, g = (
                cpu.read(row + column * variant.itemsize, variant.dtype, compute, lanes)
                for row in (at.norm_input, at.out)
            )
            weighted = norm.weighted(cpu, variant, a, at, column, g)
            norm.write_gradient(cpu, variant, at, column, x, weighted, found)
            if variant.norm_weight:
                place = norm.place_of_sum(variant, a, at, column, a.addresses.partials)
                norm.add_in_memory(cpu, place, x, g, found)

        return cpu.part(finish)

    finish_wide, finish_narrow, finish_one = map(finisher, (wide, 4, 1))
    count_row, sums_weight = cpu.part(Totals(cpu, variant).count_row), bool(variant.norm_weight)

    @routine
    def backward(a: Job, corner: Cursor, count: int, first: int, end: int, scratch: int) -> None:
        at, width = in_scratch(a, corner, first, scratch), 2 * a.row.width + a.row.copied
        rotate(a, at, count, first, end, scratch)
        measure(a, at, count, first, end)
        dense = width if a.schedule.dense else 0
        for row in range(first, end):
            for token in range(count):
                here, column = place(a, at, token, row), 0
                while column + wide <= dense:
                    finish_wide(a, here, column)
                    column += wide
                while column + 4 <= dense:
                    finish_narrow(a, here, column)
                    column += 4
                while column < width:
                    finish_one(a, here, column)
                    column += 1
                if sums_weight:
                    count_row(a, here.head, scratch)

    return backward if variant.norm_input else forward
