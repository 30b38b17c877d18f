"""Combines an encoding with a token's source row: adds it, writes it, or rotates by it.

Loading and storing are separate steps, so that a kernel can start the loads of several rows before
it waits for any of them:

    fetched = [combine.fetch(a, each, column) for each in rows]
    for each, x in zip(rows, fetched):
        combine.finish(a, each, column, x, encoding)
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..dsl.machine import Machine
from ..dsl.values import Value, fma, unzipped, where, zipped
from ..plan import Block, Cursor, KernelArguments, Variant, Word
from . import norm, philox
from .encoder import Columns
from .tokens import number


class Rows(NamedTuple):
    """One token's source and output rows, and the factor on the source."""

    source: Value
    out: Value
    scale: Value
    #: When columns are paired by halves, the distance in columns between the two of a pair.
    apart: Value
    #: For dropout, the index in the result of the row's first element.
    element: Word = None
    #: The address of the row's int16 draws, if the kernel has made them ahead, as the CPU's does.
    draws: Word = None
    #: For a norm, the row's `Factors.inverse`, which the kernel fills in, and its weight's address.
    inverse: Word = None
    weight: Word = None


class Combine:
    """Combines `lanes` columns at a time: adjacent ones, or a single column at any stride."""

    def __init__(self, machine: Machine, variant: Variant, lanes: int, tokens: int = 1) -> None:
        """If `lanes` is 1, a vector may instead hold one column of several adjacent `tokens`."""
        self.machine, self.variant, self.lanes, self.tokens = machine, variant, lanes, tokens
        self._weighs = variant.norms_source and variant.norm_weight is not None

    def rows(self, a: KernelArguments, at: Cursor, block: Block | None = None) -> Rows:
        """Returns the rows of the token at the cursor, looking up its id if the call has ids."""
        scale, apart = number(a.row.scale, self.variant), a.row.width
        weight = norm.weight_row(self.variant, a, at) if self._weighs else None
        if block is not None and self.variant.rotates:
            # Each column of the earlier blocks covers two channels. The caller's column counts one
            # of them, and this move adds the other.
            at, apart = self.moved(a, at, block.first), block.last - block.first
            weight = None if weight is None else weight + block.first * a.row.norm_weight_step
        element = at.element if self.variant.drops else None
        if not self.variant.ids:
            return Rows(at.source, at.out, scale, apart, element, weight=weight)
        token_id = self.machine.read(at.ids, self.variant.ids, "int64")
        known = token_id.below(a.row.source_rows)  # An unknown id reads row 0 and makes it NaN.
        source = at.source + where(known, token_id, 0) * a.row.source_row_step
        return Rows(source, at.out, where(known, scale, math.nan), apart, element)

    def _source(self, a: KernelArguments, rows: Rows | Cursor, column: Value) -> Value:
        step = a.row.source_step if self.lanes == 1 else self.variant.itemsize
        address: Value = rows.source + column * step
        return address

    def _out(self, a: KernelArguments, rows: Rows | Cursor, column: Value) -> Value:
        step = a.row.out_step if self.lanes == 1 else self.variant.itemsize
        address: Value = rows.out + column * step
        return address

    def _element(self, a: KernelArguments, rows: Rows | Cursor, column: Value) -> Value:
        index: Value = rows.element + column * (a.row.element_step if self.lanes == 1 else 1)
        return index

    def moved(self, a: KernelArguments, at: Cursor, column: Value) -> Cursor:
        """Returns the cursor moved along the source and output rows, so that `column` is 0."""
        source, out, element = (f(a, at, column) for f in (self._source, self._out, self._element))
        return at._replace(source=source, out=out, element=element)

    def runs(self, a: KernelArguments, rows: Rows, column: Value) -> list[tuple[Value, int]]:
        """Returns the first column and the length of each run of columns that one step uses.

        A step uses two runs if the columns of a pair are loaded apart, and otherwise one.
        """
        variant, pairing = self.variant, self.variant.pairing
        first = column * 2 if pairing == "pairs" else column
        if variant.combine.may_copy:
            first += a.row.encoded_from
        if pairing == "halves":
            return [(first, self.lanes), (first + rows.apart, self.lanes)]
        if pairing == "pairs" and self.lanes == 1:
            return [(first, 1), (first + 1, 1)]
        return [(first, variant.span * self.lanes)]

    def fetch(self, a: KernelArguments, rows: Rows, column: Value) -> tuple[Value, ...]:
        """Returns each run of the source, followed by each run of a norm's weight if any."""
        if not self.variant.combine.reads_source:
            return ()
        runs = (self._fetch_run(a, rows, *run) for run in self.runs(a, rows, column))
        return tuple(itertools.chain(*zip(*runs, strict=True)))

    def _fetch_run(self, a: KernelArguments, rows: Rows, first: Value, count: int) -> list[Value]:
        """Loads a run of the source, followed by the same columns of a norm's weight if any."""
        machine, variant = self.machine, self.variant
        x = machine.fetch(self._source(a, rows, first), variant.dtype, count * self.tokens)
        return (
            [x, norm.weight(machine, variant, a, rows.weight, first, count)]
            if self._weighs
            else [x]
        )

    def _normed(self, rows: Rows, x: Value, *weight: Value) -> Value:
        """Converts what `_fetch_run` loaded to the numbers that are combined."""
        x = self._widen([x])[0]
        if not self.variant.norms_source:
            return x
        return self._by_lane(lambda v, *w: [math.prod(w, start=v * rows.inverse)], x, *weight)[0]

    def _widen(self, fetched: Sequence[Value]) -> list[Value]:
        return [self.machine.widen(x, self.variant.dtype, self.variant.compute) for x in fetched]

    def results(
        self, rows: Rows, fetched: Sequence[Value], encoding: Sequence[Value]
    ) -> Sequence[Value]:
        """Returns the result for each run of columns, not yet rounded to the output's dtype."""
        count, variant = len(fetched) // (1 + self._weighs), self.variant
        x = [self._normed(rows, *fetched[k::count]) for k in range(count)]
        if not variant.combine.reads_source:
            return self._arranged(encoding)
        if variant.combine.adds:
            terms = zip(x, self._arranged(encoding), strict=True)
            return [self._by_lane(lambda *v: [fma(rows.scale, *v)], *each)[0] for each in terms]
        if len(x) == 1:
            return self._arranged(_rotate(*unzipped(x[0]), *encoding))
        return self._by_lane(_rotate, *x, *encoding)

    def finish(
        self,
        a: KernelArguments,
        rows: Rows,
        column: Value,
        fetched: Sequence[Value],
        encoding: Sequence[Value],
    ) -> None:
        """Combines what `fetch` loaded with the encoding, and stores the result."""
        results = self.results(rows, fetched, encoding)
        for (first, _), result in zip(self.runs(a, rows, column), results, strict=True):
            self.write(a, rows, first, result)

    def write(self, a: KernelArguments, rows: Rows, column: Value, result: Value) -> None:
        """Stores a vector of results from `column` on, after any dropout."""
        machine, dtype, out = self.machine, self.variant.dtype, self._out(a, rows, column)
        if not self.variant.drops:
            machine.write(out, result, dtype)
            return
        gain = number(a.row.gain, self.variant)
        (result,) = self._by_lane(lambda value: [value * gain], result)
        if rows.draws is None:
            draws = philox.draws(a.addresses.key, self._element(a, rows, column), result.lanes)
            machine.write(out, where(philox.is_kept(draws, a.row.drop_below), result, 0), dtype)
        else:
            draws = machine.load(rows.draws + 2 * column, "int16", result.lanes)
            bits = machine.narrow(result, dtype).view(f"int{8 * self.variant.itemsize}")
            machine.store(out, where(philox.is_kept(draws, a.row.drop_below), bits, 0))

    def _arranged(self, values: Sequence[Value]) -> Sequence[Value]:
        """Returns one vector for each run, given one for each column of a pair."""
        paired = self.variant.pairing == "pairs" and self.lanes > 1
        return [zipped(*values)] if paired else values

    def _by_lane(self, formula: Callable[..., list[Value]], *operands: Value) -> Sequence[Value]:
        """Returns `formula(*operands)`, for a formula that treats each lane alone.

        It takes the even and the odd lanes apart if that makes the dtype's conversions cheaper.
        """
        if not self.machine.unzips(self.variant.dtype, operands[0].lanes):
            return formula(*operands)
        even, odd = (formula(*each) for each in zip(*map(unzipped, operands), strict=True))
        return list(map(zipped, even, odd))

    def fetch_copy(self, a: KernelArguments, rows: Rows, column: Value) -> Sequence[Value]:
        return self._fetch_run(a, rows, column, self.lanes)

    def finish_copy(
        self, a: KernelArguments, rows: Rows, column: Value, fetched: Sequence[Value]
    ) -> None:
        """Stores columns that have no encoding. They keep their bits, unless they are normed."""
        if self.variant.norms_source:
            self.write(a, rows, column, self._normed(rows, *fetched))
        else:
            column = column if self.variant.rotates else column + a.row.copied_to
            self.machine.store(self._out(a, rows, column), *fetched)

    def accumulate_vjp(
        self, fetched: Sequence[Value], slope: Value, columns: Columns, sums: Sequence[Value]
    ) -> list[Value]:
        """Adds gradient * slope * rate to each coordinate's sum, lane by lane, for the vjp."""
        weighted = (self._widen(fetched)[0] * slope).to("float64")
        return [fma(weighted, rate, total) for rate, total in zip(columns.rates, sums, strict=True)]

    def finish_vjp(self, a: KernelArguments, rows: Rows, sums: Sequence[Value]) -> None:
        """Adds up the lanes of each coordinate's sum, and stores that as its gradient."""
        for k, total in enumerate(sums):
            while total.lanes > 1:
                low, high = total.halves()
                total = low + high
            total *= 2 * math.pi  # The rates are in turns, and the derivative needs radians.
            address = rows.out + k * a.row.out_step
            self.machine.write(address, total.to(self.variant.compute), self.variant.dtype)


def _rotate(*operands: Value) -> list[Value]:
    """Rotates the pair (x, y). Each of its channels may have a cosine and a sine of its own."""
    x, y, *waves = operands
    cosines, sines = waves[: len(waves) // 2], waves[len(waves) // 2 :]
    return [fma(x, cosines[0], -(y * sines[0])), fma(y, cosines[-1], x * sines[-1])]
