"""The CUDA kernel for an add that changes x's order in memory, as from a permuted view.

    tokens, columns = the small block that this thread owns      # 4 by 4 in float32
    pe = the encoding of that block                              # once for the batch
    for each batch row:
        x = load(the block, in vectors along the axis that is adjacent in x)
        store(the block, scale * x + pe, in vectors along the axis that is adjacent in out)

The block is transposed in registers. A warp's blocks lie 8 along the columns by 4 along the tokens,
so that its loads and its stores both use whole sectors, with no shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..dsl.machine import Part
from ..dsl.values import Value, constant, vector
from ..parts.combine import Combine, Rows
from ..parts.encoder import Encoder
from ..parts.tokens import TokenReader, advance
from ..plan import Cursor, Variant
from . import arguments, assignment, deferred, primitives
from .arguments import THREADS_ALONG_ROW, Arguments, KernelConfig

#: A thread's block of values. For each token, it has a vector for each run of columns.
_Block = Sequence[Sequence[Value]]


def _transposed(rows: Sequence[Value]) -> list[Value]:
    return list(map(vector, zip(*(row.each() for row in rows), strict=True)))


def build(variant: Variant, config: KernelConfig, gpu: primitives.Gpu) -> Part:
    lanes, dtype = arguments.lanes(variant, config), variant.dtype
    tokens, encoder = TokenReader(gpu, variant), Encoder(gpu, variant, lanes)
    combine, by_column = Combine(gpu, variant, lanes), Combine(gpu, variant, 1, config.tokens)

    def each_token(a: Arguments, at: Cursor) -> list[Cursor]:
        return [advance(at, a.threads.line, constant(k, "int64")) for k in range(config.tokens)]

    @gpu.part
    def assign(a: Arguments) -> tuple[Value, Cursor, Value]:
        has_work, slot, at, count = assignment.assign(
            gpu, *assignment.own_arguments(a, config), variant, config
        )
        run = slot >> (THREADS_ALONG_ROW.bit_length() - 1)
        at = advance(at, a.threads.line, run * config.tokens)
        column = (at.column + (slot & THREADS_ALONG_ROW - 1)) * lanes
        return has_work & (column < a.row.width), at._replace(column=column), count

    @gpu.part
    def encode(a: Arguments, at: Cursor) -> _Block:
        block = tokens.block_of(a, at.column)
        found = [tokens.locate(a, each, block) for each in each_token(a, at)]
        return tuple(map(tuple, encoder.values(a, encoder.columns(a, at.column), *found)))

    def load(a: Arguments, rows: list[Rows], column: Value) -> _Block:
        if config.transposed != "source":
            return [combine.fetch(a, each, column) for each in rows]
        runs = []
        for first, count in combine.runs(a, rows[0], column):
            starts = (rows[0].source + (first + k) * a.row.source_step for k in range(count))
            runs.append(_transposed([gpu.fetch(each, dtype, config.tokens) for each in starts]))
        return list(zip(*runs, strict=True))

    def store(a: Arguments, rows: list[Rows], column: Value, block: _Block) -> None:
        runs = zip(combine.runs(a, rows[0], column), zip(*block, strict=True), strict=True)
        for (first, _), by_token in runs:
            if config.transposed == "out":
                for k, values in enumerate(_transposed(by_token)):
                    by_column.write(a, rows[0], first + k, values)
            else:
                for each, values in zip(rows, by_token, strict=True):
                    combine.write(a, each, first, values)

    @gpu.part
    def combine_block(a: Arguments, at: Cursor, encoding: _Block) -> Cursor:
        rows = [combine.rows(a, each) for each in each_token(a, at)]
        store(
            a, rows, at.column, list(map(combine.results, rows, load(a, rows, at.column), encoding))
        )
        return advance(at, a.threads.loop.step.of_data(), 1)

    resolve = gpu.part(lambda a: deferred.resolve(gpu, variant, a))

    def fastpe_permuted(a: Arguments) -> None:
        has_work, row, count = assign(a)
        if has_work:
            a = resolve(a)
            encoding = encode(a, row)
            for _ in range(count):
                row = combine_block(a, row, encoding)

    return fastpe_permuted
