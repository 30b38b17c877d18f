"""Makes dropout's mask for a row, in scratch memory, just before the row is combined.

One counter serves 8 elements, so a vector of counters serves several vectors of the result, and a
row may start in the middle of one. With the mask in memory, the column loop can load that of any
columns. It has an int16 for each element's draw, and `parts/philox.py` says what the draws are.
"""

from __future__ import annotations

from ..dsl.machine import Part
from ..dsl.values import Value, ValueLike, constants, zipped
from ..parts import philox
from .job import DRAWS_MARGIN, Job
from .routines import routine
from .target import vector_bytes
from .vectors import Cpu


def address(a: Job, scratch: Value, k: ValueLike) -> Value:
    """Return where the mask of unrolled row `k` starts, at the end of scratch memory."""
    end: Value = scratch + a.schedule.scratch
    return end - a.schedule.draws * (k + 1) + DRAWS_MARGIN


def build(cpu: Cpu) -> Part:
    """Return the routine `draw(a, scratch, k, element, step, count)`.

    It makes the mask of unrolled row `k`: that of `count` elements that lie `step` apart in the
    result, from `element` on.
    """
    lanes, find = vector_bytes() // 4, cpu.part(address)

    def store_mask(a: Job, into: Value, draws: Value) -> None:
        cpu.store(into, philox.is_kept(draws, a.row.drop_below).to("int16"))

    def consecutive(counters: int) -> Part:
        # Lane k of each 16 bytes has a counter of the k-th vector of draws, so that no word has to
        # cross to another 16 bytes.
        order = [k - k % lanes + k % lanes // 4 + k % 4 * lanes // 4 for k in range(counters)]

        def make(a: Job, element: Value, into: Value) -> None:
            low, high = constants(order, "int32") + (element >> 3).to("int32"), element >> 35
            found = philox.words(a.addresses.key, low, high.to("int32"))
            first, second = (zipped(*found[k : k + 2]).view("int64") for k in (0, 2))
            picks = [order.index(k) + half for k in range(counters) for half in (0, counters)]
            store_mask(a, into, first.pick(picks, second).view("int16"))

        return cpu.part(make)

    # Each round waits for the one before it, so several vectors at a time are a fifth faster.
    one_vector, two_vectors, four_vectors = (consecutive(n * lanes) for n in (1, 2, 4))

    @cpu.part
    def scattered(a: Job, element: Value, step: Value, into: Value) -> None:
        elements = constants(range(lanes), "int64") * step + element
        store_mask(a, into, philox.draws(a.addresses.key, elements))

    @routine
    def draw(a: Job, scratch: int, k: int, element: int, step: int, count: int) -> None:
        into = find(a, scratch, k)
        # Consecutive counters share their high half, except in a row that passes 2**35 elements.
        if step == 1 and element >> 35 == (element + count) >> 35:
            done = -(element & 7)
            while count - done > 24 * lanes:
                four_vectors(a, element + done, into + 2 * done)
                done += 32 * lanes
            if count - done > 8 * lanes:
                two_vectors(a, element + done, into + 2 * done)
                done += 16 * lanes
            if done < count:
                one_vector(a, element + done, into + 2 * done)
        else:
            for done in range(0, count, lanes):
                scattered(a, element + done * step, step, into + 2 * done)

    return draw
