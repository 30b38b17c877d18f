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
from ..dsl.values import Value, constant, fma, vector, where
from ..parts.hashing import Cell, Lookup
from ..plan import ITEMSIZE, Cursor, Variant, Word
from . import chunks, points, vectors
from .job import Job
from .points import AHEAD, RING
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
        #: The bits of a point's mask, which has one for each corner.
        self.mask_bits = max(len(self.corners), 8)

    def begin(self, a: Job, index: Value, first_row: Value, rows: Value, scratch: Value) -> _Pass:
        """Start a pass. If it will touch most of a level, it also fetches the next one in order."""
        levels = a.row.width >> self.variant.features.bit_length() - 1
        upcoming = self.lookup.level(a, where(index + 1 < levels, index + 1, index))
        size = upcoming.rows * self.variant.features * a.row.table_step
        step = where(size > a.schedule.tile * 64, 128, constant(64, "int64"))
        is_worth = (index + 1 < levels) & (size > 0) & (size < a.schedule.tile * 256 + 1)
        address = self.lookup.address(a, upcoming.first)
        return _Pass(index, scratch, first_row, rows, address, where(is_worth, step, 0))

    def _row_at(self, on: _Pass, corner: Value | int, k: Value) -> Value:
        return on.scratch + ((k & RING - 1) + corner * RING) * 4

    def weight_at(self, on: _Pass, corner: Value | int, k: Value) -> Value:
        return on.scratch + self.places.weights + ((k & RING - 1) + corner * RING) * self.size

    def mask_at(self, on: _Pass, k: Value) -> Value:
        return on.scratch + self.places.masks + (k & RING - 1) * (self.mask_bits // 8)

    def row(self, on: _Pass, corner: Value | int, k: Value) -> Value:
        return self.cpu.load(self._row_at(on, corner, k), "int32")

    def weight(self, on: _Pass, corner: Value | int, k: Value, lanes: int = 1) -> Value:
        return self.cpu.load(self.weight_at(on, corner, k), self.variant.compute, lanes)

    def inside(self, run: _Run, k: Value) -> Value:
        """Return which lanes of the vector from k on have a point."""
        lanes = vector([constant(lane, "int64") for lane in range(self.lanes)])
        return lanes + k < run.length

    def cell(self, a: Job, on: _Pass, run: _Run, k: Value) -> Cell:
        def read(field: str, to: str) -> list[Value]:
            where_from = later(a, run.at, k), run.length - k, self.lanes
            return read_points(self.cpu, self.variant, a, *where_from, field, to)

        return self.lookup.cell(a, on.level, read)

    def locate(self, a: Job, on: _Pass, run: _Run, k: Value) -> None:
        """Put the corners of a vector of points into the ring."""
        cell, combine = self.cell(a, on, run, k), self.variant.combine
        rows = self.lookup.rows(self.lookup.level(a, on.level), cell)
        for corner, row in enumerate(rows):
            self.cpu.store(self._row_at(on, corner, k), row)
        for corner, weight in enumerate(() if combine.reduces else self.lookup.weights(cell)):
            self.cpu.store(self.weight_at(on, corner, k), weight)
        if combine.scatters:
            first, count, mask = on.first_row.to("int32"), on.rows.to("int32"), constant(0, "int32")
            for corner, row in enumerate(rows):
                mask |= where((row - first).below(count), constant(1 << corner, "int32"), 0)
            mask = where(cell.finite & self.inside(run, k), mask, 0)
            self.cpu.store(self.mask_at(on, k), mask.to(f"int{self.mask_bits}"))

    def prefetch(self, a: Job, on: _Pass, run: _Run, k: Value) -> None:
        """Prefetch a later point's rows. Neighbours along the first axis mostly share a line."""
        for corner in self.corners[::2]:
            vectors.prefetch(self.lookup.address(a, self.row(on, corner, k + AHEAD)))
        for line in () if self.variant.combine.scatters else (0, 64):
            vectors.prefetch(on.upcoming + (run.done + k) * on.upcoming_step + line)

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
    lookup, lanes = steps.lookup, steps.lanes

    @steps.cpu.part
    def interpolate(a: Job, on: _Pass, run: _Run, k: Value) -> None:
        steps.prefetch(a, on, run, k)
        rows = [steps.row(on, corner, k) for corner in steps.corners]
        found = lookup.interpolated(a, rows, [steps.weight(on, each, k) for each in steps.corners])
        lookup.write(a, later(a, run.at, k), on.level * found.lanes, found.each())

    @routine
    def use(a: Job, on: _Pass, run: _Run, first: int) -> None:
        for k in range(first, min(first + lanes, run.length)):
            interpolate(a, on, run, k)

    return _by_tiles(steps, use)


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
            cpu.store(address, where(steps.inside(run, k), after, before))

    @cpu.part
    def finish(a: Job, on: _Pass, run: _Run, k: Value) -> None:
        found = [cpu.load(address, variant.compute) for address in totals(a, on, run, k)]
        lookup.write(a, later(a, run.at, k), constant(0, "int64"), found)

    @routine
    def use(a: Job, on: _Pass, run: _Run, first: int) -> None:
        end = min(first + lanes, run.length)
        for k in range(first, end):
            multiply(a, on, run, k)
        add(a, on, run, first)
        if (on.level + 1) * features == a.row.width:
            for k in range(first, end):
                finish(a, on, run, k)

    return _by_tiles(steps, use)


def _gradient_of_table(steps: _Steps) -> Part:
    cpu, lookup, lanes, bits = steps.cpu, steps.lookup, steps.lanes, steps.mask_bits
    begin, level_of = cpu.part(steps.begin), cpu.part(lookup.level)
    mask_of = cpu.part(lambda on, k: cpu.load(steps.mask_at(on, k), f"int{bits}"))
    masks_from = cpu.part(lambda on, k: cpu.load(steps.mask_at(on, k), "int64"))
    lowest_bit = cpu.part(vectors.lowest_bit)

    @cpu.part
    def clear(a: Job, on: _Pass) -> None:
        first = lookup.address(a, on.first_row)
        vectors.clear(first, lookup.address(a, on.first_row + on.rows) - first)

    def add(a: Job, on: _Pass, k: Value, corner: Value | int, gradient: Value) -> None:
        address = lookup.address(a, steps.row(on, corner, k))
        total = cpu.load(address, gradient.dtype, gradient.lanes)
        cpu.store(address, fma(gradient, steps.weight(on, corner, k), total))

    @cpu.part
    def add_point(a: Job, on: _Pass, run: _Run, k: Value) -> None:
        steps.prefetch(a, on, run, k)
        gradient = lookup.gradient(a, later(a, run.at, k), on.level)
        for corner in steps.corners:
            add(a, on, k, corner, gradient)

    @cpu.part
    def add_corner(a: Job, on: _Pass, run: _Run, first: Value, bit: Value) -> None:
        k = first + (bit >> bits.bit_length() - 1)
        add(a, on, k, bit & bits - 1, lookup.gradient(a, later(a, run.at, k), on.level))

    @routine
    def use(a: Job, on: _Pass, run: _Run, first: int) -> None:
        if a.schedule.groups == 1:
            for k in range(first, first + lanes):
                if mask_of(on, k):
                    add_point(a, on, run, k)
            return
        # Other threads have the rest of this level's rows. A word holds several points' masks, so
        # this visits only the corners that are ours, and in the same order as above.
        for k in range(first, first + lanes, 64 // bits):
            masks = masks_from(on, k)
            while masks:
                add_corner(a, on, run, k, lowest_bit(masks))
                masks &= masks - 1

    walk = steps.walker(use)

    @routine
    def run(a: Job, _chunk: int, first: int, last: int, scratch: int) -> None:
        groups = a.schedule.groups
        for item in range(first, last):
            # The finest levels take longest, so they go first and the others fill the gaps.
            index, group = divmod(a.schedule.items - 1 - item, groups)
            level = level_of(a, index)
            start, end = level.rows * group // groups, level.rows * (group + 1) // groups
            on = begin(a, index, level.first + start, end - start, scratch)
            # Clearing the rows here brings them into the cache. With more axes than a job has, only
            # the launch that has the first point may do it.
            if a.addresses.index == 0:
                clear(a, on)
            walk(a, on, 0, a.schedule.tile)

    return run


def build(variant: Variant) -> Part:
    steps, combine = _Steps(variant), variant.combine
    kernel = _gradient_of_points if combine.reduces else _features
    return chunks.worker(steps.cpu, (_gradient_of_table if combine.scatters else kernel)(steps))
