"""Keeps a long sum for the gradient of a norm's weight from drifting.

Each addition to a float32 sum is rounded, and equal terms all round the same way. So after every
`SUMMED_ROWS` rows, a head's sums move from `Addresses.partials` into float64 totals in scratch
memory, and start again from zero. At the end of a chunk the totals move back.

In scratch memory, each head has a count of its rows since the last move, and then its totals.
"""

from __future__ import annotations

from ..dsl.values import Value, constant, repeat, when
from ..plan import ITEMSIZE, SUMMED_ROWS, Variant
from .job import Job
from .vectors import Cpu


class Totals:
    def __init__(self, cpu: Cpu, variant: Variant) -> None:
        self.cpu, self.variant, self.size = cpu, variant, ITEMSIZE[variant.compute]

    def _counter(self, a: Job, head: Value, scratch: Value) -> Value:
        address: Value = scratch + a.schedule.totals + head * (a.row.columns(self.variant) + 1) * 8
        return address

    def _move(self, a: Job, head: Value, scratch: Value, back: bool) -> None:
        """Add a head's sums to its totals. Keep the result in one place, and zero the other."""
        cpu, compute, width = self.cpu, self.variant.compute, a.row.columns(self.variant)
        counter = self._counter(a, head, scratch)

        def move(column: Value) -> None:
            recent = a.addresses.partials + (head * width + column) * self.size
            earlier = counter + (column + 1) * 8
            total = cpu.read(recent, compute, "float64") + cpu.load(earlier, "float64")
            cpu.store(recent, total.to(compute) if back else constant(0, compute))
            cpu.store(earlier, constant(0, "float64") if back else total)

        repeat(constant(0, "int64") + width, move)
        cpu.store(counter, constant(0, "int64"))

    def clear(self, a: Job, scratch: Value) -> None:
        """Zero the counts and the totals, which are the last thing in scratch memory."""
        zero = constant(0, "int64")
        repeat(
            a.schedule.scratch, lambda k: self.cpu.store(scratch + k, zero), a.schedule.totals, 8
        )

    def count_row(self, a: Job, head: Value, scratch: Value) -> None:
        counter = self._counter(a, head, scratch)
        rows = self.cpu.load(counter, "int64") + 1
        self.cpu.store(counter, rows)
        with when(rows >= SUMMED_ROWS):
            self._move(a, head, scratch, back=False)

    def end_chunk(self, a: Job, scratch: Value) -> None:
        repeat(a.schedule.heads, lambda head: self._move(a, head, scratch, back=True))
