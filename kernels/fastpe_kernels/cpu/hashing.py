"""The CPU kernels of a hash grid: its features, and the gradients of its points and its table.

    for each level:                                  # so that the level's table stays in the cache
        for each vector of points:
            rows, weights = corners(later points)    # with a point in each lane
            for each point of the vector:
                prefetch(table[a later point's rows])
                store(sum(weights * table[rows]))    # with a feature in each lane

Nearly every row misses the nearer caches. So the corners are found `AHEAD` points early, and kept
in a ring in scratch memory. `points.py` divides the work. `parts/hashing.py` has the arithmetic.
"""

from __future__ import annotations

from typing import NamedTuple

from ..dsl.machine import Part
from ..dsl.values import Value, branch, constant, constants, fma, where
from ..parts.hashing import Cell, Lookup
from ..plan import ITEMSIZE, Cursor, Variant, Word
from . import chunks, points, vectors
from .job import Job
from .points import AHEAD, RING, SHARED_BYTES
from .routines import routine
from .runs import later, read_points, run_from, tile_of
from .target import vector_bytes


class _Pass(NamedTuple):
    """One pass over some points, in one level."""

    level: Value
    scratch: Value
    #: For the table's gradient, the first of the rows that this pass adds to, and their number.
    first_row: Value
    rows: Value
    #: The address of the next level's table, and how many of its bytes each point prefetches.
    upcoming: Value
    upcoming_step: Value


class _Run(NamedTuple):
    """Points that lie evenly apart: the first, their number, and how many of the tile precede."""

    at: Cursor
    length: Word
    done: Value


class _Steps:
    """The steps that the three kernels share. Their k is the number of a point in its run."""

    def __init__(self, variant: Variant) -> None:
        self.cpu, self.variant, self.places = vectors.Cpu(), variant, points.scratch(variant)
        self.lookup = Lookup(self.cpu, variant, vectors=variant.table_stride == 1)
        self.lanes, self.corners = vector_bytes() // 4, range(2**variant.coordinates)
        self.size = ITEMSIZE[variant.compute]
        #: For the table's gradient, the ring holds the rows' addresses in place of their numbers.
        self.row_type = "int64" if variant.combine.scatters else "int32"

    def begin(self, a: Job, index: Value, first_row: Value, rows: Value, scratch: Value) -> _Pass:
        """Start a pass. If it will touch most of a level, it also fetches the next one in order."""
        levels = a.row.width >> self.variant.features.bit_length() - 1
        upcoming = self.lookup.level(a, where(index + 1 < levels, index + 1, index))
        size = upcoming.rows * self.variant.features * a.row.table_step
        step = where(size > a.schedule.tile * 64, 128, constant(64, "int64"))
        is_worth = (index + 1 < levels) & (size > 0) & (size < a.schedule.tile * 256 + 1)
        address = self.lookup.address(a, upcoming.first)
        return _Pass(index, scratch, first_row, rows, address, where(is_worth, step, 0))

    def _entry(self, corner: int, k: Value) -> Value:
        return (k & RING - 1) + corner * RING

    def weight_at(self, on: _Pass, corner: int, k: Value) -> Value:
        return on.scratch + self.places.weights + self._entry(corner, k) * self.size

    def _row_at(self, on: _Pass, corner: int, k: Value) -> Value:
        return on.scratch + self._entry(corner, k) * ITEMSIZE[self.row_type]

    def row(self, on: _Pass, corner: int, k: Value) -> Value:
        return self.cpu.load(self._row_at(on, corner, k), self.row_type)

    def weight(self, on: _Pass, corner: int, k: Value, lanes: int = 1) -> Value:
        return self.cpu.load(self.weight_at(on, corner, k), self.variant.compute, lanes)

    def lane_numbers(self) -> Value:
        return constants(range(self.lanes), "int64")

    def cell(self, a: Job, on: _Pass, run: _Run, k: Value) -> Cell:
        def read(field: str, to: str) -> list[Value]:
            where_from = later(a, run.at, k), run.length - k, self.lanes
            return read_points(self.cpu, self.variant, a, *where_from, field, to)

        return self.lookup.cell(a, on.level, read)

    def _targets(self, a: Job, on: _Pass, cell: Cell, rows: list[Value], k: Value) -> list[Value]:
        """Return the addresses that the corners add to.

        A term goes to a spare row if it is another thread's, or if its point is not finite. That is
        cheaper than a branch for each corner.
        """
        first, count = on.first_row.to("int32"), on.rows.to("int32")
        addresses = [self.lookup.address(a, row) for row in rows]
        spares, size = on.scratch + self.places.spare, self.variant.features * self.size

        def diverted(corner: int) -> Value:
            spare = (self.lane_numbers() + self._entry(corner, k)) * size + spares
            is_ours = (rows[corner] - first).below(count) & cell.finite
            return where(is_ours, addresses[corner], spare)

        whole = self.lookup.level(a, on.level).rows
        is_rare = self.cpu.any_bits((~cell.finite).to("int32"), -1) | (on.rows < whole)
        return branch(is_rare, lambda: list(map(diverted, self.corners)), lambda: addresses)

    def locate(self, a: Job, on: _Pass, run: _Run, k: Value) -> None:
        """Put the corners of a vector of points into the ring."""
        cell, combine = self.cell(a, on, run, k), self.variant.combine
        rows = self.lookup.rows(self.lookup.level(a, on.level), cell)
        rows = self._targets(a, on, cell, rows, k) if combine.scatters else rows
        for corner, row in enumerate(rows):
            self.cpu.store(self._row_at(on, corner, k), row)
        for corner, weight in enumerate(() if combine.reduces else self.lookup.weights(cell)):
            self.cpu.store(self.weight_at(on, corner, k), weight)

    def prefetch(self, a: Job, on: _Pass, run: _Run, k: Value) -> None:
        """Prefetch a later point's rows. Neighbours along the first axis mostly share a line."""
        scatters = self.variant.combine.scatters
        for corner in self.corners[::2]:
            row = self.row(on, corner, k + AHEAD)
            vectors.prefetch(row if scatters else self.lookup.address(a, row))
        for line in () if scatters else (0, 64):
            vectors.prefetch(on.upcoming + (run.done + k) * on.upcoming_step + line)

    def point_by_point(self, step: Part) -> Part:
        """Return a routine that calls `step(a, on, run, k)` for each point of a vector."""
        lanes = self.lanes

        @routine
        def each(a: Job, on: _Pass, run: _Run, first: int) -> None:
            for k in range(first, min(first + lanes, run.length)):
                step(a, on, run, k)

        return each

    def walker(self, use: Part) -> Part:
        """Return a routine that calls `use(a, on, run, k)` for each vector of some points."""
        locate, gather, lanes = self.cpu.part(self.locate), self.cpu.part(_Run), self.lanes

        @routine
        def walk(a: Job, on: _Pass, start: int, end: int) -> None:
            number = start
            while number < end:
                at, count = run_from(a, number, end)
                run = gather(at, count, number - start)
                for k in range(-AHEAD, count, lanes):
                    if k + AHEAD < count:
                        locate(a, on, run, k + AHEAD)
                    if k >= 0:
                        use(a, on, run, k)
                number += count

        return walk


def _by_tiles(steps: _Steps, use: Part) -> Part:
    """Return the `run` of a kernel that takes each tile of points through all the levels."""
    begin, walk, features = steps.cpu.part(steps.begin), steps.walker(use), steps.variant.features

    @routine
    def run(a: Job, _chunk: int, first: int, last: int, scratch: int) -> None:
        for item in range(first, last):
            start, end = tile_of(a, item)
            for index in range(a.row.width // features):
                walk(a, begin(a, index, 0, 0, scratch), start, end)

    return run


def _features(steps: _Steps) -> Part:
    lookup = steps.lookup

    @steps.cpu.part
    def interpolate(a: Job, on: _Pass, run: _Run, k: Value) -> None:
        steps.prefetch(a, on, run, k)
        rows = [steps.row(on, corner, k) for corner in steps.corners]
        found = lookup.interpolated(a, rows, [steps.weight(on, each, k) for each in steps.corners])
        lookup.write(a, later(a, run.at, k), on.level * found.lanes, found.each())

    return _by_tiles(steps, steps.point_by_point(interpolate))


def _gradient_of_points(steps: _Steps) -> Part:
    cpu, lookup, lanes, variant = steps.cpu, steps.lookup, steps.lanes, steps.variant
    features = variant.features

    def totals(a: Job, on: _Pass, run: _Run, k: Value) -> list[Value]:
        first = on.scratch + steps.places.totals + (run.done + k) * steps.size
        return [first + axis * a.schedule.pitch for axis in range(variant.coordinates)]

    @cpu.part
    def multiply(a: Job, on: _Pass, run: _Run, k: Value) -> None:
        steps.prefetch(a, on, run, k)
        gradient = lookup.gradient(a, later(a, run.at, k), on.level)
        for corner in steps.corners:
            product = lookup.product(a, steps.row(on, corner, k), gradient)
            cpu.store(steps.weight_at(on, corner, k), product)

    @cpu.part
    def add(a: Job, on: _Pass, run: _Run, k: Value) -> None:
        products = [steps.weight(on, corner, k, lanes) for corner in steps.corners]
        terms = lookup.point_gradient(steps.cell(a, on, run, k), products)
        for address, term in zip(totals(a, on, run, k), terms, strict=True):
            before = cpu.load(address, variant.compute, lanes)
            after = where(on.level.equals(0), 0, before) + term
            cpu.store(address, where(steps.lane_numbers() + k < run.length, after, before))

    @cpu.part
    def finish(a: Job, on: _Pass, run: _Run, k: Value) -> None:
        found = [cpu.load(address, variant.compute) for address in totals(a, on, run, k)]
        lookup.write(a, later(a, run.at, k), constant(0, "int64"), found)

    multiply_each, finish_each = steps.point_by_point(multiply), steps.point_by_point(finish)

    @routine
    def use(a: Job, on: _Pass, run: _Run, k: int) -> None:
        multiply_each(a, on, run, k)
        add(a, on, run, k)
        if (on.level + 1) * features == a.row.width:
            finish_each(a, on, run, k)

    return _by_tiles(steps, use)


def _gradient_of_table(steps: _Steps) -> Part:
    cpu, lookup = steps.cpu, steps.lookup
    begin, level_of = cpu.part(steps.begin), cpu.part(lookup.level)
    row_bytes = steps.variant.features * steps.size

    @cpu.part
    def into_partial(a: Job, tile: Value) -> Job:
        out = a.addresses.out + tile * a.row.partial_bytes
        return a._replace(addresses=a.addresses._replace(out=out))

    @cpu.part
    def clear(a: Job, on: _Pass) -> None:
        first = lookup.address(a, on.first_row)
        vectors.clear(first, lookup.address(a, on.first_row + on.rows) - first)

    @cpu.part
    def add(a: Job, on: _Pass, run: _Run, k: Value) -> None:
        steps.prefetch(a, on, run, k)
        gradient = lookup.gradient(a, later(a, run.at, k), on.level)
        for corner in steps.corners:
            address = steps.row(on, corner, k)
            total = cpu.load(address, gradient.dtype, gradient.lanes)
            cpu.store(address, fma(gradient, steps.weight(on, corner, k), total))

    walk = steps.walker(steps.point_by_point(add))

    @routine
    def run(a: Job, _chunk: int, first: int, last: int, scratch: int) -> None:
        for item in range(first, last):
            # The finest levels take longest, so they go first and the others fill the gaps.
            rest, group = divmod(a.schedule.items - 1 - item, a.schedule.groups)
            index, tile = divmod(rest, a.row.partials)
            level, job = level_of(a, index), into_partial(a, tile)
            groups = a.schedule.groups if level.rows * row_bytes >= SHARED_BYTES else 1
            if group >= groups:
                continue
            start, end = level.rows * group // groups, level.rows * (group + 1) // groups
            on = begin(a, index, level.first + start, end - start, scratch)
            # Clearing the rows here brings them into the cache. With more axes than a job has, only
            # the launch that has the first point may do it.
            if a.addresses.index == 0:
                clear(job, on)
            start, end = tile_of(a, tile)
            walk(job, on, start, end)

    return run


def build(variant: Variant) -> Part:
    steps, combine = _Steps(variant), variant.combine
    kernel = _gradient_of_points if combine.reduces else _features
    return chunks.worker(steps.cpu, (_gradient_of_table if combine.scatters else kernel)(steps))
