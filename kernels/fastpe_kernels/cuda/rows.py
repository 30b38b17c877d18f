"""The steps of the CUDA kernel's loop: what a thread does to its columns of a few rows."""

from __future__ import annotations

from typing import NamedTuple

from ..dsl.machine import Machine, Part
from ..dsl.values import Value
from ..parts.combine import Combine
from ..parts.encoder import Columns, Encoder, encoding_columns
from ..parts.tokens import Tokens, advance
from ..plan import Block, Cursor, Variant
from . import arguments
from .arguments import Arguments, Form


class Registers(NamedTuple):
    """What a thread keeps from row to row."""

    columns: tuple[Columns, ...] = ()
    block: Block | None = None
    #: The finished encoding in place of those, if every row has the same.
    encoding: tuple[Value, ...] = ()


def _cursors(a: Arguments, at: Cursor, count: int) -> list[Cursor]:
    """Those of `count` rows, and of the one that follows."""
    cursors = [at]
    for _ in range(count):
        cursors.append(advance(cursors[-1], a.threads.loop.step, 1))
    return cursors


class RowSteps:
    def __init__(self, gpu: Machine, variant: Variant, form: Form) -> None:
        self.gpu, self.variant, self.form = gpu, variant, form
        self.lanes = arguments.lanes(variant, form)
        self.tokens, self.encoder = Tokens(gpu, variant), Encoder(gpu, variant, self.lanes)

    def _encode(self, a: Arguments, at: Cursor, held: Registers) -> tuple[Value, ...]:
        token = self.tokens.locate(a, at, held.block)
        return tuple(self.encoder.value(a, each, token) for each in held.columns)

    def hold(self, a: Arguments, at: Cursor, column: Value) -> Registers:
        variant = self.variant
        columns = [self.encoder.columns(a, each) for each in encoding_columns(a, variant, column)]
        if variant.rotates:  # a sine turns at its cosine's rate
            cosine, sine = columns
            columns = [cosine, cosine._replace(shifts=sine.shifts)]
        if self.form.paired:
            evens = [lane & -2 for lane in range(self.lanes)]
            columns = [each._replace(fixed_rates=each.fixed_rates.pick(evens)) for each in columns]
        block = None
        if variant.grid:
            index = self.gpu.read(a.tables.rows + column * 4, "int32", "int64")
            block = self.tokens.block(a, index)
        held = Registers(tuple(columns), block)
        return Registers(encoding=self._encode(a, at, held)) if self.form.reuses else held

    def combiner(self, count: int) -> Part:
        combine = Combine(self.gpu, self.variant, self.lanes)

        def combine_rows(a: Arguments, at: Cursor, column: Value, held: Registers) -> Cursor:
            *cursors, following = _cursors(a, at, count)
            rows = [combine.rows(a, each) for each in cursors]
            fetched = [combine.fetch(a, each, column) for each in rows]
            encodings = [held.encoding or self._encode(a, each, held) for each in cursors]
            for each, x, encoding in zip(rows, fetched, encodings, strict=True):
                combine.finish(a, each, column, x, encoding)
            return following

        return self.gpu.part(combine_rows)

    def copier(self, count: int) -> Part:
        copy = Combine(self.gpu, self.variant, arguments.copy_lanes(self.variant, self.form))

        def copy_rows(a: Arguments, at: Cursor, column: Value) -> Cursor:
            *cursors, following = _cursors(a, at, count)
            rows = [copy.rows(a, each) for each in cursors]
            fetched = [copy.fetch_copy(a, each, column) for each in rows]
            for each, values in zip(rows, fetched, strict=True):
                copy.finish_copy(a, each, column, values)
            return following

        return self.gpu.part(copy_rows)
