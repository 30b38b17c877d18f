"""The plan: a description of one call in plain numbers, which both backends take.

Kernels should not have to know about array libraries, shapes or options. So to them a call is a set
of tokens, each a row of columns. For every token the kernel forms an *encoding* and *combines* it
with the token's source row into its output row. Strides are in bytes. For example, adding a
sinusoidal encoding to a float32 array of shape (2, 16, 512) has this plan:

    Variant(combine=add, encoding='integer', dtype='float32')
    Row(width=512, out_step=4, source_step=4, ...)
    Axis(size=2, step=Cursor(out=32768, source=32768))
    Axis(size=16, step=Cursor(out=2048, source=2048, index=1))

The `Variant` is compiled into the kernel, and the rest is passed to it as data. A step along the
first axis moves only `out` and `source`, so its tokens have the same encoding: that axis is
*shared*. A step along the second also advances the position, which makes it an *own* axis.
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, get_type_hints

import numpy as np

#: A word is an int64. It is a plain int, a `Traced` one while a call is recorded, or a `Value`
#: while a kernel is compiled. `unflatten` finds the words of a record by this annotation.
Word = Any

EncodingKind = Literal[
    "integer", "real", "weights", "select", "adjacent", "table", "given", "none",
    "hashing", "harmonics",
]  # fmt: skip
POINT_KERNELS = ("hashing", "harmonics")
Pairing = Literal["halves", "pairs"]
_Record = TypeVar("_Record")

ITEMSIZE = {"bool": 1, "bfloat16": 2} | {
    f"{kind}{bits}": bits // 8 for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)
}
#: A float32 sum for the gradient of a norm's weight takes about this many terms at most. Each
#: addition is rounded, and equal terms round the same way, so the error grows with their number.
SUMMED_ROWS = 64


class Combination(NamedTuple):
    """What a kernel does with a token's encoding.

    Other code tests these properties, and never the name. The arithmetic of each combination is in
    `parts/combine.py`.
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
    #: Whether the source's rows are added into a table, which is then the result.
    scatters: bool = False

    @property
    def is_columnwise(self) -> bool:
        """Whether each column of the result depends on that column alone."""
        return not (self.pairing or self.reduces or self.scatters)

    @property
    def may_copy(self) -> bool:
        """Whether the result may have other columns beside the encoded ones."""
        return not (self.adds or self.reduces)

    def __repr__(self) -> str:
        return self.name + f" {self.pairing}" * bool(self.pairing)


ADD = Combination("add", adds=True)
WRITE = Combination("write", reads_source=False)
ROTATE = Combination("rotate", pairing="halves")
#: Computes the gradient of points (a vjp). Its source is the gradient of their features.
PULLBACK = Combination("pullback", reduces=True)
#: Computes the gradient of a hash grid's table. Its source is the gradient of the features.
SCATTER = Combination("scatter", scatters=True)


class Twins(NamedTuple):
    """The layout of columns that come in pairs, the cosine and the sine of one phase."""

    #: With "pairs", the second twin directly follows the first. With "halves", it lies half of the
    #: columns after it.
    pairing: Pairing
    sine_first: bool


class Norm(NamedTuple):
    """The choices about an RMSNorm, which scales each row of the source before it is rotated."""

    #: Whether one mean is taken over all of a token's heads.
    across: bool
    #: Whether each head has a weight of its own.
    per_head: bool


class Variant(NamedTuple):
    """The choices that are compiled into a kernel.

    The field for an optional array, such as `mask`, holds its dtype, or None if the call has none.
    """

    combine: Combination
    #: Where a token's encoding comes from:
    #: - "integer": waves of an integer position.
    #: - "real": waves of real coordinates.
    #: - "weights": waves of real coordinates, with rates from `Addresses.fourier_weights`.
    #: - "select": each column is a wave of one real coordinate, of which there may be any number.
    #: - "adjacent": as "select", where column c takes coordinate c.
    #: - "table": the row of `Addresses.table` that the token's position indexes.
    #: - "given": the token's own row of `Addresses.table`.
    #: - "none": there is no encoding, as when dropout is applied to a gradient.
    #: - "hashing": rows of `Addresses.table`, interpolated at the token's point in a hash grid.
    #: - "harmonics": the spherical harmonics of the token's direction.
    #: For a rotation, the table holds the cosines and `Addresses.sines` holds the sines.
    encoding: EncodingKind
    dtype: str
    coordinates: int = 1
    #: For a hash grid, the numbers in a row of the table. For harmonics, the number of columns.
    features: int = 1
    #: Whether the columns form several `Block`s. Each block either has a position of its own, or
    #: pairs its columns within itself.
    grid: bool = False
    #: Whether the first `Row.prefix` tokens get no encoding.
    prefixed: bool = False
    #: Whether the encoding is multiplied by `Row.amplitude`, which is skipped when that is 1.
    amplified: bool = False
    #: Whether some source columns go to the output unchanged.
    copies: bool = False
    #: Whether dropout is applied to the result of an add.
    drops: bool = False
    #: Whether a rotation's cosines and sines have a column for each channel, and not for each pair.
    per_channel: bool = False
    #: How many elements apart the columns of `table` and `sines` lie: 1, 2, or 0 for any other.
    table_stride: int = 1
    norm: Norm | None = None
    norm_weight: str | None = None
    #: If this is set, the kernel is the backward pass of a norm, and this is the dtype of the array
    #: that the norm read. The source is then the gradient, which is rotated back first.
    norm_input: str | None = None
    table: str | None = None
    sines: str | None = None
    fourier_weights: str | None = None
    positions: str | None = None
    ids: str | None = None
    mask: str | None = None
    offsets: str | None = None
    phase: str | None = None
    level_weights: str | None = None
    variance: str | None = None
    #: If this is set, a hash grid's weights are replaced by their derivatives along a direction.
    direction: str | None = None
    #: In a hash grid's backward pass, the dtype of the source, which need not be the result's.
    gradient: str | None = None
    #: The dtype of a 0-d array on the GPU whose value replaces `Row.scale` in an add, and
    #: `Row.amplitude` otherwise.
    factor: str | None = None
    #: The dtype of a 0-d array on the GPU whose value replaces `Addresses.key`.
    seed: str | None = None
    #: On a GPU, whether the plan has a `Switch`.
    switched: bool = False
    #: If the kernel computes each sine and its cosine from one phase, this says where the two go.
    #: `Plan.twinned` sets it.
    twins: Twins | None = None
    #: Whether real phases are summed without float64, from rates that are split into two float32.
    #: That is for GPUs whose float64 is slow.
    split: bool = False
    #: Whether the rates serve too few calls to be worth making a table of steps from them.
    transient_rates: bool = False

    @property
    def reads_rows(self) -> bool:
        """Whether the encoding is read from a table, and not computed from waves."""
        return self.encoding in ("table", "given")

    @property
    def by_points(self) -> bool:
        """Whether the encoding has a kernel of its own name, which gives each lane a point."""
        return self.encoding in POINT_KERNELS

    @property
    def norms_source(self) -> bool:
        """Whether the kernel is the forward pass of a norm."""
        return self.norm is not None and not self.norm_input

    @property
    def anchored(self) -> bool:
        """Whether the CPU splits positions into anchors and steps."""
        return self.encoding == "integer" and not self.transient_rates

    @property
    def keeps_anchors(self) -> bool:
        """Whether the CPU keeps anchors between calls, since the positions may jump about."""
        return self.anchored and self.coordinates == 1 and bool(self.positions or self.offsets)

    @property
    def compute(self) -> str:
        """The dtype that the kernel does its arithmetic in."""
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
        """The number of output columns for each one that `Row.width` counts."""
        return 2 if self.pairing else 1


class Addresses(NamedTuple):
    """What changes between two runs of a plan: the position offset and the arrays' addresses.

    The fields from `index` on are where those fields of a `Cursor` start.
    """

    offset: Word = 0
    out: Word = 0
    source: Word = 0
    table: Word = 0
    sines: Word = 0
    fourier_weights: Word = 0
    positions: Word = 0
    ids: Word = 0
    mask: Word = 0
    offsets: Word = 0
    phase: Word = 0
    level_weights: Word = 0
    variance: Word = 0
    direction: Word = 0
    factor: Word = 0
    seed: Word = 0
    #: The 64 bits of dropout's seed.
    key: Word = 0
    norm_weight: Word = 0
    norm_input: Word = 0
    #: A matrix of zeros, to which the kernel adds the gradient of `norm_weight`. Only one CPU
    #: thread or one team of GPU threads adds to a row, so the order of the additions is fixed.
    partials: Word = 0
    index: Word = 0
    column: Word = 0
    element: Word = 0
    head: Word = 0
    sums: Word = 0


class Cursor(NamedTuple):
    """Where one token lies in each array, or the step from one token to the next.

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
    variance: Word = 0
    direction: Word = 0
    #: The column at hand, for a kernel whose vectors lie along the tokens.
    column: Word = 0
    #: For dropout, the row-major index in the result of the token's first column.
    element: Word = 0
    norm_input: Word = 0
    #: The index of the token's head, if a norm has to tell the heads apart.
    head: Word = 0
    #: On the CPU, where in scratch memory a norm keeps its numbers for this row.
    sums: Word = 0

    def of_data(self) -> Cursor:
        """Returns a copy with 0 in every field that the encoding depends on."""
        return self._replace(
            positions=0, mask=0, offsets=0, index=0, table=0, sines=0, variance=0, column=0
        )


class Axis(NamedTuple):
    size: Word = 1
    step: Cursor = Cursor()

    @property
    def shared(self) -> bool:
        """Whether all tokens along this axis have the same encoding."""
        return self.step == self.step.of_data()


class Row(NamedTuple):
    """The layout of one token's columns."""

    #: The number of encoded columns, divided by `Variant.span`.
    width: Word = 0
    #: The output column at which the encoded columns start.
    encoded_from: Word = 0
    #: The number of columns that are copied unchanged. A rotation counts those before the encoded
    #: columns first, and then any after them.
    copied: Word = 0
    #: Except in a rotation, the output column to which the source's first column is copied.
    copied_to: Word = 0
    out_step: Word = 0
    source_step: Word = 0
    #: The number of rows in the embedding matrix that `ids` index.
    source_rows: Word = 0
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
    level_weights_step: Word = 0
    variance_step: Word = 0
    direction_step: Word = 0
    prefix: Word = 0
    #: The factor on the source, or on a rotation's given sines, as `tape.bits_of` gives it.
    scale: Word = 0
    #: The factor on the encoding, also as bits.
    amplitude: Word = 0
    #: For dropout, how far apart two neighbouring columns are in the result's row-major order.
    element_step: Word = 0
    #: Dropout zeroes an element whose 16-bit draw is below this, which is from 1 to 2**16.
    drop_below: Word = 0
    #: The factor on the elements that dropout keeps, also as bits.
    gain: Word = 0
    #: For a norm, the bits of its epsilon, of 1 over the number of values in a mean, and of what is
    #: added to its weight.
    eps: Word = 0
    share: Word = 0
    weight_offset: Word = 0
    norm_weight_step: Word = 0
    norm_weight_head_step: Word = 0
    #: The number of rows of partial sums, and the bytes in each. They are in `Addresses.partials`
    #: for a norm, and are the result of a scatter.
    partials: Word = 0
    partial_bytes: Word = 0

    def columns(self, variant: Variant) -> int:
        """Returns the number of columns that are written, both encoded and copied."""
        return self.width * variant.span + self.copied


class Block(NamedTuple):
    """The columns from `first` up to, but not including, `last`.

    In a grid, each block encodes one axis, along which a token's position is
    `index // stride % size`. The reciprocals let a kernel compute that without dividing.
    """

    first: Word
    last: Word
    axis: Word = 0
    stride: Word = 0
    stride_reciprocal: Word = 0
    size: Word = 0
    size_reciprocal: Word = 0


class Multipliers(NamedTuple):
    x: Word = 0
    y: Word = 0
    z: Word = 0
    w: Word = 0


class Level(NamedTuple):
    """One level of a hash grid. `parts/hashing.py` has the formulas."""

    #: The bits of the float64 that multiplies a point's coordinates.
    scale: Word
    smooth: Word
    #: The level's first row in the table, and its number of rows.
    first: Word
    rows: Word
    #: This is `(2**32 - 1) // rows`, which lets a kernel take a remainder without dividing.
    reciprocal: Word
    #: Whether a corner's products with the `multipliers` are combined by xor. Otherwise they add.
    hashed: Word
    multipliers: Multipliers


@dataclass(frozen=True, eq=False)
class Waves:
    """Column c is `cos(2 pi * (position * rates[c] + shifts[c]))`; a sine is a quarter turn back.

    Layout, cropping and zero columns are all in these numbers, so no kernel knows of them.
    """

    #: For integer positions these are uint64 fractions of a turn. Otherwise they are float64 turns.
    shifts: np.ndarray
    #: The turns per unit of position, as uint64 of shape (columns,) or float64 of shape
    #: (coordinates, columns). This is None when the call supplies the rates.
    rates: np.ndarray | None = None
    #: For each column, an int32 that names its row of the weights, its coordinate or its block.
    rows: np.ndarray | None = None
    blocks: tuple[Block, ...] = ()
    twins: Twins | None = None
    #: For each column, an int32 that says which of several integer coordinates is its position.
    axes: np.ndarray | None = None
    #: For each of NeRF's columns, an int32 that names its entry of `Addresses.level_weights`.
    levels: np.ndarray | None = None
    #: For each of NeRF's columns, the d for which a variance v multiplies it by `2**(d * v)`.
    decays: np.ndarray | None = None

    @functools.cached_property
    def cosines(self) -> Waves:
        """The waves of the cosine columns alone, from whose phases a kernel also gets the sines.

        Of two twins, the cosine is the one that is a quarter turn ahead.
        """
        assert self.twins is not None
        first, half = int(self.twins.sine_first), len(self.shifts) // 2
        paired = self.twins.pairing == "pairs"
        kept = slice(first, None, 2) if paired else slice(first * half, (first + 1) * half)
        rates, rows, axes, levels, decays = (
            each if each is None else each[..., kept]
            for each in (self.rates, self.rows, self.axes, self.levels, self.decays)
        )
        blocks = (b._replace(first=b.first // 2, last=b.last // 2) for b in self.blocks)
        return Waves(self.shifts[kept], rates, rows, tuple(blocks), None, axes, levels, decays)

    def decays_in(self, compute: str, base: float = 2) -> np.ndarray:
        """Returns the decays as exponents of that base, in that dtype.

        They are kept finite, because an infinite one would make NaN of a variance of 0.
        """
        assert self.decays is not None
        return (self.decays / math.log2(base)).clip(np.finfo(compute).min).astype(compute)

    def arrays(self, compute: str) -> dict[str, np.ndarray]:
        """Returns the arrays for a kernel that computes in that dtype, named as in `Tables`."""
        shifts = self.shifts
        if shifts.dtype == np.uint64 and compute == "float32":
            shifts = (shifts >> np.uint64(32)).astype(np.uint32)
        blocks = np.array(self.blocks, np.int64) if self.blocks else None
        named = {"shifts": shifts, "rates": self.rates, "rows": self.rows, "blocks": blocks}
        named |= {"axes": self.axes, "levels": self.levels}
        if self.decays is not None:
            named["decays"] = self.decays_in(compute)
        return {name: values for name, values in named.items() if values is not None}


class Tables(NamedTuple):
    """Addresses of the `Waves` arrays on a backend."""

    shifts: Word = 0
    rates: Word = 0
    rows: Word = 0
    blocks: Word = 0
    #: The CPU's table of steps, which is made from the rates.
    steps: Word = 0
    #: The memory in which CPU kernels keep anchors from one call to the next.
    anchors: Word = 0
    axes: Word = 0
    levels: Word = 0
    decays: Word = 0
    #: The address of `Plan.hash_grid`.
    hash_grid: Word = 0


class KernelArguments(Protocol):
    """The fields that the shared parts read from either backend's arguments, named `a` there."""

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
    #: The result goes to the caller's `out`, which overlaps no input.
    APART = enum.auto()


class Switch(NamedTuple):
    """Other rates and another amplitude, which a GPU kernel takes if a flag on the device is set.

    Longrope has two sets of frequencies, and the positions decide between them. Reading those on
    the host would wait for the GPU, and could not be captured in a CUDA graph.
    """

    #: The address of one bool.
    flag: Word
    #: The other rates, laid out as the rates of `Waves.cosines` are.
    rates: np.ndarray
    amplitude: Word


class Plan(NamedTuple):
    """Everything that a backend needs to run one call."""

    variant: Variant
    addresses: Addresses
    row: Row
    #: The axes of the tokens, outermost first. A backend is always given four: two own axes, then
    #: two shared ones.
    axes: tuple[Axis, ...]
    waves: Waves | None
    target: Target = Target.FRESH
    #: Any axes beyond those four. The kernel is launched once for each of their indices.
    outer: tuple[Axis, ...] = ()
    #: If not None, the address of this call's own rates, which replace those of `waves.cosines`.
    rates: Word = None
    switch: Switch | None = None
    #: For a hash grid, the words of each `Level` as a row of int64.
    hash_grid: np.ndarray | None = None

    @property
    def out_bytes(self) -> int:
        total: int = self.row.columns(self.variant) * self.variant.itemsize
        for axis in self.axes:
            total *= axis.size
        return total

    def twinned(self) -> Plan:
        """Returns a plan that computes one phase for each sine and its cosine.

        If the columns are not such twins, or if they are summed, the plan is returned as it is.
        """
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
        """Whether the columns of the source, of out and of a norm's weight are adjacent."""
        row, variant = self.row, self.variant
        return bool(
            (variant.combine.reduces or row.out_step == variant.itemsize)
            and (not self.reads_source or row.source_step == variant.itemsize)
            and (not variant.norm_weight or row.norm_weight_step == ITEMSIZE[variant.norm_weight])
        )

    @property
    def reads_source(self) -> bool:
        return self.variant.combine.reads_source or self.variant.copies

    @property
    def lengthwise(self) -> bool:
        """Whether tokens, rather than columns, are adjacent in memory in the source and in out.

        That is the layout of channels-first data, which has kernels of its own.
        """
        _, own, *_ = self.axes
        size, variant = self.variant.itemsize, self.variant
        if not variant.combine.is_columnwise or variant.ids or own.size == 1:
            return False
        return bool(own.step.out == size and (not self.reads_source or own.step.source == size))

    @property
    def boundaries(self) -> list[int]:
        """The columns of a row at which a kernel's vectors may have to start."""
        variant, row = self.variant, self.row
        runs = [(b.first, b.last) for b in self.waves.blocks] if self.waves else []
        columns = [first * variant.span for first, _ in runs]
        if variant.pairing == "halves":
            columns += [last - first for first, last in runs] or [row.width]
        return [row.encoded_from, row.width * variant.span, *columns]

    def __str__(self) -> str:
        """Shows the variant, the row and each axis on a line, omitting fields at their default."""
        records = (self.variant, self.row, *self.axes)
        return "\n".join(["plan:", *(f"    {_brief(each)}" for each in records)])


def _brief(record: object) -> str:
    if not isinstance(record, Variant | Row | Axis | Cursor):
        return repr(record)
    defaults = record._field_defaults
    shown = (
        f"{name}={_brief(value)}"
        for name, value in record._asdict().items()
        if name not in defaults or repr(value) != repr(defaults[name])  # `!=` would add a guard.
    )
    return f"{type(record).__name__}({', '.join(shown)})"


def flatten(record: tuple[object, ...]) -> Iterator[Word]:
    for field in record:
        if isinstance(field, tuple):
            yield from flatten(field)
        else:
            yield field


def unflatten(layout: type[_Record], word: Callable[[], object]) -> _Record:
    """Build nested named tuples, calling `word` once for each leaf in `flatten`'s order."""
    hints = get_type_hints(layout).values()
    return layout(*(word() if hint is Any else unflatten(hint, word) for hint in hints))


def offsets_in(layout: type[_Record]) -> _Record:
    """Returns a record whose every word holds its own offset in bytes from the record's start."""
    return unflatten(layout, itertools.count(0, 8).__next__)


def pack(record: tuple[object, ...]) -> bytes:
    words = list(flatten(record))
    return struct.pack(f"{len(words)}q", *words)
