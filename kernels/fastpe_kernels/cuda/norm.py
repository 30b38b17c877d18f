"""The CUDA kernel for a rotation with an RMSNorm, and for its backward pass.

A *team* of threads, which lie in one warp, takes a few rows, or all of a token's heads if the mean
is across them. Each thread owns runs of eight pairs of channels:

    x = load(the thread's pairs of each row)
    sums = the sums of their squares, added over the team    # by warp shuffles, not shared memory
    store(rotate(x * factors(sums) * weight))

With `KernelConfig.holds`, a thread has one run, which stays in its registers between those steps.
Otherwise it loops over its runs twice, and the second load finds x in the cache. Channels that are
not rotated always take such loops. The terms are added in the same order either way.

The backward pass rotates the gradient back as it loads it. It has one team for each row of
`Addresses.partials`, and each team takes several turns.

A shuffle needs every lane of the warp, so no thread returns early. One with no work repeats the
loads of another, and stores nothing. `parts/norm.py` has the formulas.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..dsl.machine import Part
from ..dsl.values import Value, accumulate, branch, constant, fma, when, where
from ..parts import norm
from ..parts.combine import Combine
from ..parts.tokens import advance, divide, needed
from ..plan import Cursor, Variant
from . import arguments, assignment, deferred, primitives
from .arguments import NORM_RUN, WARP, Arguments, Both, KernelConfig
from .rows import Registers, RowSteps

Values = Sequence[Value]


class _Share(NamedTuple):
    """What one thread does of its team's work in one turn."""

    #: The team's first row, and how many it has. A team with no work has none.
    at: Cursor
    rows: Value
    #: The thread starts at row `first`, and after each group of rows it moves on by `stride`.
    first: Value
    stride: Value
    #: Its first column, and how far it moves on after each run.
    column: Value
    column_stride: Value


class _Loaded(NamedTuple):
    """A thread's vector of columns in one row. Pairs that lie apart come as two vectors."""

    at: Cursor
    #: This is false if the row or the columns only repeat others, and must not be used.
    exists: Value
    #: The first column and the values of each vector of x.
    columns: Values
    x: Values
    #: For the backward pass, the same columns of the gradient, rotated back.
    gradient: Values = ()
    #: For the forward pass, a function that stores the result, given the row's `Factors.inverse`.
    store: Callable[[Value], None] | None = None


#: The rows of a group, each with whether it exists.
_Group = list[tuple[Cursor, Value]]


class _Steps:
    """What a thread does to one vector of columns in a group of rows."""

    def __init__(self, gpu: primitives.Gpu, variant: Variant, config: KernelConfig) -> None:
        self.gpu, self.variant, self.rows = gpu, variant, RowSteps(gpu, variant, config)
        self.plain = Combine(gpu, variant, arguments.copy_lanes(variant, config))

    def _widened(self, stored: Values) -> list[Value]:
        return [self.gpu.widen(each, self.variant.dtype, self.variant.compute) for each in stored]

    def _with_x(self, at: Cursor, exists: Value, columns: Values, gradient: Values) -> _Loaded:
        """Loads the columns of x that go with these of the gradient, which are in x's dtype."""
        dtype, size, lanes = self.variant.dtype, self.variant.itemsize, gradient[0].lanes
        x = [self.gpu.fetch(at.norm_input + column * size, dtype, lanes) for column in columns]
        return _Loaded(at, exists, columns, self._widened(x), self._widened(gradient))

    def pair_columns(self, a: Arguments, at: Cursor, column: Value) -> list[tuple[Value, int]]:
        """Returns the first column and the length of each vector of the pairs from `column` on."""
        combine, block = self.rows.combine, self.rows.tokens.block_of(a, column)
        runs = combine.runs(a, combine.rows(a, at, block), column)
        return [(first + (block.first if block else 0), lanes) for first, lanes in runs]

    def load_pairs(
        self, a: Arguments, group: _Group, column: Value, registers: Registers | None = None
    ) -> Iterator[_Loaded]:
        combine, cursors = self.rows.combine, [at for at, _ in group]
        registers = registers or self.rows.load_registers(a, cursors[0], column)
        rows = [combine.rows(a, each, registers.block) for each in cursors]
        fetched = [combine.fetch(a, each, column) for each in rows]
        columns = [first for first, _ in self.pair_columns(a, cursors[0], column)]
        encodings = self.rows.encodings(a, cursors, registers)

        def store(k: int, inverse: Value) -> None:
            combine.finish(a, rows[k]._replace(inverse=inverse), column, fetched[k], encodings[k])

        for k, (at, exists) in enumerate(group):
            if self.variant.norm_input:
                back = combine.results(rows[k], fetched[k], encodings[k])
                rounded = [self.gpu.narrow(each, self.variant.dtype) for each in back]
                yield self._with_x(at, exists, columns, rounded)
            else:
                x = self._widened(fetched[k][: len(columns)])
                yield _Loaded(at, exists, columns, x, store=functools.partial(store, k))

    def load_unrotated(self, a: Arguments, group: _Group, column: Value) -> Iterator[_Loaded]:
        column += where(column < a.row.encoded_from, 0, 2 * a.row.width)
        rows = [self.plain.rows(a, at) for at, _ in group]
        fetched = [self.plain.fetch_copy(a, each, column) for each in rows]

        def store(k: int, inverse: Value) -> None:
            self.plain.finish_copy(a, rows[k]._replace(inverse=inverse), column, fetched[k])

        for k, (at, exists) in enumerate(group):
            if self.variant.norm_input:
                yield self._with_x(at, exists, [column], fetched[k])
            else:
                x = self._widened(fetched[k][:1])
                yield _Loaded(at, exists, [column], x, store=functools.partial(store, k))

    def _weighted(self, a: Arguments, row: _Loaded) -> list[Value]:
        each = zip(row.columns, row.gradient, strict=False)
        return [norm.weighted(self.gpu, self.variant, a, row.at, *pair) for pair in each]

    def add(self, a: Arguments, rows: Sequence[_Loaded], sums: Values) -> list[Value]:
        """Adds to each row's sum of x * x. For backward, its sum of g * w * x follows those."""

        def by_pair(vectors: Values) -> Iterator[Value]:
            """This order of the terms does not depend on the length of the vectors."""
            return itertools.chain(*zip(*(each.each() for each in vectors), strict=True))

        found = list(sums)
        for k, row in enumerate(rows):
            places = range(k, len(sums), len(rows))
            for n, terms in zip(places, (row.x, self._weighted(a, row)), strict=False):
                for term, value in zip(by_pair(terms), by_pair(row.x), strict=True):
                    found[n] = fma(term, value, found[n])
                found[n] = where(row.exists, found[n], sums[n])
        return found

    def finish(self, a: Arguments, row: _Loaded, factors: norm.Factors) -> None:
        """Stores the result, which for the backward pass is the gradient of x."""
        weighted = self._weighted(a, row)
        with when(row.exists):
            if row.store:
                row.store(factors.inverse)
            for column, x, each in zip(row.columns, row.x, weighted, strict=False):
                norm.write_gradient(self.gpu, self.variant, row.at, column, x, each, factors)


def build(variant: Variant, config: KernelConfig, gpu: primitives.Gpu) -> Part:
    assert variant.norm is not None
    steps, size, across = (
        _Steps(gpu, variant, config),
        arguments.unroll(variant),
        variant.norm.across,
    )
    backward, lanes = bool(variant.norm_input), steps.rows.lanes
    sums_weight = backward and bool(variant.norm_weight)

    def assign(a: Arguments, number: Value, team: Value) -> _Share:
        inside = number < a.threads.total
        inside = inside & (team < a.row.partials) if backward else inside
        _, slot, at, left = assignment.by_division(gpu, a, where(inside, number, 0))
        count = where(inside, where(left < a.threads.rows, left, a.threads.rows), 0)
        bits = a.threads.row_bits
        first, stride = (slot >> bits) * size, (a.threads.columns >> bits) * size
        return _Share(needed(at, variant), count, first, stride, *columns_of(a, number))

    def columns_of(a: Arguments, number: Value) -> tuple[Value, Value]:
        sharing = constant(1, "int64") << a.threads.row_bits
        return (number & sharing - 1) * NORM_RUN, sharing * NORM_RUN

    def group_at(a: Arguments, share: _Share, row: Value) -> _Group:
        """Returns the group that starts at `row`. A row that does not exist repeats row 0."""
        exists = [row + k < share.rows for k in range(size)]
        moves = (where(each, row + k, 0) for k, each in enumerate(exists))
        cursors = (needed(advance(share.at, a.threads.loop.step, n), variant) for n in moves)
        return list(zip(cursors, exists, strict=True))

    def held_columns(a: Arguments, number: Value) -> list[tuple[Value, Value]]:
        """Returns the first pair of each vector that stays in registers, and whether it exists."""
        wanted = [columns_of(a, number)[0] + k for k in range(0, NORM_RUN * config.holds, lanes)]
        return [(where(each < a.row.width, each, 0), each < a.row.width) for each in wanted]

    def sweep(
        a: Arguments,
        share: _Share,
        step: Callable[[list[_Loaded], Values], Values],
        carried: Values,
    ) -> Values:
        """Runs `carried = step(rows, carried)` on each of the thread's vectors that is not held."""

        def over(load: Callable[..., Iterator[_Loaded]], width: Value, lanes: int) -> Values:
            def of_group(row: Value, carried: Values) -> Values:
                group = group_at(a, share, row)

                def of_run(first: Value, carried: Values) -> Values:
                    end = where(first + NORM_RUN < width, first + NORM_RUN, width)
                    of_vector = lambda k, carried: step(list(load(a, group, k)), carried)  # noqa: E731
                    return accumulate(end, carried, of_vector, first, lanes)

                return accumulate(width, carried, of_run, share.column, share.column_stride)

            return accumulate(share.rows, carried, of_group, share.first, share.stride)

        if not config.holds:
            carried = over(steps.load_pairs, a.row.width, lanes)
        if variant.copies:
            carried = over(steps.load_unrotated, a.row.copied, steps.plain.lanes)
        return carried

    def team_factors(a: Arguments, sums: Values) -> list[norm.Factors]:
        """Adds up the sums of the team's threads, and returns the factors of each row."""
        if across:
            kinds = (sums[k : k + size] for k in range(0, len(sums), size))
            sums = [sum(each[1:], each[0]) for each in kinds]

        def with_partner(distance: Value, sums: Values) -> Values:
            return branch(
                a.threads.columns > distance,
                lambda: [each + primitives.exchange(each, distance) for each in sums],
                lambda: sums,
            )

        for bit in range(WARP.bit_length() - 1):
            sums = with_partner(constant(1 << bit, "int64"), sums)
        rows = [sums] * size if across else [sums[k::size] for k in range(size)]
        return [norm.factors(gpu, variant, a, each) for each in rows]

    def partial_row(a: Arguments, team: Value) -> Value:
        address: Value = a.addresses.partials + team * a.row.partial_bytes
        return address

    def held_sums(a: Arguments, number: Value, team: Value) -> Iterator[tuple[Value, int, Value]]:
        """Yields the address, length and existence of each vector of `Addresses.partials` that the
        thread keeps in registers."""
        at, is_used = Cursor(), team < a.row.partials
        row = partial_row(a, where(is_used, team, 0))
        for column, exists in held_columns(a, number) if sums_weight else ():
            for first, count in steps.pair_columns(a, at, column):
                yield norm.place_of_sum(variant, a, at, first, row), count, exists & is_used

    @gpu.part
    def begin(given: Arguments | Both) -> tuple[Arguments, Value, Value, Values]:
        """Returns the arguments, the number of the thread, that of its team, and its held sums."""
        a, blocks = assignment.own_arguments(given, config)
        a, number = deferred.resolve(gpu, variant, a), assignment.thread_number(blocks)
        team, _ = divide(gpu, number, a.threads.columns, a.threads.columns_reciprocal)
        sums = (gpu.load(at, variant.compute, n) for at, n, _ in held_sums(a, number, team))
        return a, number, team, tuple(sums)

    def take_rows(
        a: Arguments, share: _Share, team: Value, held: list[list[_Loaded]], of_weight: Values
    ) -> Values:
        """Finishes the rows of a share, and returns the held sums with their terms added."""
        sums: Values = [constant(0, variant.compute)] * (size * (1 + backward))
        for rows in held:
            sums = steps.add(a, rows, sums)
        factors = team_factors(a, sweep(a, share, functools.partial(steps.add, a), sums))

        def finish(rows: list[_Loaded], nothing: Values) -> Values:
            for row, found in zip(rows, factors, strict=True):
                steps.finish(a, row, found)
                if not sums_weight:
                    continue
                for column, x, g in zip(row.columns, row.x, row.gradient, strict=False):
                    with when(row.exists):
                        place = norm.place_of_sum(variant, a, row.at, column, partial_row(a, team))
                        norm.add_in_memory(gpu, place, x, g, found)
            return nothing

        sweep(a, share, finish, [])
        totals, updated = iter(of_weight), []
        for rows in held:
            for row, found in zip(rows, factors, strict=True):
                steps.finish(a, row, found)
            for k, total in zip(range(len(rows[0].x)), totals, strict=False):
                for row, found in zip(rows, factors, strict=True):
                    added = norm.add_to_sum(total, row.x[k], row.gradient[k], found)
                    total = where(row.exists, added, total)
                updated.append(total)
        return updated

    @gpu.part
    def take_turn(a: Arguments, number: Value, team: Value, of_weight: Values) -> Values:
        share = assign(a, number, team)
        if across:
            return tuple(take_rows(a, share, team, [], of_weight))
        columns = held_columns(a, number)
        registers = [steps.rows.load_registers(a, share.at, column) for column, _ in columns]

        def take_group(row: Value, of_weight: Values) -> Values:
            group, left = group_at(a, share, row), share.rows - row
            held = [
                list(steps.load_pairs(a, [(at, ok & exists) for at, ok in group], column, kept))
                for (column, exists), kept in zip(columns, registers, strict=True)
            ]
            own = share._replace(at=group[0][0], rows=where(left < size, left, size))
            return take_rows(a, own, team, held, of_weight)

        # Every team runs this loop equally often, so that the whole warp reaches each shuffle.
        return tuple(accumulate(a.threads.rows, of_weight, take_group, 0, size))

    @gpu.part
    def end(a: Arguments, number: Value, team: Value, of_weight: Values) -> None:
        for (place, _, exists), total in zip(held_sums(a, number, team), of_weight, strict=True):
            with when(exists):
                gpu.store(place, total)

    def fastpe_norm(given: Arguments | Both) -> None:
        a, number, team, of_weight = begin(given)
        if backward:
            done = 0
            while done < a.threads.total:
                of_weight = take_turn(a, number + done, team, of_weight)
                done += a.row.partials * a.threads.columns
            end(a, number, team, of_weight)
        else:
            take_turn(a, number, team, of_weight)

    return fastpe_norm
