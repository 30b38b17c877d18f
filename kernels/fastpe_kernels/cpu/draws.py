"""Makes the random draws of dropout for a row, in scratch memory, just before the row is combined.

One counter serves 8 elements, so a vector of counters serves several vectors of the result, and a
row may start in the middle of one. With the draws in memory, the column loop can load those of any
columns. `parts/philox.py` says what the draws are.
"""

from __future__ import annotations

from ..dsl.machine import Part
from ..dsl.values import Value, ValueLike, constant, vector, zipped
from ..parts import philox
from .job import DRAWS_MARGIN, Job
from .routines import routine
from .target import vector_bytes
from .vectors import Cpu


def address(a: Job, scratch: Value, k: ValueLike) -> Value:
    """Return where the draws of unrolled row `k` start. They are the last part of scratch memory."""
    end: Value = scratch + a.schedule.scratch
    return end - a.schedule.draws * (k + 1) + DRAWS_MARGIN


def build(cpu: Cpu) -> Part:
    """Return the routine `draw(a, scratch, k, element, step, count)`.

    It makes the draws of unrolled row `k`: those of `count` elements that lie `step` apart in the
    result, from `element` on.
    """
    # Each round waits for the one before it, so two vectors of counters go at a time.
    lanes, find = 2 * vector_bytes() // 8, cpu.part(address)

    def counting() -> Value:
        return vector([constant(lane, "int64") for lane in range(lanes)])

    @cpu.part
    def consecutive(a: Job, counter: Value, into: Value) -> None:
        words = [each.view("int32") for each in philox.words(a.addresses.key, counting() + counter)]
        low_halves = [lane & -2 | lane % 2 * 2 * lanes for lane in range(2 * lanes)]
        pairs = (words[k].pick(low_halves, words[k + 1]).view("int64") for k in (0, 2))
        cpu.store(into, zipped(*pairs))

    @cpu.part
    def scattered(a: Job, element: Value, step: Value, into: Value) -> None:
        cpu.store(into, philox.draws(a.addresses.key, counting() * step + element))

    @routine
    def draw(a: Job, scratch: int, k: int, element: int, step: int, count: int) -> None:
        into = find(a, scratch, k)
        if step == 1:
            for done in range(-(element & 7), count, 8 * lanes):
                consecutive(a, (element + done) >> 3, into + 2 * done)
        else:
            for done in range(0, count, lanes):
                scattered(a, element + done * step, step, into + 2 * done)

    return draw
