"""The kernel for one token: add, write or rotate its columns, and copy those that pass through."""

from __future__ import annotations

from typing import Any

from numba import njit

from ..parts.codes import code_columns
from ..parts.combine import Combine, Rows
from ..parts.lanes import Value
from ..parts.machine import Machine
from ..parts.tokens import Token, Tokens
from ..plan import Cursor, Variant
from .codes import Anchored, Direct
from .job import Job, lanes


def build(machine: Machine, variant: Variant, code: Direct) -> Any:
    """`row(a, at, scratch)`. Whole vectors go first; one lane serves the rest, and any strides."""
    wide = lanes(variant)
    anchored, copies, grid = isinstance(code, Anchored), variant.copies, variant.grid
    span = 2 if variant.rotates else 1
    # With no source to read twice, a last vector that overlaps its neighbour beats single lanes.
    overlaps = variant.combine == "write"

    def step(count: int) -> Any:
        def combine(a: Job, memory: Value, token: Token, rows: Rows, column: Value) -> None:
            how = Combine(machine, variant, count)
            columns = code_columns(a, variant, column)
            values = [code.value(a, memory, token, each, count) for each in columns]
            how.finish(a, rows, column, how.fetch(a, rows, column), values)

        return machine.part(combine)

    def copy(count: int) -> Any:
        def copy_columns(a: Job, rows: Rows, column: Value) -> None:
            how = Combine(machine, variant, count)
            how.finish_copy(a, rows, column, how.fetch_copy(a, rows, column))

        return machine.part(copy_columns)

    @machine.part
    def begin(a: Job, at: Cursor, scratch: Value, block: Value) -> tuple[Any, ...]:
        bounds = Tokens(machine, variant).block(a, block)
        first, last = (0, a.row.width) if bounds is None else (bounds.first, bounds.last)
        return first, last, code.locate(a, at, block), code.block_memory(a, scratch, block)

    @machine.part
    def moves(a: Job, scratch: Value, block: Value, token: Token) -> Value:
        assert isinstance(code, Anchored)
        return code.moves(a, scratch, block, token)

    @machine.part
    def anchor(a: Job, memory: Value, token: Token, column: Value) -> None:
        assert isinstance(code, Anchored)
        code.anchor(a, memory, token, column, wide)

    find_rows = machine.part(Combine(machine, variant, wide).rows)
    combine_vector, combine_one, copy_vector, copy_one = step(wide), step(1), copy(wide), copy(1)

    @njit(inline="always")
    def row(a: Job, at: Cursor, scratch: int) -> None:
        rows = find_rows(a, at)
        if copies:
            column = 0
            while a.schedule.dense and column + wide <= a.row.copied:
                copy_vector(a, rows, column)
                column += wide
            while column < a.row.copied:
                copy_one(a, rows, column)
                column += 1
        block = 0
        while block < (a.schedule.blocks if grid else 1):
            first, last, token, memory = begin(a, at, scratch, block)
            if anchored:
                column = first if moves(a, scratch, block, token) else span * last
                while column < span * last:
                    anchor(a, memory, token, column)
                    column += wide
            column = first
            if a.schedule.dense and last - first >= wide:
                while column + wide <= last:
                    combine_vector(a, memory, token, rows, column)
                    column += wide
                if overlaps:
                    if column < last:
                        combine_vector(a, memory, token, rows, last - wide)
                    column = last
            while column < last:
                combine_one(a, memory, token, rows, column)
                column += 1
            block += 1

    return row
