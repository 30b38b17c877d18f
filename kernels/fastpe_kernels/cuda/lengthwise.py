"""The CUDA kernel for channels-first data, whose vectors lie along the positions.

The usual kernel would move such data one element at a time, since its columns are not adjacent.

    tokens, column = the 16 bytes of one channel that this thread owns, and those of its twin
    pe = the encoding of each of those tokens in that column     # once for the batch
    for each group of batch rows, and then for each one left over:
        store(the rows' tokens, scale * load(the same of x) + pe)
"""

from __future__ import annotations

from numpy import int32

from ..dsl.machine import Part
from ..dsl.values import Value, constant, vector
from ..parts.combine import Combine
from ..parts.encoder import Encoder
from ..parts.tokens import TokenReader, advance
from ..plan import Cursor, Variant
from . import arguments, assignment, deferred, primitives
from .arguments import Arguments, KernelConfig


def build(variant: Variant, config: KernelConfig, gpu: primitives.Gpu) -> Part:
    tokens, encoder = TokenReader(gpu, variant), Encoder(gpu, variant, 1)
    combine, group, copies = (
        Combine(gpu, variant, 1, config.tokens),
        arguments.unroll(variant),
        variant.copies,
    )

    @gpu.part
    def assign(a: Arguments) -> tuple[Value, Cursor, Value]:
        has_work, slot, at, count = assignment.assign(
            gpu, *assignment.own_arguments(a, config), variant, config
        )
        return has_work, advance(at, a.threads.line, slot * config.tokens), count

    @gpu.part
    def encode(a: Arguments, at: Cursor) -> tuple[Value, ...]:
        block = tokens.block_of(a, at.column)
        cursors = (advance(at, a.threads.line, constant(k, "int64")) for k in range(config.tokens))
        found = [tokens.locate(a, each, block) for each in cursors]
        by_token = encoder.values(a, encoder.columns(a, at.column), *found)
        return tuple(map(vector, zip(*by_token, strict=True)))

    def combiner(count: int) -> Part:
        def combine_rows(a: Arguments, at: Cursor, encoding: tuple[Value, ...]) -> Cursor:
            *cursors, following = (
                advance(at, a.threads.loop.step.of_data(), k) for k in range(count + 1)
            )
            rows = [combine.rows(a, each) for each in cursors]
            for each, x in zip(
                rows, [combine.fetch(a, each, at.column) for each in rows], strict=True
            ):
                combine.finish(a, each, at.column, x, encoding)
            return following

        return gpu.part(combine_rows)

    @gpu.part
    def copy(a: Arguments, at: Cursor) -> Cursor:
        rows, column = combine.rows(a, at), at.column - a.row.width
        combine.finish_copy(a, rows, column, combine.fetch_copy(a, rows, column))
        return advance(at, a.threads.loop.step.of_data(), 1)

    combine_group, combine_row = combiner(group), combiner(1)
    resolve = gpu.part(lambda a: deferred.resolve(gpu, variant, a))

    def fastpe_lengthwise(a: Arguments) -> None:
        has_work, row, rows_left = assign(a)
        if not has_work:
            return
        a = resolve(a)
        if copies:
            if row.column >= a.row.width:
                for _ in range(rows_left):
                    row = copy(a, row)
                return
        encoding = encode(a, row)
        while rows_left >= group:
            row = combine_group(a, row, encoding)
            rows_left = int32(rows_left - group)
        for _ in range(rows_left):
            row = combine_row(a, row, encoding)

    return fastpe_lengthwise
