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
    """Return where the draws of unrolled row `k` start, at the end of scratch memory."""
    end: Value = scratch + a.schedule.scratch
    return end - a.schedule.draws * (k + 1) + DRAWS_MARGIN


def build(cpu: Cpu) -> Part:
    """Return the routine `draw(a, scratch, k, element, step, count)`.

    It makes the draws of unrolled row `k`: those of `count` elements that lie `step` apart in the
    result, from `element` on.
    """
    lanes, find = vector_bytes() // 8, cpu.part(address)

    def counting(count: int) -> Value:
        return vector([constant(lane, "int64") for lane in range(count)])

    def consecutive(counters: int) -> Part:
        def store_draws(a: Job, element: Value, into: Value) -> None:
            found = philox.words(a.addresses.key, counting(counters) + (element >> 3))
            words = [each.view("int32") for each in found]
            low_halves = [lane & -2 | lane % 2 * 2 * counters for lane in range(2 * counters)]
            pairs = (words[k].pick(low_halves, words[k + 1]).view("int64") for k in (0, 2))
            cpu.store(into, zipped(*pairs))

        return cpu.part(store_draws)

    # Each round waits for the one before it, so two vectors at a time are a fifth faster.
    one_vector, two_vectors = consecutive(lanes), consecutive(2 * lanes)

    @cpu.part
    def scattered(a: Job, element: Value, step: Value, into: Value) -> None:
        cpu.store(into, philox.draws(a.addresses.key, counting(lanes) * step + element))

    @routine
    def draw(a: Job, scratch: int, k: int, element: int, step: int, count: int) -> None:
        into = find(a, scratch, k)
        if step == 1:
            done = -(element & 7)
            while count - done > 8 * lanes:
                two_vectors(a, element + done, into + 2 * done)
                done += 16 * lanes
            if done < count:
                one_vector(a, element + done, into + 2 * done)
        else:
            for done in range(0, count, lanes):
                scattered(a, element + done * step, step, into + 2 * done)

    return draw
