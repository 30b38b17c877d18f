"""The kernel for one point's gradient: recompute the slopes and contract them with a gradient."""

from __future__ import annotations

from typing import Any

from numba import njit

from ..parts.combine import Combine, Rows
from ..parts.lanes import Value, constant, vector
from ..parts.machine import Machine
from ..parts.tokens import Token
from ..plan import Cursor, Variant
from .codes import Direct
from .job import Job, lanes


def build(machine: Machine, variant: Variant, code: Direct) -> Any:
    """`row(a, at, scratch)`. Column c always joins lane c % lanes, so strides change no bits."""
    wide = lanes(variant)

    def sums(a: Job, scratch: Value) -> list[Value]:
        return [scratch + a.schedule.stage + 8 * wide * k for k in range(variant.coordinates)]

    @machine.part
    def begin(a: Job, at: Cursor, scratch: Value) -> tuple[Rows, Token]:
        for address in sums(a, scratch):
            machine.store(address, vector([constant(0, "float64")] * wide))
        return Combine(machine, variant, wide).rows(a, at), code.locate(a, at, scratch)

    def step(count: int) -> Any:
        def pull(a: Job, scratch: Value, token: Token, rows: Rows, column: Value) -> None:
            how = Combine(machine, variant, count)
            lane = (column & wide - 1) * 8 if count == 1 else 0
            addresses = [address + lane for address in sums(a, scratch)]
            totals = how.pull(
                how.fetch(a, rows, column),
                code.value(a, scratch, token, column, count),
                code.columns(a, scratch, column, count),
                [machine.load(address, "float64", count) for address in addresses],
            )
            for address, total in zip(addresses, totals, strict=True):
                machine.store(address, total)

        return machine.part(pull)

    @machine.part
    def finish(a: Job, scratch: Value, rows: Rows) -> None:
        totals = [machine.load(address, "float64", wide) for address in sums(a, scratch)]
        Combine(machine, variant, wide).finish_pull(a, rows, totals)

    pull_vector, pull_one = step(wide), step(1)

    @njit(inline="always")
    def row(a: Job, at: Cursor, scratch: int) -> None:
        rows, token = begin(a, at, scratch)
        column = 0
        while a.schedule.dense and column + wide <= a.row.width:
            pull_vector(a, scratch, token, rows, column)
            column += wide
        while column < a.row.width:
            pull_one(a, scratch, token, rows, column)
            column += 1
        finish(a, scratch, rows)

    return row
