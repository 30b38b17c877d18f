"""Makes the random draws of dropout for a row, in scratch memory, just before the row is combined.

One counter serves 8 elements, so a vector of counters serves several vectors of the result, and a
row may start in the middle of one. With the draws in memory, the column loop can load those of any
columns. `parts/philox.py` says what the draws are.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..dsl.machine import Part
from ..dsl.values import Value, ValueLike, constant, vector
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

    def numbers(values: Iterable[int]) -> Value:
        return vector([constant(each, "int64") for each in values])

    def consecutive(counters: int) -> Part:
        # A vector of four lanes holds the counters 0, 2, 1 and 3. Its even lanes then make one
        # vector of draws and its odd lanes the next, and no word crosses to another 16 bytes.
        order = [k - k % lanes + k % lanes // 2 + k % 2 * lanes // 2 for k in range(counters)]

        def store_draws(a: Job, element: Value, into: Value) -> None:
            found = philox.words(a.addresses.key, numbers(order) + (element >> 3))
            pairs = [found[k] & 0xFFFFFFFF | found[k + 1] << 32 for k in (0, 2)]
            picks = [order.index(k) + half for k in range(counters) for half in (0, counters)]
            cpu.store(into, pairs[0].pick(picks, pairs[1]))

        return cpu.part(store_draws)

    # Each round waits for the one before it, so two vectors at a time are a fifth faster.
    one_vector, two_vectors = consecutive(lanes), consecutive(2 * lanes)

    @cpu.part
    def scattered(a: Job, element: Value, step: Value, into: Value) -> None:
        cpu.store(into, philox.draws(a.addresses.key, numbers(range(lanes)) * step + element))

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
