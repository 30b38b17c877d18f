"""The CUDA kernel for a rotation with an RMSNorm, and for its backward pass.

A *team* of threads, which lie in one warp, takes four rows, or all of a token's heads if the mean
is across them:

    sums = each thread's part of the sum of squares of each row
    sums = the total over the team                       # by warp shuffles, with no shared memory
    for each of the thread's vectors of columns:
        store(rotate(load(the rows) * factors * weight))     # this load finds x in the cache

The backward pass rotates the gradient back into out first, then sums, and then replaces it by the
gradient of x. It has one team for each row of `Addresses.partials`, and each takes many turns.

A shuffle needs every lane of the warp, so no thread returns early: one with no work has no rows.
`parts/norm.py` has the formulas.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..dsl.machine import Part
from ..dsl.values import Value, constant, fma, repeat, when, where
from ..parts import norm
from ..parts.combine import Combine
from ..parts.tokens import advance, divide, needed
from ..plan import Cursor, Variant, Word
from . import arguments, assignment, deferred, primitives
from .arguments import Arguments, Both, KernelConfig
from .rows import RowSteps

#: A thread sums runs of this many columns whatever the dtype and the alignment, so that the terms
#: are always added in the same order.
_RUN = 8

#: A sum of squares for each row of a group, and then for backward a second sum for each.
Sums = tuple[Value, ...]
Factors = tuple[norm.Factors, ...]
#: The rows of a group, each with whether it exists.
_Group = list[tuple[Cursor, Value]]


class _Share(NamedTuple):
    """What one thread does of its team's work."""

    #: The team's first row, and how many it has.
    at: Cursor
    rows: Value
    #: The thread starts at row `first`, and after each group of rows it moves on by `stride`.
    first: Value
    stride: Value
    #: Its place among the threads that share a row, and how many those are.
    lane: Value
    lanes: Value


def build(variant: Variant, config: KernelConfig, gpu: primitives.Gpu) -> Part:
    assert variant.norm is not None
    steps, group = RowSteps(gpu, variant, config), arguments.unroll(variant)
    wide = arguments.copy_lanes(variant, config)
    plain, gradient = Combine(gpu, variant, wide), norm.Backward(gpu, variant, wide)
    backward, across = bool(variant.normed), variant.norm.across

    @gpu.part
    def begin(given: Arguments | Both) -> tuple[Arguments, Value, Value]:
        """Returns the arguments, the number of the thread and that of its team."""
        a, blocks = assignment.own_arguments(given, config)
        number = assignment.thread_number(blocks)
        team, _ = divide(gpu, number, a.threads.columns, a.threads.columns_reciprocal)
        return deferred.resolve(gpu, variant, a), number, team

    @gpu.part
    def assign(a: Arguments, number: Value, team: Value) -> _Share:
        inside, slot, at, left = assignment.by_division(gpu, a, number)
        inside = inside & (team < a.row.partials) if backward else inside
        count = where(inside, where(left < a.threads.rows, left, a.threads.rows), 0)
        bits = a.threads.row_bits
        lanes, stride = constant(1, "int64") << bits, (a.threads.columns >> bits) * group
        first = (slot >> bits) * group
        return _Share(needed(at, variant), count, first, stride, slot & lanes - 1, lanes)

    def rows_of(a: Arguments, share: _Share, row: Value) -> Iterator[tuple[Cursor, Value]]:
        """Yields each row of a group and whether it exists. One that does not repeats the first."""
        for k in range(group):
            exists = row + k < share.rows
            at = advance(share.at, a.threads.loop.step, where(exists, row + k, row))
            yield needed(at, variant), exists

    zeros = gpu.part(lambda: (constant(0, variant.compute),) * (group * (1 + backward)))

    @gpu.part
    def add(a: Arguments, share: _Share, row: Value, column: Value, sums: Sums) -> Sums:
        found = list(sums)
        for k, (at, exists) in enumerate(rows_of(a, share, row)):
            if backward:
                x, _, weighted = gradient.read(a, at, column)
            else:
                x = weighted = gpu.widen(
                    plain.fetch_copy(a, plain.rows(a, at), column)[0],
                    variant.dtype,
                    variant.compute,
                )
            for n, terms in zip(range(k, len(sums), group), (x, weighted), strict=False):
                for term, value in zip(terms.each(), x.each(), strict=True):
                    found[n] = fma(term, value, found[n])
                found[n] = where(exists, found[n], sums[n]) if across else found[n]
        return tuple(found)

    @gpu.part
    def pool(sums: Sums) -> Sums:
        """Adds up the sums of a group's rows, if those are heads that share a mean."""
        kinds = [sums[k : k + group] for k in range(0, len(sums), group)]
        return tuple(sum(each[1:], each[0]) for each in kinds) if across else sums

    @gpu.part
    def with_partner(sums: Sums, distance: Value) -> Sums:
        return tuple(each + primitives.exchange(each, distance) for each in sums)

    @gpu.part
    def to_factors(a: Arguments, sums: Sums) -> Factors:
        rows = [sums] * group if across else [sums[k::group] for k in range(group)]
        return tuple(norm.factors(gpu, variant, a, each) for each in rows)

    def sweep(
        a: Arguments, share: _Share, width: Word, lanes: int, step: Callable[[_Group, Value], None]
    ) -> None:
        """Calls `step` for each of the thread's groups of rows and each of its vectors in them."""

        def columns(row: Value) -> None:
            rows = list(rows_of(a, share, row))
            repeat(width, lambda at: step(rows, at), lanes * share.lane, lanes * share.lanes)

        repeat(share.rows, columns, share.first, share.stride)

    @gpu.part
    def rotate(a: Arguments, share: _Share, factors: Factors | None) -> None:
        inverses = [each.inverse for each in factors] if factors else [None] * group

        def rotate_pairs(some: _Group, column: Value) -> None:
            cursors, combine = [at for at, _ in some], steps.combine
            registers = steps.load_registers(a, cursors[0], column)
            rows = [combine.rows(a, each, registers.block) for each in cursors]
            fetched = [combine.fetch(a, each, column) for each in rows]
            for k, encoding in enumerate(steps.encodings(a, cursors, registers)):
                with when(some[k][1]):
                    scaled = rows[k]._replace(inverse=inverses[k])
                    combine.finish(a, scaled, column, fetched[k], encoding)

        def pass_through(some: _Group, column: Value) -> None:
            column += where(column < a.row.encoded_from, 0, 2 * a.row.width)
            for (at, exists), inverse in zip(some, inverses, strict=True):
                with when(exists):
                    rows = plain.rows(a, at)._replace(inverse=inverse)
                    plain.finish_copy(a, rows, column, plain.fetch_copy(a, rows, column))

        sweep(a, share, a.row.width, steps.lanes, rotate_pairs)
        if variant.copies:
            sweep(a, share, a.row.copied, wide, pass_through)

    @gpu.part
    def finish(a: Arguments, share: _Share, factors: Factors, team: Value) -> None:
        partial = a.addresses.partials + team * a.row.partial_bytes

        def step(some: _Group, column: Value) -> None:
            for (at, exists), found in zip(some, factors, strict=True):
                with when(exists):
                    gradient.finish(a, at, column, found, partial)

        sweep(a, share, a.row.columns(variant), wide, step)

    synchronize = gpu.part(primitives.synchronize_warp)

    def fastpe_norm(given: Arguments | Both) -> None:
        a, number, team = begin(given)
        done = 0
        while done < a.threads.total:
            share = assign(a, number + done, team)
            if backward:
                rotate(a, share, None)
                synchronize()

            sums, row = zeros(), share.first
            while row < share.rows:
                column = _RUN * share.lane
                while column < 2 * a.row.width + a.row.copied:
                    sums = add(a, share, row, column, sums)
                    column += wide
                    if column & _RUN - 1 == 0:
                        column += _RUN * (share.lanes - 1)
                row += share.stride
            totals, distance = pool(sums), a.threads.columns >> 1
            while distance:
                totals = with_partner(totals, distance)
                distance >>= 1

            if backward:
                finish(a, share, to_factors(a, totals), team)
                done += a.row.partials * a.threads.columns
            else:
                rotate(a, share, to_factors(a, totals))
                return

    return fastpe_norm
