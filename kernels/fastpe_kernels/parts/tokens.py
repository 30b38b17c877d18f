"""Where a token lies, and where its position, coordinates and mask come from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..dsl.machine import Machine
from ..dsl.values import Value, ValueLike, constant, vector, where
from ..plan import Addresses, Block, Cursor, KernelArguments, Variant, Word


def origin(addresses: Addresses) -> Cursor:
    """Returns the cursor of the first token."""
    return Cursor(*(getattr(addresses, name) for name in Cursor._fields))


def advance(at: Cursor, step: Cursor, count: ValueLike) -> Cursor:
    return Cursor(*(start + stride * count for start, stride in zip(at, step, strict=True)))


def needed(at: Cursor, variant: Variant) -> Cursor:
    """Returns the cursor with 0 in each field that the variant never reads.

    A loop might otherwise carry those fields along.
    """
    arrays = ("ids", "positions", "mask", "offsets", "variance", "direction")
    unused = [name for name in arrays if not getattr(variant, name)]
    unused += ["column"] + ["table", "sines"] * (variant.encoding != "given")
    unused += ["source"] * (not variant.combine.reads_source and not variant.copies)
    unused += ["element"] * (not variant.drops)
    unused += ["head", "sums"] * (not variant.norm) + ["norm_input"] * (not variant.norm_input)
    unused += ["index"] * bool(variant.positions and not variant.prefixed)
    return at._replace(**dict.fromkeys(unused, constant(0, "int64")))


def divide(machine: Machine, n: Value, divisor: Value, reciprocal: Value) -> tuple[Value, Value]:
    """Returns `divmod(n, divisor)` by multiplying. Dividing takes a GPU about 100 instructions."""
    quotient = machine.multiply_high(n, reciprocal)  # This is either right or one too small.
    remainder = n - quotient * divisor
    short = remainder >= divisor
    return quotient + short.to("int64", signed=False), where(short, remainder - divisor, remainder)


def number(word: Value, variant: Variant) -> Value:
    """Returns the number whose bits `tape.bits_of` put in a word."""
    return (word if variant.compute == "float64" else word.to("int32")).view(variant.compute)


def by_lanes(
    machine: Machine, rows: Sequence[Value], step: Value, count: int, dtype: str, to: str
) -> list[Value]:
    """Reads the first `count` columns of some rows, each as a vector with a lane for each row."""
    columns = ([machine.fetch(row + k * step, dtype) for row in rows] for k in range(count))
    return [machine.widen(vector(each), dtype, to) for each in columns]


def points_in(variant: Variant, a: KernelArguments, field: str) -> tuple[str, Value]:
    """Returns the dtype of "positions" or "direction", and the step between their coordinates."""
    step = a.row.coordinate_step if field == "positions" else a.row.direction_step
    return getattr(variant, field), step


def read_point(
    machine: Machine, variant: Variant, a: KernelArguments, at: Cursor, field: str, to: str
) -> list[Value]:
    """Reads the coordinates of one point from "positions" or "direction"."""
    dtype, step = points_in(variant, a, field)
    return by_lanes(machine, [getattr(at, field)], step, variant.coordinates, dtype, to)


class Token(NamedTuple):
    """What an encoding reads once per token."""

    #: If the encoding is made of waves, the token's position or its several coordinates.
    coordinates: Word = None
    #: The address of the row that the columns pick from: of a learned table, or of coordinates.
    row: Word = None
    #: The address of the row of a rotation's given sines.
    second_row: Word = None
    #: With a column for each channel, the token's `Block` if the channels are paired within blocks.
    block: Block | None = None
    #: This is false if every column of the encoding is `otherwise`, as for a masked token. It is
    #: None if that cannot happen in this variant.
    encoded: Value | None = None
    otherwise: Word = None
    #: The variance of each coordinate, or the address of their row if the columns pick from it.
    variance: Word = None


class TokenReader:
    """Reads what the encoding needs of one token, from whichever arrays the variant has."""

    def __init__(self, machine: Machine, variant: Variant) -> None:
        self.machine, self.variant = machine, variant

    def block(self, a: KernelArguments, index: Value) -> Block | None:
        if not self.variant.grid:
            return None
        return self.machine.record(a.tables.blocks + index * 8 * len(Block._fields), Block)

    def block_of(self, a: KernelArguments, column: Value) -> Block | None:
        """Returns the block that a column belongs to, or None if the variant has no blocks."""
        if not self.variant.grid:
            return None
        return self.block(a, self.machine.read(a.tables.rows + column * 4, "int32", "int64"))

    def _offset(self, a: KernelArguments, at: Cursor) -> Value:
        offset: Value = a.addresses.offset
        if self.variant.offsets:
            offset += self.machine.read(at.offsets, self.variant.offsets, "int64")
        return offset

    def _position(self, a: KernelArguments, at: Cursor, block: Block | None) -> Value:
        machine, dtype = self.machine, self.variant.positions
        if block is None:
            given = machine.read(at.positions, dtype, "int64") if dtype else at.index
            return given + self._offset(a, at)
        if dtype:
            return machine.read(at.positions + block.axis * a.row.coordinate_step, dtype, "int64")
        cell, _ = divide(machine, at.index - a.row.prefix, block.stride, block.stride_reciprocal)
        return divide(machine, cell, block.size, block.size_reciprocal)[1]

    def _coordinates(self, a: KernelArguments, at: Cursor) -> tuple[Value, ...]:
        variant = self.variant
        dtype = "float32" if variant.split else "float64"
        given = [
            self.machine.read(
                at.positions + k * a.row.coordinate_step, str(variant.positions), dtype
            )
            for k in range(variant.coordinates)
        ]
        if variant.encoding == "real" and (variant.coordinates == 1 or variant.rotates):
            given = [each + self._offset(a, at).to("float64") for each in given]
        return tuple(given)

    def _unmasked(self, a: KernelArguments, at: Cursor) -> Value | None:
        """Returns whether the token is unmasked and past the prefix, or None if all tokens are."""
        variant, live = self.variant, None
        if variant.mask:
            live = ~self.machine.fetch(at.mask, variant.mask).equals(0)
        if variant.prefixed:
            inside = at.index >= a.row.prefix
            live = inside if live is None else live & inside
        return live

    def locate(self, a: KernelArguments, at: Cursor, block: Block | None) -> Token:
        """Reads the token at the cursor. A position outside the table gets an encoding of NaN."""
        variant, encoding, live = self.variant, self.variant.encoding, self._unmasked(a, at)
        zero = constant(0, self.variant.compute)
        if encoding == "integer":
            places = (at.positions + k * a.row.coordinate_step for k in range(variant.coordinates))
            block = None if variant.rotates else block
            each = tuple(self._position(a, at._replace(positions=p), block) for p in places)
            return Token(coordinates=each, encoded=live, otherwise=zero)
        if encoding == "none":
            return Token()
        block = block if variant.per_channel else None
        if encoding == "given":
            return Token(row=at.table, second_row=at.sines, block=block)
        if encoding in ("select", "adjacent"):
            return Token(row=at.positions, encoded=live, otherwise=zero, variance=at.variance)
        if encoding != "table":
            token = Token(coordinates=self._coordinates(a, at), encoded=live, otherwise=zero)
            if not variant.variance:
                return token
            row = [at.variance], a.row.variance_step, variant.coordinates, variant.variance
            return token._replace(variance=tuple(by_lanes(self.machine, *row, variant.compute)))
        position = self._position(a, at, None)
        inside = position.below(a.row.table_rows)
        index, nan = where(inside, position, 0), constant(float("nan"), variant.compute)
        token = Token(
            row=a.addresses.table + index * a.row.table_row_step, encoded=inside, otherwise=nan
        )
        if variant.rotates:
            token = token._replace(
                second_row=a.addresses.sines + index * a.row.sines_row_step, block=block
            )
        if live is None:
            return token
        return token._replace(encoded=inside & live, otherwise=where(live, nan, zero))
