"""The description of one call, which both backends take.

A call is a set of tokens, each a row of columns. For every token the kernel forms an *encoding*
and *combines* it with the token's source row into its output row. Strides are in bytes.
"""

from __future__ import annotations

import enum
import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, get_type_hints

import numpy as np

from .replay.tape import Traced, TracedReal

#: An int64: a plain one, a `Traced` one while a call is recorded, or a `Value` in a part.
Word = Any

EncodingKind = Literal["integer", "real", "weights", "select", "adjacent", "table", "given"]
Pairing = Literal["halves", "pairs"]
_Record = TypeVar("_Record")

ITEMSIZE = {"bool": 1, "bfloat16": 2} | {
    f"{kind}{bits}": bits // 8 for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}


class Combination(NamedTuple):
    """What a kernel does with a token's encoding. Other code asks these properties, never the name.

    The arithmetic of each is in `parts/combine.py`.
    """

    name: str
    #: Whether the result depends on a source row. If not, it is the encoding itself.
    reads_source: bool = True
    #: Whether the result is `scale * source + encoding`.
    adds: bool = False
    #: For a rotation, where the two channels of each pair lie.
    pairing: Pairing | None = None
    #: Whether a row's columns are summed, to one number for each coordinate of the token.
    reduces: bool = False

    @property
    def is_columnwise(self) -> bool:
        """Whether each column of the result depends on that column alone."""
        return not (self.pairing or self.reduces)

    @property
    def may_copy(self) -> bool:
        """Whether the result may have other columns beside the encoded ones."""
        return not (self.adds or self.reduces)

    def __repr__(self) -> str:
        return self.name + f" {self.pairing}" * bool(self.pairing)


ADD = Combination("add", adds=True)
WRITE = Combination("write", reads_source=False)
ROTATE = Combination("rotate", pairing="halves")
#: The gradient of points. The source is the gradient of their features.
PULLBACK = Combination("pullback", reduces=True)


class Twins(NamedTuple):
    """Columns that come in twos: the cosine and the sine of one phase."""

    #: The second of each two follows the first, or lies half of the columns after it.
    pairing: Pairing
    sine_first: bool


class Variant(NamedTuple):
    """The choices that are compiled in. Each operand is named by its dtype, or None if absent."""

    combine: Combination
    #: "integer": waves of an integer position. "real": waves of real coordinates. "weights": the
    #: same with rates from `Addresses.weights`.
    #: "select": each column is a wave of one real coordinate,
    #: of which there may be any number. "adjacent": the same, taking them in order. "table": the
    #: position's row of `Addresses.table`. "given": the token's own row of it. For a rotation those
    #: hold the cosines, and `Addresses.sines` the sines.
    encoding: EncodingKind
    dtype: str
    coordinates: int = 1
    #: The columns form several blocks: each with a position of its own, or paired within itself.
    grid: bool = False
    #: The first `Row.prefix` tokens get no encoding.
    prefixed: bool = False
    #: `Row.amplitude` is not 1.
    amplified: bool = False
    #: Some source columns go to the output unchanged.
    copies: bool = False
    table: str | None = None
    sines: str | None = None
    weights: str | None = None
    positions: str | None = None
    ids: str | None = None
    mask: str | None = None
    offsets: str | None = None
    phase: str | None = None
    #: On a GPU, a 0-d array in place of `Row.scale`, or of `Row.amplitude` if there is no source.
    factor: str | None = None
    #: On a GPU, whether the plan has a `Switch`.
    switched: bool = False
    #: Set by `Plan.twinned`.
    twins: Twins | None = None
    #: Real phases are summed without float64, from rates split into two float32.
    split: bool = False
    #: The rates serve too few calls to be worth a table made from them.
    transient_rates: bool = False

    @property
    def reads_rows(self) -> bool:
        return self.encoding in ("table", "given")

    @property
    def anchored(self) -> bool:
        """Whether the CPU splits positions into anchors and steps."""
        return self.encoding == "integer" and not self.transient_rates

    @property
    def compute(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def rotates(self) -> bool:
        return self.combine.pairing is not None

    @property
    def pairing(self) -> str | None:
        """Where the two columns of the output lie, if a kernel takes two at a time."""
        return self.combine.pairing or (self.twins.pairing if self.twins else None)

    @property
    def span(self) -> int:
        """Columns of the output for each one that `Row.width` counts."""
        return 2 if self.pairing else 1


class Addresses(NamedTuple):
    """What changes between two runs of a plan: the offset and the operands' addresses."""

    offset: Word = 0
    out: Word = 0
    source: Word = 0
    table: Word = 0
    sines: Word = 0
    weights: Word = 0
    positions: Word = 0
    ids: Word = 0
    mask: Word = 0
    offsets: Word = 0
    phase: Word = 0
    factor: Word = 0
    index: Word = 0
    column: Word = 0


class Cursor(NamedTuple):
    """Where one token lies in each operand, or the step from one token to the next.

    `index` is not an address: it counts along the sequence, or row-major through a grid.
    """

    out: Word = 0
    source: Word = 0
    ids: Word = 0
    positions: Word = 0
    mask: Word = 0
    offsets: Word = 0
    index: Word = 0
    table: Word = 0
    sines: Word = 0
    column: Word = 0  # for a kernel whose vectors lie along the tokens

    def of_data(self) -> Cursor:
        """With 0 for all that the encoding depends on."""
        return Cursor(self.out, self.source, self.ids)


class Axis(NamedTuple):
    size: Word = 1
    step: Cursor = Cursor()

    @property
    def shared(self) -> bool:
        """Whether all tokens along this axis have the same encoding."""
        return self.step == self.step.of_data()


class Row(NamedTuple):
    """The layout of one token's columns."""

    width: Word = 0  # encoded columns, over `Variant.span`
    encoded_from: Word = 0  # output column of the first of them
    copied: Word = 0  # the columns before those, and then any after them
    out_step: Word = 0
    source_step: Word = 0
    source_rows: Word = 0  # of the matrix that `ids` index
    source_row_step: Word = 0
    table_rows: Word = 0
    table_row_step: Word = 0
    table_step: Word = 0
    coordinate_step: Word = 0
    sines_row_step: Word = 0
    sines_step: Word = 0
    weights_row_step: Word = 0
    weights_step: Word = 0
    phase_step: Word = 0
    prefix: Word = 0
    # These two are bit patterns: see `number`.
    scale: Word = 0  # on the source, or on a rotation's given sines
    amplitude: Word = 0

    def columns(self, variant: Variant) -> Word:
        """All that are written."""
        return self.width * variant.span + self.copied


class Block(NamedTuple):
    """A run of columns. A grid's encodes one axis, whose position is `index // stride % size`."""

    first: Word
    last: Word
    axis: Word = 0
    stride: Word = 0
    stride_reciprocal: Word = 0
    size: Word = 0
    size_reciprocal: Word = 0


@dataclass(frozen=True, eq=False)
class Waves:
    """Column c is `cos(2 pi * (position * rates[c] + shifts[c]))`; a sine is a quarter turn back.

    Layout, cropping and zero columns are all in these numbers, so no kernel knows of them.
    """

    #: uint64 fractions of a turn for integer positions, else float64 turns.
    shifts: np.ndarray
    #: uint64 (columns,), or float64 (coordinates, columns). None when the call supplies them.
    rates: np.ndarray | None = None
    #: int32: each column's row of the weights, its coordinate, or its grid block.
    rows: np.ndarray | None = None
    blocks: tuple[Block, ...] = ()
    twins: Twins | None = None
    #: int32: which of several integer coordinates is each column's position.
    axes: np.ndarray | None = None

    @functools.cached_property
    def cosines(self) -> Waves:
        """Of each two twins, the one that is a quarter turn ahead."""
        assert self.twins is not None
        first, half = int(self.twins.sine_first), len(self.shifts) // 2
        paired = self.twins.pairing == "pairs"
        kept = slice(first, None, 2) if paired else slice(first * half, (first + 1) * half)
        rates, rows, axes = (
            each if each is None else each[..., kept] for each in (self.rates, self.rows, self.axes)
        )
        blocks = (b._replace(first=b.first // 2, last=b.last // 2) for b in self.blocks)
        return Waves(self.shifts[kept], rates, rows, tuple(blocks), axes=axes)

    def arrays(self, compute: str) -> dict[str, np.ndarray]:
        """What a kernel that computes in that type reads, by the names of `Tables`."""
        shifts = self.shifts
        if shifts.dtype == np.uint64 and compute == "float32":
            shifts = (shifts >> np.uint64(32)).astype(np.uint32)
        blocks = np.array(self.blocks, np.int64) if self.blocks else None
        named = {"shifts": shifts, "rates": self.rates, "rows": self.rows, "blocks": blocks}
        named["axes"] = self.axes
        return {name: values for name, values in named.items() if values is not None}


class Tables(NamedTuple):
    """Addresses of the `Waves` arrays on a backend."""

    shifts: Word = 0
    rates: Word = 0
    rows: Word = 0
    blocks: Word = 0
    steps: Word = 0
    axes: Word = 0


class KernelArguments(Protocol):
    """What the shared parts read of either backend's block of words. They name it `a`."""

    @property
    def addresses(self) -> Addresses: ...
    @property
    def row(self) -> Row: ...
    @property
    def tables(self) -> Tables: ...


class Target(enum.Enum):
    """What the result is written to."""

    FRESH = enum.auto()
    IN_PLACE = enum.auto()
    #: The caller's `out`, apart from every input.
    APART = enum.auto()


class Switch(NamedTuple):
    """Other rates and another amplitude, which a GPU kernel takes if a flag on the device is set.

    Longrope has two sets of frequencies, and the positions decide between them. Reading those on
    the host would wait for the GPU, and could not be captured in a CUDA graph.
    """

    #: The address of one bool.
    flag: Word
    #: In the form of those of `Waves.cosines`.
    rates: np.ndarray
    amplitude: Word


class Plan(NamedTuple):
    variant: Variant
    addresses: Addresses
    row: Row
    #: Outermost first. A backend is given four: two own axes, then two shared ones.
    axes: tuple[Axis, ...]
    waves: Waves | None
    target: Target = Target.FRESH
    #: Axes beyond those four, which take one launch for each index.
    outer: tuple[Axis, ...] = ()
    #: The address of this call's own rates, in place of those of `waves.cosines`.
    rates: Word = None
    switch: Switch | None = None

    @property
    def out_bytes(self) -> int:
        total: int = self.row.columns(self.variant) * self.variant.itemsize
        for axis in self.axes:
            total *= axis.size
        return total

    def twinned(self) -> Plan:
        """With one phase for each sine and its cosine, if the columns are such twins."""
        if self.waves is None or self.waves.twins is None or self.variant.combine.reduces:
            return self
        variant, waves = self.variant._replace(twins=self.waves.twins), self.waves.cosines
        row = self.row._replace(width=len(waves.shifts))
        if variant.encoding == "select" and variant.positions == "float64":
            assert waves.rows is not None
            if np.array_equal(waves.rows, np.arange(row.width)) and row.coordinate_step == 8:
                variant = variant._replace(encoding="adjacent")
        return self._replace(variant=variant, row=row, waves=waves)

    @property
    def dense(self) -> bool:
        """Whether the columns of every row that is read or written in bulk are adjacent."""
        row, variant = self.row, self.variant
        tables = (variant.table, row.table_step), (variant.sines, row.sines_step)
        return bool(
            (variant.combine.reduces or row.out_step == variant.itemsize)
            and (not self.reads_source or row.source_step == variant.itemsize)
            and all(
                step == ITEMSIZE[dtype] for dtype, step in tables if dtype and variant.reads_rows
            )
        )

    @property
    def reads_source(self) -> bool:
        return self.variant.combine.reads_source or self.variant.copies

    @property
    def lengthwise(self) -> bool:
        """Whether tokens are adjacent in place of columns, in the source and in out."""
        _, own, *_ = self.axes
        size, variant = self.variant.itemsize, self.variant
        if not variant.combine.is_columnwise or variant.ids or own.size == 1:
            return False
        return bool(own.step.out == size and (not self.reads_source or own.step.source == size))

    @property
    def boundaries(self) -> list[Word]:
        """The columns of a row at which a kernel's vectors may have to start."""
        variant, row = self.variant, self.row
        runs = [(b.first, b.last) for b in self.waves.blocks] if self.waves else []
        columns = [first * variant.span for first, _ in runs]
        if variant.pairing == "halves":
            columns += [last - first for first, last in runs] or [row.width]
        return [row.encoded_from, row.width * variant.span, *columns]

    def __str__(self) -> str:
        """One line for each part, without the fields that have their defaults."""
        records = (self.variant, self.row, *self.axes)
        return "\n".join(["plan:", *(f"    {_brief(each)}" for each in records)])


def _brief(record: Any) -> str:
    if not isinstance(record, Variant | Row | Axis | Cursor):
        return repr(record)
    defaults = record._field_defaults
    shown = (
        f"{name}={_brief(value)}"
        for name, value in record._asdict().items()
        if name not in defaults or repr(value) != repr(defaults[name])  # `!=` would add a guard.
    )
    return f"{type(record).__name__}({', '.join(shown)})"


def number(value: float | TracedReal, variant: Variant) -> Word:
    """The bits of a number in the kernel's arithmetic type, as a word."""
    if isinstance(value, TracedReal):
        return value.bits(variant.compute)
    with np.errstate(over="ignore"):
        return int.from_bytes(np.array(value, variant.compute).tobytes(), "little", signed=True)


def reciprocal(divisor: Word) -> Word:
    """The word with which a kernel divides by multiplying (`parts.tokens.divide`)."""
    if isinstance(divisor, Traced):
        return divisor.reciprocal()
    return -1 if divisor == 1 else (2**64 - 1) // divisor


def flatten(record: tuple[object, ...]) -> Iterator[Word]:
    for field in record:
        if isinstance(field, tuple):
            yield from flatten(field)
        else:
            yield field


def unflatten(layout: type[_Record], word: Callable[[], Word]) -> _Record:
    """Build nested named tuples, calling `word` once for each leaf in `flatten`'s order."""
    hints = get_type_hints(layout).values()
    return layout(*(word() if hint is Any else unflatten(hint, word) for hint in hints))


def offsets_in(layout: type[_Record]) -> _Record:
    """Each word's distance in bytes from the start of its block."""
    return unflatten(layout, itertools.count(0, 8).__next__)


def pack(record: tuple[object, ...]) -> bytes:
    words = list(flatten(record))
    return struct.pack(f"{len(words)}q", *words)
