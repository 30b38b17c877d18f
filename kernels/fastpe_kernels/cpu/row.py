"""The kernel for a few rows: add, write or rotate their columns, and copy those that pass through.

It runs a loop of `columns.py` that is unrolled over `LoopConfig.unroll` rows, or over two or three
rows of a batch. Given fewer rows, or with `LoopConfig.in_order`, it takes each alone. Whole vectors
go first, and then 16 bytes at a time. The remaining columns go one at a time, as do all those of a
row in which they have gaps.

With AVX-512, for example, a row of 23 float32 columns is added as one 64-byte vector, one 16-byte
vector and three single columns.
"""

from __future__ import annotations

import functools
import operator

from ..dsl.machine import Part
from ..dsl.values import Value
from ..plan import ITEMSIZE, Cursor, Variant
from . import draws
from .columns import FirstRow, LaterRow, RowState, RowSteps, column_loops
from .encoders import Anchored, Direct
from .job import Job, LoopConfig
from .routines import routine
from .vectors import Cpu


def build(machine: Cpu, variant: Variant, config: LoopConfig, encoder: Direct) -> Part:
    steps, part = RowSteps(machine, variant, config, encoder, 1), machine.part
    wide, narrow = steps.wide, 16 // variant.itemsize
    anchored, copies, grid = isinstance(encoder, Anchored), variant.copies, variant.grid
    # Computing an anchor is all arithmetic, so the widest vectors are the fastest.
    anchor_lanes = 64 // ITEMSIZE[variant.compute]
    unroll, shares, together = config.unroll, config.shares, config.unroll > 1

    @part
    def is_stale(a: Job, states: tuple[RowState, ...]) -> Value:
        assert isinstance(encoder, Anchored)
        each = [encoder.is_stale(a, state.memory, state.token) for state in states[: config.slots]]
        return functools.reduce(operator.or_, each)

    @part
    def anchor(a: Job, state: RowState, column: Value) -> None:
        assert isinstance(encoder, Anchored)
        encoder.anchor(a, state.memory, state.token, column, anchor_lanes)

    @part
    def mark(state: RowState) -> None:
        assert isinstance(encoder, Anchored)
        encoder.mark(state.memory, state.token)

    def copier(lanes: int) -> Part:
        return part(lambda a, state, column: steps.copy(lanes, a, state, column))

    passed_through = part(steps.passed_through)
    bounds, take, combine_one = part(steps.bounds), part(steps.take), steps.combiner(1)
    copy_wide, copy_narrow, copy_one = map(copier, (wide, narrow, 1))

    @routine
    def renew(a: Job, state: RowState, column: int, last: int) -> None:
        """Compute the row's anchor unless its memory holds that one already."""
        if is_stale(a, (state,)):
            while column < last:
                anchor(a, state, column)
                column += anchor_lanes
            mark(state)

    def unrolled(size: int) -> Part:
        these = RowSteps(machine, variant, config, encoder, size)
        take_all, columns = part(these.take_all), column_loops(these, narrows=shares)

        @routine
        def combine_all(
            a: Job, at: Cursor, following: Cursor, count: int, scratch: int, block: int
        ) -> int:
            first, last = bounds(a, block)
            states = take_all(a, at, following, scratch, block, count)
            if anchored:
                if is_stale(a, states):
                    for k in range(1 if shares else unroll):
                        renew(a, take(a, at, following, scratch, block, k), first, last)
            done: int = columns(a, states, count, first, last if a.schedule.dense else first)
            return done

        return combine_all

    combine_full, combine_three, combine_two = map(unrolled, (unroll, 3, 2))
    # A learned row needs no buffer, since it is in the cache once the first row has read it.
    buffers = config.in_order and not variant.reads_rows
    combine_alone, combine_later = (
        column_loops(kind(machine, variant, config, encoder, 1), narrows=True)
        for kind in (FirstRow if buffers else RowSteps, LaterRow)
    )
    drops, draw, elements = variant.drops, draws.build(machine), part(steps.elements)
    fewest, ragged = 2 if shares and config.by_policy else unroll, config.ragged

    @routine
    def rows(a: Job, at: Cursor, following: Cursor, count: int, scratch: int) -> None:
        if drops:
            apart, length = elements(a, at)
            draw(a, scratch, count, at.element, apart, a.row.element_step, length)
        if copies:
            for k in range(2 * count):
                state = take(a, at, following, scratch, 0, k >> 1)
                column, end = passed_through(a, k & 1)
                dense = end if a.schedule.dense else 0
                while column + wide <= dense:
                    copy_wide(a, state, column)
                    column += wide
                while column + narrow <= dense:
                    copy_narrow(a, state, column)
                    column += narrow
                while column < end:
                    copy_one(a, state, column)
                    column += 1
        block = 0
        while block < (a.schedule.blocks if grid else 1):
            first, last = bounds(a, block)
            done, dense = first, last if a.schedule.dense else first
            if ragged:
                if count == 2:
                    done = combine_two(a, at, following, count, scratch, block)
                elif count == 3:
                    done = combine_three(a, at, following, count, scratch, block)
            if together:
                if fewest <= count <= unroll:
                    done = combine_full(a, at, following, count, scratch, block)
            if done < last:
                left = done
                for k in range(1 if buffers else count):
                    state = take(a, at, following, scratch, block, k)
                    if anchored:
                        renew(a, state, first, last)
                    left = combine_alone(a, (state,), 1, done, dense)
                if buffers:
                    for k in range(1, count):
                        state = take(a, at, following, scratch, block, k)
                        combine_later(a, (state,), 1, done, dense)
                for k in range(count if left < last else 0):
                    state = take(a, at, following, scratch, block, k)
                    for lone in range(left, last):
                        combine_one(a, (state,), 1, lone)
            block += 1

    return rows
