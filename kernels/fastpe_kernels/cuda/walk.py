"""The main kernel: a thread owns 16 bytes of a row and walks a few rows. No shared memory.

It keeps its columns' frequencies in registers. Along a shared axis (a batch, the heads) it
computes its code once; along the sequence it computes one per row.
"""

from __future__ import annotations

from typing import Any

from ..parts.codes import Codes, Columns, code_columns
from ..parts.combine import Combine
from ..parts.lanes import Value
from ..parts.tokens import Tokens, advance
from ..plan import Block, Cursor, Variant
from . import arguments, assignment, primitives
from .arguments import Arguments, Form


def build(variant: Variant, form: Form, gpu: primitives.Gpu) -> Any:
    lanes, copy_lanes = arguments.lanes(variant, form), arguments.copy_lanes(variant, form)
    unroll, copies = arguments.unroll(variant), variant.copies
    tokens, codes = Tokens(gpu, variant), Codes(gpu, variant, lanes)
    combine, copy = Combine(gpu, variant, lanes), Combine(gpu, variant, copy_lanes)

    def code_at(a: Arguments, at: Cursor, columns: Any, block: Block | None) -> tuple[Value, ...]:
        token = tokens.locate(a, at, block)
        return tuple(codes.value(a, each, token) for each in columns)

    def walk(a: Arguments, at: Cursor, count: int) -> list[Cursor]:
        cursors = [at]
        for _ in range(count):
            cursors.append(advance(cursors[-1], a.team.walk.step, 1))
        return cursors

    @gpu.part
    def prepare(a: Arguments, at: Cursor, column: Value) -> tuple[Any, ...]:
        """What stays in registers: the finished code if it is reused, else what it is made of."""
        columns = [codes.columns(a, each) for each in code_columns(a, variant, column)]
        if variant.rotates:  # a sine turns at its cosine's rate
            columns[1] = Columns(columns[1].shifts, columns[0].rates)
        if form.paired:
            evens = [lane & -2 for lane in range(lanes)]
            columns = [each._replace(rates=each.rates.pick(evens)) for each in columns]
        block = None
        if variant.grid:
            block = tokens.block(a, gpu.read(a.tables.rows + column * 4, "int32", "int64"))
        return code_at(a, at, columns, block) if form.reuses else (tuple(columns), block)

    def combiner(count: int) -> Any:
        def combine_rows(a: Arguments, at: Cursor, column: Value, held: Any) -> Cursor:
            *cursors, following = walk(a, at, count)
            rows = [combine.rows(a, each) for each in cursors]
            fetched = [combine.fetch(a, each, column) for each in rows]
            code = [held if form.reuses else code_at(a, each, *held) for each in cursors]
            for each in zip(rows, fetched, code, strict=True):
                combine.finish(a, each[0], column, each[1], each[2])
            return following

        return gpu.part(combine_rows)

    def copier(count: int) -> Any:
        def copy_rows(a: Arguments, at: Cursor, column: Value) -> Cursor:
            *cursors, following = walk(a, at, count)
            rows = [copy.rows(a, each) for each in cursors]
            fetched = [copy.fetch_copy(a, each, column) for each in rows]
            for each, values in zip(rows, fetched, strict=True):
                copy.finish_copy(a, each, column, values)
            return following

        return gpu.part(copy_rows)

    thread_number = gpu.part(primitives.thread_number)
    assign = gpu.part(lambda a, thread: assignment.assign(gpu, a, thread))
    combine_many, combine_one = combiner(unroll), combiner(1)
    copy_many, copy_one = copier(unroll), copier(1)

    def fastpe_walk(a: Arguments) -> None:
        thread = thread_number()
        if thread >= a.team.threads:
            return
        slot, at, left = assign(a, thread)
        if copies:
            if slot >= a.team.coded:
                column = (slot - a.team.coded) * copy_lanes
                while left >= unroll:
                    at = copy_many(a, at, column)
                    left -= unroll
                while left > 0:
                    at = copy_one(a, at, column)
                    left -= 1
                return
        column = slot * lanes
        held = prepare(a, at, column)
        while left >= unroll:
            at = combine_many(a, at, column, held)
            left -= unroll
        while left > 0:
            at = combine_one(a, at, column, held)
            left -= 1

    return fastpe_walk
