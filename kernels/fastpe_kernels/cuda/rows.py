"""The steps of the CUDA kernel's loop: what a thread does to its columns of a few rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..dsl.machine import Machine, Part
from ..dsl.values import Value, constant, where
from ..parts.combine import Combine
from ..parts.encoder import Columns, Encoder
from ..parts.tokens import Token, TokenReader, advance, needed
from ..plan import ITEMSIZE, Block, Cursor, Variant
from . import arguments
from .arguments import Arguments, KernelConfig
from .assignment import advance_narrowly


class Registers(NamedTuple):
    """What a thread keeps from row to row."""

    columns: Columns
    block: Block | None
    #: The token, if all of the thread's rows have the same encoding, and otherwise None.
    token: Token | None


class RowSteps:
    def __init__(self, gpu: Machine, variant: Variant, config: KernelConfig) -> None:
        self.gpu, self.variant, self.config = gpu, variant, config
        self.lanes = arguments.lanes(variant, config)
        self.tokens, self.encoder = TokenReader(gpu, variant), Encoder(gpu, variant, self.lanes)
        self.combine = Combine(gpu, variant, self.lanes)

    def _with_constant_step(self, a: Arguments) -> Arguments:
        """Returns the arguments with a constant `coordinate_step`, if the kernel is lean.

        A lean kernel is chosen only for adjacent coordinates, so their offsets can be compiled in.
        """
        if not (self.config.lean and self.variant.positions):
            return a
        return a._replace(row=a.row._replace(coordinate_step=ITEMSIZE[self.variant.positions]))

    def _cursors(self, a: Arguments, at: Cursor, count: int) -> list[Cursor]:
        """Returns the cursors of `count` rows, and then that of the row that follows them."""
        move = advance_narrowly if self.config.lean else advance
        later = (move(at, a.threads.loop.step, constant(k + 1, "int64")) for k in range(count))
        return [at, *(needed(each, self.variant) for each in later)]

    def enter(self, a: Arguments, at: Cursor, column: Value) -> Cursor:
        """Move along the row to the thread's first column, which the other steps call 0."""
        first = column * (2 if self.variant.pairing == "pairs" else 1)
        return needed(self.combine.moved(a, at, first), self.variant)

    def load_registers(self, a: Arguments, at: Cursor, column: Value) -> Registers:
        a, block = self._with_constant_step(a), self.tokens.block_of(a, column)
        token = self.tokens.locate(a, at, block) if self.config.reuses else None
        return Registers(self.encoder.columns(a, column), block, token)

    def encodings(
        self, a: Arguments, cursors: Sequence[Cursor], registers: Registers
    ) -> list[list[Value]]:
        if registers.token is not None:
            return self.encoder.values(a, registers.columns, registers.token) * len(cursors)
        tokens = [self.tokens.locate(a, each, registers.block) for each in cursors]
        return self.encoder.values(a, registers.columns, *tokens)

    def combiner(self, count: int) -> Part:
        """Returns a part that combines `count` rows and returns the cursor of the next one."""

        def combine_rows(a: Arguments, at: Cursor, registers: Registers) -> Cursor:
            a, combine, column = self._with_constant_step(a), self.combine, constant(0, "int64")
            *cursors, following = self._cursors(a, at, count)
            rows = [combine.rows(a, each, registers.block) for each in cursors]
            fetched = [combine.fetch(a, each, column) for each in rows]
            encodings = self.encodings(a, cursors, registers)
            for each, x, encoding in zip(rows, fetched, encodings, strict=True):
                combine.finish(a, each, column, x, encoding)
            return following

        return self.gpu.part(combine_rows)

    def copier(self, count: int) -> Part:
        """Returns a part that copies unencoded columns of `count` rows, and moves past them."""
        copy = Combine(self.gpu, self.variant, arguments.copy_lanes(self.variant, self.config))

        def copy_rows(a: Arguments, at: Cursor, column: Value) -> Cursor:
            *cursors, following = self._cursors(a, at, count)
            if self.variant.rotates:
                column += where(column < a.row.encoded_from, 0, 2 * a.row.width)
            rows = [copy.rows(a, each) for each in cursors]
            fetched = [copy.fetch_copy(a, each, column) for each in rows]
            for each, values in zip(rows, fetched, strict=True):
                copy.finish_copy(a, each, column, values)
            return following

        return self.gpu.part(copy_rows)
