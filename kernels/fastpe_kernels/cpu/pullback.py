"""The kernel for the vjp of features with respect to one point's coordinates.

It recomputes the slope of each feature, multiplies that by the feature's gradient and its rate, and
sums over the columns.
"""

from __future__ import annotations

from ..dsl.machine import Machine, Part
from ..dsl.values import Value, constant, vector, where
from ..parts.combine import Combine, Rows
from ..parts.tokens import Token
from ..plan import Cursor, Variant
from .encoders import Direct, Memory
from .job import Job
from .routines import routine


def build(machine: Machine, variant: Variant, encoder: Direct) -> Part:
    """Return a routine with the same parameters as the one that `row.build` returns.

    Column c is always summed in lane `c % wide`, so the order of the additions is the same at any
    stride and on any processor.
    """
    wide = 32 // variant.itemsize

    def sums(a: Job, scratch: Value) -> list[Value]:
        return [scratch + a.schedule.slot + 8 * wide * k for k in range(variant.coordinates)]

    @machine.part
    def begin(a: Job, at: Cursor, scratch: Value) -> tuple[Rows, Token]:
        for address in sums(a, scratch):
            machine.store(address, vector([constant(0, "float64")] * wide))
        return Combine(machine, variant, wide).rows(a, at), encoder.locate(a, at, scratch)

    def step(whole: bool) -> Part:
        def accumulate(a: Job, scratch: Value, token: Token, rows: Rows, column: Value) -> None:
            how, columns = Combine(machine, variant, wide), [column + k for k in range(wide)]
            if whole:
                (gradient,) = how.fetch(a, rows, column)
            else:
                # Load lane by lane, which works at any stride and never reads past the row's end.
                single, inside = Combine(machine, variant, 1), a.row.width
                clamped = [where(each < inside, each, column) for each in columns]
                gradient = vector([single.fetch(a, rows, each)[0] for each in clamped])
            before = [machine.load(address, "float64", wide) for address in sums(a, scratch)]
            [[slope]] = encoder.values(a, [Memory(scratch)], [token], column, wide)
            after = how.accumulate_vjp(
                [gradient], slope, encoder.columns(a, Memory(scratch), column, wide), before
            )
            for address, old, new in zip(sums(a, scratch), before, after, strict=True):
                machine.store(
                    address, new if whole else where(vector(columns) < a.row.width, new, old)
                )

        return machine.part(accumulate)

    @machine.part
    def finish(a: Job, scratch: Value, rows: Rows) -> None:
        totals = [machine.load(address, "float64", wide) for address in sums(a, scratch)]
        Combine(machine, variant, wide).finish_vjp(a, rows, totals)

    accumulate_vector, accumulate_gathered = step(True), step(False)

    @routine
    def row(a: Job, at: Cursor, _following: Cursor, _count: int, scratch: int) -> None:
        rows, token = begin(a, at, scratch)
        vectors = a.row.width // wide if a.schedule.dense else 0
        for start in range(vectors):
            accumulate_vector(a, scratch, token, rows, start * wide)
        for start in range(vectors, (a.row.width + wide - 1) // wide):
            accumulate_gathered(a, scratch, token, rows, start * wide)
        finish(a, scratch, rows)

    return row
