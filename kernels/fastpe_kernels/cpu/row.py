"""The kernel for a few rows: add, write or rotate their columns, and copy those that pass through.

It runs one column loop that is unrolled over `LoopConfig.unroll` rows. Two or three rows that share
an encoding take the same loop, which then skips the stores of the missing rows. Otherwise it takes
each row alone. Whole vectors go first, and then 16 bytes at a time. The remaining columns go one at
a time, as do all the columns of a row in which they are not adjacent.

With AVX-512, for example, a row of 23 float32 columns is added as one 64-byte vector, one 16-byte
vector and three single columns.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import NamedTuple

from ..dsl.machine import Part
from ..dsl.values import Value, ValueLike, constant, when, where
from ..parts.combine import Combine, Rows
from ..parts.tokens import Token, TokenReader, advance
from ..plan import ITEMSIZE, Cursor, Variant
from .encoders import Anchored, Direct, Memory
from .job import STEPS, Job, LoopConfig
from .routines import routine
from .target import vector_bytes
from .vectors import Cpu, prefetch


class RowState(NamedTuple):
    """What the column loop needs to know about one of the rows that it is working on."""

    rows: Rows
    token: Token
    #: The scratch memory in which the encoder keeps this row's anchor or weights.
    memory: Memory
    #: The address of the source that is prefetched while this row is combined.
    upcoming: Value


class RowSteps:
    def __init__(self, machine: Cpu, variant: Variant, config: LoopConfig, encoder: Direct) -> None:
        self.machine, self.variant, self.config, self.encoder = machine, variant, config, encoder
        self.wide = vector_bytes() // variant.itemsize

    def _combine(self, a: Job, lanes: int) -> Combine:
        # A tiled kernel's rows lie in scratch memory, which must stay in the cache.
        streams = None if self.config.tiled else a.schedule.streams
        return Combine(Cpu(streams, self.machine.short_nans), self.variant, lanes)

    def _cursor(self, a: Job, at: Cursor, k: ValueLike) -> Cursor:
        if not self.config.shares:
            return advance(at, a.own.step, k * STEPS)
        return advance(at, a.shared.step.of_data(), k)

    def slot(self, a: Job, scratch: Value, k: ValueLike) -> Value:
        own = isinstance(self.encoder, Anchored) and not self.config.shares
        address: Value = scratch + k * a.schedule.slot if own else scratch
        return address

    def bounds(self, a: Job, block: Value) -> tuple[ValueLike, ValueLike]:
        found = TokenReader(self.machine, self.variant).block(a, block)
        return (0, a.row.width) if found is None else (found.first, found.last)

    def passed_through(self, a: Job, run: Value) -> tuple[Value, Value]:
        """Return the start and the end of a run of columns that are copied unchanged.

        Run 0 lies before the encoded columns, and run 1 lies after them.
        """
        encoded = a.row.width * self.variant.span
        before = run.equals(0)
        first = where(before, 0, a.row.encoded_from + encoded)
        return first, where(before, a.row.encoded_from, a.row.copied + encoded)

    def take(
        self, a: Job, at: Cursor, following: Cursor, scratch: Value, block: Value, k: ValueLike
    ) -> RowState:
        """Return the state of row `k` of the unrolled rows that start at `at`."""
        at, find = self._cursor(a, at, k), Combine(self.machine, self.variant, 1).rows
        rows = find(a, at, TokenReader(self.machine, self.variant).block(a, block))
        upcoming = rows.source + a.schedule.prefetch_bytes
        if self.variant.ids:
            upcoming = find(a, self._cursor(a, following, k)).source
        memory = self.encoder.block_memory(a, self.slot(a, scratch, k), block)
        return RowState(rows, self.encoder.locate(a, at, block), memory, upcoming)

    def take_all(
        self, a: Job, at: Cursor, following: Cursor, scratch: Value, block: Value, count: Value
    ) -> tuple[RowState, ...]:
        """Return the states of the unrolled rows. Any beyond `count` repeat the first one."""
        rows = (
            where(self._exists(k, count), constant(k, "int64"), 0)
            for k in range(self.config.unroll)
        )
        return tuple(self.take(a, at, following, scratch, block, k) for k in rows)

    def _exists(self, k: int, count: Value) -> Value:
        """Return whether the unrolled loop has a row `k`. Only shared rows can be missing."""
        return count > k if self.config.shares and k >= 2 else constant(1, "bool")

    def _prefetch(self, a: Job, states: tuple[RowState, ...], column: Value) -> None:
        span, ahead = self.variant.span, a.schedule.out_prefetch_bytes
        first = column * (span * self.variant.itemsize)
        lines = [(each, first + k) for each in states for k in range(0, span * vector_bytes(), 64)]
        with when(~a.schedule.prefetch_bytes.equals(0)):
            for state, along in lines if self.variant.combine.reads_source else ():
                prefetch(state.upcoming + along)
            with when(~ahead.equals(0)):
                for state, along in lines:
                    prefetch(state.rows.out + ahead + along)

    def combine(
        self, lanes: int, a: Job, states: tuple[RowState, ...], count: Value, column: Value
    ) -> None:
        variant, how, first = self.variant, self._combine(a, lanes), states[0]
        if lanes == self.wide and not self.config.tiled:
            self._prefetch(a, states, column)
        # All the loads come first, because a load that follows a store must wait for it if the last
        # 12 bits of their addresses match.
        fetched = [how.fetch(a, state.rows, column) for state in states]
        distinct = states[: self.config.slots]
        tokens = [state.token for state in distinct]
        if variant.anchored and not (variant.positions or variant.offsets or variant.grid):
            # These positions differ by multiples of `STEPS`, so they have the same step. Giving all
            # the tokens the first one's position lets them share each load of the step table.
            tokens = [each._replace(coordinates=first.token.coordinates) for each in tokens]
        encodings = self.encoder.values(
            a, [state.memory for state in distinct], tokens, column, lanes
        )
        with contextlib.ExitStack() as nested:
            for k, (state, x) in enumerate(zip(states, fetched, strict=True)):
                nested.enter_context(when(self._exists(k, count)))
                how.finish(a, state.rows, column, x, encodings[k % len(encodings)])

    def copy(self, lanes: int, a: Job, state: RowState, column: Value) -> None:
        how = self._combine(a, lanes)
        how.finish_copy(a, state.rows, column, how.fetch_copy(a, state.rows, column))


def build(machine: Cpu, variant: Variant, config: LoopConfig, encoder: Direct) -> Part:
    steps, part = RowSteps(machine, variant, config, encoder), machine.part
    wide, narrow = steps.wide, 16 // variant.itemsize
    anchored, copies, grid = isinstance(encoder, Anchored), variant.copies, variant.grid
    # Computing an anchor is all arithmetic, so the widest vectors are the fastest.
    anchor_lanes = 64 // ITEMSIZE[variant.compute]
    unroll, shares, together = config.unroll, config.shares, config.unroll > 1
    fewest = 2 if shares else unroll  # This many rows are enough for the unrolled loop.
    # If there is no source, writing a column twice does no harm. A last vector that overlaps its
    # neighbour is then faster than narrower ones.
    overlaps = not variant.combine.reads_source

    @part
    def is_stale(a: Job, states: tuple[RowState, ...]) -> Value:
        assert isinstance(encoder, Anchored)
        each = [encoder.is_stale(a, state.memory, state.token) for state in states[: config.slots]]
        return functools.reduce(operator.or_, each)

    @part
    def anchor(a: Job, state: RowState, column: Value) -> None:
        assert isinstance(encoder, Anchored)
        encoder.anchor(a, state.memory, state.token, column, anchor_lanes)

    def combiner(lanes: int) -> Part:
        return part(lambda a, states, count, column: steps.combine(lanes, a, states, count, column))

    def copier(lanes: int) -> Part:
        return part(lambda a, state, column: steps.copy(lanes, a, state, column))

    passed_through = part(steps.passed_through)
    bounds, take, take_all = part(steps.bounds), part(steps.take), part(steps.take_all)
    combine_wide, combine_narrow, combine_one = map(combiner, (wide, narrow, 1))
    copy_wide, copy_narrow, copy_one = map(copier, (wide, narrow, 1))

    @routine
    def renew(a: Job, state: RowState, column: int, last: int) -> None:
        """Compute the row's anchor again if scratch memory holds a different one."""
        if is_stale(a, (state,)):
            while column < last:
                anchor(a, state, column)
                column += anchor_lanes

    @routine
    def combine_vectors(
        a: Job, states: tuple[RowState, ...], count: int, column: int, last: int
    ) -> int:
        """Combine whole vectors from `column` up to `last`, and return the first column left."""
        final = last - wide
        while column <= final:
            combine_wide(a, states, count, column)
            column += wide
            if overlaps:
                if column < last:
                    column = min(column, final)
        return column

    @routine
    def rows(a: Job, at: Cursor, following: Cursor, count: int, scratch: int) -> None:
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
            if together:
                if count >= fewest:
                    states = take_all(a, at, following, scratch, block, count)
                    if anchored:
                        if is_stale(a, states):
                            for k in range(1 if shares else unroll):
                                renew(a, take(a, at, following, scratch, block, k), first, last)
                    done = combine_vectors(a, states, count, first, dense)
                    if shares:
                        while done + narrow <= dense:
                            combine_narrow(a, states, count, done)
                            done += narrow
            for k in range(count if done < last else 0):
                state = take(a, at, following, scratch, block, k)
                if anchored:
                    renew(a, state, first, last)
                column = combine_vectors(a, (state,), 1, done, dense)
                while column + narrow <= dense:
                    combine_narrow(a, (state,), 1, column)
                    column += narrow
                for lone in range(column, last):
                    combine_one(a, (state,), 1, lone)
            block += 1

    return rows
