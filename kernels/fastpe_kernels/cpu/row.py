"""The kernel for one token: add, write or rotate its columns, and copy those that pass through."""

from __future__ import annotations

from numba import njit

from ..dsl.machine import Machine, Part
from ..dsl.values import Operand, Value
from ..parts.combine import Combine, Rows
from ..parts.encoder import encoding_columns
from ..parts.tokens import Token, Tokens
from ..plan import ITEMSIZE, Cursor, Variant
from .encoders import Anchored, Direct
from .job import Job, lanes
from .vectors import prefetch

_AHEAD = 2048  # bytes; the hardware's own prefetcher stops at the end of each 4 KiB page


def build(machine: Machine, variant: Variant, encoder: Direct, prefetches: bool = False) -> Part:
    """Whole vectors go first. A single lane serves the rest, and rows with any other stride."""
    wide = lanes(variant)
    anchored, copies, grid = isinstance(encoder, Anchored), variant.copies, variant.grid
    anchor_lanes = 64 // ITEMSIZE[variant.compute]  # all arithmetic, so the widest vectors pay
    span = 2 if variant.rotates else 1
    # With no source to read twice, a last vector that overlaps its neighbour beats single lanes.
    overlaps = variant.combine == "write"

    def step(count: int) -> Part:
        def combine(
            a: Job, memory: Value, token: Token, rows: Rows, ahead: Value, column: Value
        ) -> None:
            if prefetches and count > 1 and variant.combine != "write":
                prefetch(ahead + column * (span * variant.itemsize))
            how = Combine(machine, variant, count)
            columns = encoding_columns(a, variant, column)
            values = [encoder.value(a, memory, token, each, count) for each in columns]
            how.finish(a, rows, column, how.fetch(a, rows, column), values)

        return machine.part(combine)

    def copy(count: int) -> Part:
        def copy_columns(a: Job, rows: Rows, column: Value) -> None:
            how = Combine(machine, variant, count)
            how.finish_copy(a, rows, column, how.fetch_copy(a, rows, column))

        return machine.part(copy_columns)

    @machine.part
    def begin(
        a: Job, at: Cursor, scratch: Value, block: Value
    ) -> tuple[Operand, Operand, Token, Value]:
        bounds = Tokens(machine, variant).block(a, block)
        first, last = (0, a.row.width) if bounds is None else (bounds.first, bounds.last)
        return first, last, encoder.locate(a, at, block), encoder.block_memory(a, scratch, block)

    @machine.part
    def moves(a: Job, scratch: Value, block: Value, token: Token) -> Value:
        assert isinstance(encoder, Anchored)
        return encoder.moves(a, scratch, block, token)

    @machine.part
    def anchor(a: Job, memory: Value, token: Token, column: Value) -> None:
        assert isinstance(encoder, Anchored)
        encoder.anchor(a, memory, token, column, anchor_lanes)

    @machine.part
    def find_rows(a: Job, at: Cursor, following: Cursor) -> tuple[Rows, Value]:
        """The token's rows, and the source to prefetch while combining them."""
        rows = Combine(machine, variant, wide).rows
        return rows(a, at), rows(a, following).source if variant.ids else at.source + _AHEAD

    combine_vector, combine_one, copy_vector, copy_one = step(wide), step(1), copy(wide), copy(1)

    @njit(inline="always")
    def row(a: Job, at: Cursor, following: Cursor, scratch: int) -> None:
        rows, ahead = find_rows(a, at, following)
        if copies:
            body = a.row.copied & -wide if a.schedule.dense else 0
            for start in range(body // wide):
                copy_vector(a, rows, start * wide)
            for column in range(body, a.row.copied):
                copy_one(a, rows, column)
        block = 0
        while block < (a.schedule.blocks if grid else 1):
            first, last, token, memory = begin(a, at, scratch, block)
            if anchored:
                column = first if moves(a, scratch, block, token) else span * last
                while column < span * last:
                    anchor(a, memory, token, column)
                    column += anchor_lanes
            vectors = (last - first) // wide if a.schedule.dense else 0
            for start in range(vectors):
                combine_vector(a, memory, token, rows, ahead, first + start * wide)
            body = first + vectors * wide
            if overlaps:
                if first < body < last:
                    combine_vector(a, memory, token, rows, ahead, last - wide)
                    body = last
            for column in range(body, last):
                combine_one(a, memory, token, rows, ahead, column)
            block += 1

    return row
