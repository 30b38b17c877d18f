"""Makes dropout's draws for a few rows, in scratch memory, just before the rows are combined.

One counter serves 8 elements, so a vector of counters serves several vectors of the result, and a
row may start in the middle of one. With the draws in memory, the column loop can load those of any
columns. There is an int16 for each element, and `parts/philox.py` says what they are.

Each round of Philox waits for the one before it, so four vectors of counters run side by side. Four
rows get one each, two rows get two each, and a single row gets them all.
"""

from __future__ import annotations

from typing import NamedTuple

from ..dsl.machine import Part
from ..dsl.values import Value, ValueLike, constant, constants, joined, zipped
from ..parts import philox
from .job import DRAWS_BEFORE, Job
from .routines import routine
from .target import vector_bytes
from .vectors import Cpu, fenced


class _Start(NamedTuple):
    """The first element of a vector of counters, and the address of its draw."""

    element: Value
    into: Value


def address(a: Job, scratch: Value, k: ValueLike) -> Value:
    """Return where the draws of unrolled row `k` start, at the end of scratch memory."""
    end: Value = scratch + a.schedule.scratch
    return end - a.schedule.draws * (k + 1) + DRAWS_BEFORE


def build(cpu: Cpu) -> Part:
    """Return the routine `draw(a, scratch, rows, element, apart, step, count)`.

    It serves from one to four rows, which start `apart` elements apart in the result, from
    `element` on. Each has `count` elements that lie `step` apart.
    """
    lanes, find = vector_bytes() // 4, cpu.part(address)
    # Lane k of each 16 bytes has a counter of the k-th vector of draws, so that no word has to
    # cross to another 16 bytes.
    order = [k // 4 + k % 4 * lanes // 4 for k in range(lanes)]

    @cpu.part
    def deal(
        a: Job, scratch: Value, first: Value, rows: Value, element: Value, apart: Value
    ) -> tuple[_Start, ...]:
        """Deal the four vectors to 1, 2 or 4 rows, from the row numbered `first` on."""

        def start(k: Value) -> _Start:
            # For 1, 2 or 4 rows, these are `k % rows` and `k // rows` without a division.
            row, vectors_before = first + (k & rows - 1), k >> (rows >> 1)
            row_element = element + row * apart
            column = vectors_before * (8 * lanes) - (row_element & 7)
            return _Start(row_element + column, address(a, scratch, row) + 2 * column)

        return tuple(start(constant(k, "int64")) for k in range(4))

    @cpu.part
    def consecutive(a: Job, starts: tuple[_Start, ...], done: Value) -> None:
        """Store the draws of four vectors of counters, each `done` elements beyond its start."""
        low = joined([constants(order, "int32") + (at.element >> 3).to("int32") for at in starts])
        high = (starts[0].element >> 35).to("int32")
        words = philox.words(a.addresses.key, low + (done >> 3).to("int32"), high)
        # Without the fences, LLVM merges the last round's shuffles with these into slower ones.
        first, second = (zipped(*map(fenced, words[k : k + 2])).view("int64") for k in (0, 2))
        picks = [order.index(k) + half for k in range(lanes) for half in (0, low.lanes)]
        for k, at in enumerate(starts):
            cpu.store(at.into + 2 * done, first.pick([k * lanes + n for n in picks], second))

    @cpu.part
    def scattered(a: Job, element: Value, step: Value, into: Value) -> None:
        elements = constants(range(lanes), "int64") * step + element
        cpu.store(into, philox.draws(a.addresses.key, elements))

    @routine
    def draw(
        a: Job, scratch: int, rows: int, element: int, apart: int, step: int, count: int
    ) -> None:
        # The counters share their high half, unless the rows pass a multiple of 2**35 elements.
        if step == 1 and element >> 35 == (element + (rows - 1) * apart + count) >> 35:
            # A row that starts in the middle of a counter needs up to 7 draws more.
            row, needed = 0, count + 7 if (element | apart) & 7 else count
            while row < rows:
                some = 2 if rows - row == 3 else rows - row
                starts, done = deal(a, scratch, row, some, element, apart), 0
                while done < needed:
                    consecutive(a, starts, done)
                    done += 32 * lanes >> (some >> 1)  # Each row got `4 // some` vectors.
                row += some
        else:
            for row in range(rows):
                row_element, into = element + row * apart, find(a, scratch, row)
                for done in range(0, count, lanes):
                    scattered(a, row_element + done * step, step, into + 2 * done)

    return draw
