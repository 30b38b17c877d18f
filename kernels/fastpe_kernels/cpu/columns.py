"""The CPU kernel's innermost loop, which goes along the columns of one row or of a few at once.

    for each vector of columns:
        prefetch(what lies ahead)
        x = load(each row)
        store(each row, combine(x, the encoding))

`RowSteps` has the steps, and `column_loops` makes the loop of them. `row.py` decides which rows
take which loop.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import NamedTuple

from ..dsl.machine import Part
from ..dsl.values import Value, ValueLike, constant, when, where
from ..parts.combine import Combine, Rows
from ..parts.tokens import Token, TokenReader, advance
from ..plan import ITEMSIZE, Cursor, Variant
from . import draws
from .encoders import Anchored, Direct, Memory
from .job import STEPS, Job, LoopConfig
from .routines import routine
from .target import vector_bytes
from .vectors import Cpu, prefetch, prefetch_rows

#: How far ahead a kernel for cached data prefetches.
NEAR_BYTES = 256


class RowState(NamedTuple):
    """What the column loop needs to know about one of the rows that it is working on."""

    rows: Rows
    token: Token
    #: The scratch memory in which the encoder keeps this row's anchor or weights.
    memory: Memory
    #: With ids, the source row that is prefetched while this row is combined.
    upcoming: Value
    #: The scratch memory in which `FirstRow` leaves the encoding for `LaterRow`.
    buffer: Value


class RowSteps:
    """The steps of one column loop, which is unrolled over `unroll` rows."""

    def __init__(
        self, machine: Cpu, variant: Variant, config: LoopConfig, encoder: Direct, unroll: int
    ) -> None:
        self.machine, self.variant, self.config, self.encoder = machine, variant, config, encoder
        self.unroll = unroll
        self.wide = vector_bytes() // variant.itemsize

    def _combine(self, a: Job, lanes: int) -> Combine:
        streams = a.schedule.streams if self.config.by_policy else None
        return Combine(Cpu(streams, self.machine.short_nans), self.variant, lanes)

    def _cursor(self, a: Job, at: Cursor, k: ValueLike) -> Cursor:
        if not self.config.shares:
            return advance(at, a.own.step, k * STEPS)
        return advance(at, a.shared.step.of_data(), k)

    def slot(self, a: Job, scratch: Value, k: ValueLike) -> Value:
        own = isinstance(self.encoder, Anchored) and not self.config.shares
        address: Value = scratch + k * a.schedule.slot if own else scratch
        return address

    def elements(self, a: Job, at: Cursor) -> tuple[Value, Value]:
        """Return the distance between two unrolled rows, and a row's length, both in elements."""
        return self._cursor(a, at, 1).element - at.element, a.row.width * self.variant.span

    def bounds(self, a: Job, block: Value) -> tuple[ValueLike, ValueLike]:
        found = TokenReader(self.machine, self.variant).block(a, block)
        return (0, a.row.width) if found is None else (found.first, found.last)

    def passed_through(self, a: Job, run: Value) -> tuple[Value, Value]:
        """Return the start and the end of a run of columns that are copied unchanged.

        In a rotation, run 0 lies before the encoded columns, and run 1 lies after them. Otherwise
        run 0 has them all.
        """
        encoded = a.row.width * self.variant.span
        before = run.equals(0)
        if not self.variant.rotates:
            return run * 0, where(before, a.row.copied, 0)
        first = where(before, 0, a.row.encoded_from + encoded)
        return first, where(before, a.row.encoded_from, a.row.copied + encoded)

    def take(
        self, a: Job, at: Cursor, following: Cursor, scratch: Value, block: Value, k: ValueLike
    ) -> RowState:
        """Return the state of row `k` of the unrolled rows that start at `at`."""
        at, find = self._cursor(a, at, k), Combine(self.machine, self.variant, 1).rows
        rows = find(a, at, TokenReader(self.machine, self.variant).block(a, block))
        upcoming = (find(a, self._cursor(a, following, k)) if self.variant.ids else rows).source
        if self.variant.drops:
            rows = rows._replace(draws=draws.address(a, scratch, k))
        if self.variant.norms_source:
            rows = rows._replace(inverse=self.machine.load(at.sums, self.variant.compute))
        token = self.encoder.locate(a, at, block)
        memory = self.encoder.memory(a, self.slot(a, scratch, k), block, token)
        return RowState(rows, token, memory, upcoming, scratch + a.schedule.slot)

    def take_all(
        self, a: Job, at: Cursor, following: Cursor, scratch: Value, block: Value, count: Value
    ) -> tuple[RowState, ...]:
        """Return the states of the unrolled rows. Any beyond `count` repeat the first one."""
        rows = (
            where(count > k, constant(k, "int64"), 0) if self._may_lack(k) else k
            for k in range(self.unroll)
        )
        return tuple(self.take(a, at, following, scratch, block, k) for k in rows)

    def _may_lack(self, k: int) -> bool:
        """Return whether the unrolled loop may be given too few rows to have a row `k`.

        A loop that waits for memory has time for that test. Others are compiled for each count.
        """
        return self.config.shares and self.config.by_policy and k >= 2

    def _prefetch_near(self, a: Job, states: tuple[RowState, ...], column: Value) -> None:
        """Prefetch a little way ahead of each vector, in a job whose data is in some cache.

        Stores complete in order, so one that misses holds up the rest, above all when it spans two
        lines. Prefetching saves from a tenth to a third of the time on Intel's servers. It is left
        out for 16-bit types, whose kernels wait for arithmetic and not for memory. It is also left
        out for vectors of half a line, which would ask for each line twice: on Zen 3, that slows a
        sequence-first add by a tenth.
        """
        how, size = self._combine(a, self.wide), self.variant.itemsize
        reads = self.variant.combine.reads_source and not self.variant.norms_source
        for state in states if size > 2 and vector_bytes() == 64 else ():
            rows = [state.rows.out] + [state.rows.source] * reads
            for first, count in how.runs(a, state.rows, column):
                for row, line in itertools.product(rows, range(0, count * size, 64)):
                    prefetch(row + first * size + (line + NEAR_BYTES))

    def _prefetch(self, a: Job, states: tuple[RowState, ...], column: Value) -> None:
        variant, walk = self.variant, a.schedule
        along = column * (variant.span * variant.itemsize)
        sources = [each.upcoming for each in states if variant.combine.reads_source]
        outs, size = [each.rows.out for each in states], variant.span * vector_bytes()
        if variant.norms_source:
            # These rows have just been summed, so it is the next item's that are not in the cache.
            prefetch_rows(sources, along + a.own.step.source * walk.tile, size)
            sources = []
        elif self.config.hops:
            prefetch_rows(sources, along + a.own.step.source, size)
            sources = []
        if not self.config.by_policy:
            self._prefetch_near(a, states, column)
            return
        with when(~walk.prefetch_bytes.equals(0)):
            prefetch_rows(sources, along + (0 if variant.ids else walk.prefetch_bytes), size)
            with when(~walk.out_prefetch_bytes.equals(0)):
                prefetch_rows(outs, along + walk.out_prefetch_bytes, size)

    def encodings(
        self, lanes: int, a: Job, states: tuple[RowState, ...], column: Value
    ) -> list[list[Value]]:
        """Return each row's encoding at `column`, or only one if the rows share it."""
        variant, first, distinct = self.variant, states[0], states[: self.config.slots]
        tokens = [state.token for state in distinct]
        if variant.anchored and not (variant.positions or variant.offsets or variant.grid):
            # These positions differ by multiples of `STEPS`, so they have the same step. Giving all
            # the tokens the first one's position lets them share each load of the step table.
            tokens = [each._replace(coordinates=first.token.coordinates) for each in tokens]
        return self.encoder.values(a, [state.memory for state in distinct], tokens, column, lanes)

    def combine(
        self, lanes: int, a: Job, states: tuple[RowState, ...], count: Value, column: Value
    ) -> None:
        how = self._combine(a, lanes)
        if lanes == self.wide:
            self._prefetch(a, states, column)
        # All the loads come first, because a load that follows a store must wait for it if the last
        # 12 bits of their addresses match.
        fetched = [how.fetch(a, state.rows, column) for state in states]
        encodings = self.encodings(lanes, a, states, column)
        with contextlib.ExitStack() as nested:
            for k, (state, x) in enumerate(zip(states, fetched, strict=True)):
                if self._may_lack(k):
                    nested.enter_context(when(count > k))
                how.finish(a, state.rows, column, x, encodings[k % len(encodings)])

    def combiner(self, lanes: int) -> Part:
        return self.machine.part(
            lambda a, states, count, column: self.combine(lanes, a, states, count, column)
        )

    def copy(self, lanes: int, a: Job, state: RowState, column: Value) -> None:
        how = self._combine(a, lanes)
        how.finish_copy(a, state.rows, column, how.fetch_copy(a, state.rows, column))


def _buffered(a: Job, variant: Variant, state: RowState, column: Value) -> list[Value]:
    """Return the address in the buffer of each vector of the encoding at `column`."""
    first = state.buffer + column * ITEMSIZE[variant.compute]
    return [first + k * a.schedule.pitch for k in range(variant.span)]


class FirstRow(RowSteps):
    """Combines one row, and leaves its encoding in a buffer for the other rows that share it."""

    def encodings(
        self, lanes: int, a: Job, states: tuple[RowState, ...], column: Value
    ) -> list[list[Value]]:
        (values,) = super().encodings(lanes, a, states, column)
        places = _buffered(a, self.variant, states[0], column)
        for address, value in zip(places, values, strict=True):
            self.machine.store(address, value)
        return [values]


class LaterRow(RowSteps):
    """Combines one row with the encoding that `FirstRow` left in the buffer."""

    def encodings(
        self, lanes: int, a: Job, states: tuple[RowState, ...], column: Value
    ) -> list[list[Value]]:
        places = _buffered(a, self.variant, states[0], column)
        return [[self.machine.load(address, self.variant.compute, lanes) for address in places]]


def column_loops(steps: RowSteps, narrows: bool) -> Part:
    """Return a routine that combines whole vectors, and then 16 bytes at a time if `narrows`."""
    wide, narrow = steps.wide, 16 // steps.variant.itemsize
    combine_wide, combine_narrow = steps.combiner(wide), steps.combiner(narrow)
    # If there is no source, writing a column twice does no harm. A last vector that overlaps its
    # neighbour is then faster than narrower ones.
    overlaps = not steps.variant.combine.reads_source

    @routine
    def columns(a: Job, states: tuple[RowState, ...], count: int, column: int, last: int) -> int:
        """Combine the columns from `column` towards `last`, and return the first one left."""
        final = last - wide
        while column <= final:
            combine_wide(a, states, count, column)
            column += wide
            if overlaps:
                if column < last:
                    column = min(column, final)
        if narrows:
            while column + narrow <= last:
                combine_narrow(a, states, count, column)
                column += narrow
        return column

    return columns
