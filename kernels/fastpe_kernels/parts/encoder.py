"""Computes a token's encoding in a run of columns, for every kind of encoding.

The work is in two steps, so that a kernel can load what depends only on the columns, such as their
frequencies, once for many tokens:

    columns = encoder.columns(a, column)
    first, second = encoder.values(a, columns, first_token, second_token)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..dsl.machine import Machine
from ..dsl.values import Value, constant, fma, unzipped, vector, where
from ..plan import ITEMSIZE, KernelArguments, Variant, Word
from . import phases
from .exponential import power_of_two
from .tokens import Token, number
from .trigonometry import cosine, fixed_cosine, float64_waves, leading_bits, quarter_turn, sine

_TURNS_PER_RADIAN = 1 / (2 * math.pi)


class Columns(NamedTuple):
    """What an encoding reads once per run of columns."""

    #: Each column's phase at position 0, in the form that `phases.py` takes.
    shifts: Word = None
    #: The real rates of each coordinate. With `Variant.split`, each is a pair of float32 vectors.
    rates: tuple[Word, ...] = ()
    #: The fixed-point rates of an integer position.
    fixed_rates: Word = None
    #: Each column's byte offset into the token's row of coordinates. If the encoding is read from a
    #: table, this is instead the index of the run's first column.
    places: Word = None
    #: Which of several integer coordinates each column takes.
    axes: Word = None
    #: Each column's level weight.
    gains: Word = None
    #: With a variance, each column's `Waves.decays`, and the coordinate whose variance it takes.
    decays: Word = None
    decay_axes: Word = None


class Encoder:
    """Evaluates `lanes` columns of the variant's encoding at a time, each with its twin if any."""

    def __init__(self, machine: Machine, variant: Variant, lanes: int) -> None:
        self.machine, self.variant, self.lanes = machine, variant, lanes

    def columns(self, a: KernelArguments, column: Value) -> Columns:
        """Loads what the encoding needs of the run of columns that starts at `column`."""
        if self.variant.encoding == "none":
            return Columns()
        found, variant = self._columns(a, column), self.variant
        found = found._replace(**self._fading(a, column))
        if variant.reads_rows or variant.encoding == "integer" or variant.compute == "float64":
            return found
        # A cosine with no twin is computed as the sine of a phase that is a quarter turn ahead.
        ahead = 0 if variant.twins else 0.25
        if not variant.split:
            return found._replace(shifts=found.shifts + (phases.BIAS + ahead))
        start = phases.start_sum(self.machine, found.shifts + ahead)
        return found._replace(shifts=start, rates=tuple(map(phases.split, found.rates)))

    def _fading(self, a: KernelArguments, column: Value) -> dict[str, Any]:
        """Loads the fields of `Columns` that level weights and a variance need."""
        machine, variant, lanes, tables = self.machine, self.variant, self.lanes, a.tables
        found, compute = {}, variant.compute
        if variant.level_weights:
            levels = machine.load(tables.levels + column * 4, "int32", lanes).to("int64")
            places = levels * a.row.level_weights_step + a.addresses.level_weights
            found["gains"] = self._gather(places, variant.level_weights, compute)
        if variant.variance:
            decays = tables.decays + column * ITEMSIZE[compute]
            found["decays"] = machine.load(decays, compute, lanes)
            found["decay_axes"] = machine.load(tables.rows + column * 4, "int32", lanes)
        return found

    def _faded(
        self, a: KernelArguments, columns: Columns, token: Token, waves: list[Value]
    ) -> list[Value]:
        """Multiplies a token's waves by their level weights, and by their variances' decay."""
        variant, factor = self.variant, columns.gains
        if variant.variance:
            if variant.encoding == "real":
                variance = by_axis(columns.decay_axes, token.variance)
            else:
                places = columns.decay_axes.to("int64") * a.row.variance_step + token.variance
                variance = self._gather(places, variant.variance, variant.compute)
            decay = power_of_two(columns.decays * variance)
            factor = decay if factor is None else decay * factor
        return waves if factor is None else [wave * factor for wave in waves]

    def _columns(self, a: KernelArguments, column: Value) -> Columns:
        machine, variant, lanes, tables = self.machine, self.variant, self.lanes, a.tables
        if variant.reads_rows:
            return Columns(places=column)
        if variant.encoding == "integer":
            size = ITEMSIZE[variant.compute]
            return Columns(
                machine.load(tables.shifts + column * size, f"int{8 * size}", lanes),
                fixed_rates=machine.load(tables.rates + column * 8, "int64", lanes),
                axes=self.axes(a, column),
            )
        shifts = machine.load(tables.shifts + column * 8, "float64", lanes)
        coordinates = range(variant.coordinates)
        if variant.encoding == "real":
            starts = (tables.rates + (k * a.row.width + column) * 8 for k in coordinates)
            return Columns(shifts, tuple(machine.load(at, "float64", lanes) for at in starts))
        if variant.encoding == "adjacent":
            rates = machine.load(tables.rates + column * 8, "float64", lanes)
            return Columns(shifts, (rates,), places=column * 8)
        rows = machine.load(tables.rows + column * 4, "int32", lanes).to("int64")
        if variant.encoding == "select":
            rates = machine.load(tables.rates + column * 8, "float64", lanes)
            return Columns(shifts, (rates,), places=rows * a.row.coordinate_step)
        if variant.phase:
            shifts += self._turns(a.addresses.phase + rows * a.row.phase_step, variant.phase)
        first = rows * a.row.weights_row_step + a.addresses.fourier_weights
        starts = (first + k * a.row.weights_step for k in coordinates)
        dtype = str(variant.fourier_weights)
        return Columns(shifts, tuple(self._turns(at, dtype) for at in starts))

    def axes(self, a: KernelArguments, column: Value) -> Value | None:
        """Loads which integer coordinate each column takes, or returns None if there is one."""
        if self.variant.coordinates == 1:
            return None
        return self.machine.load(a.tables.axes + column * 4, "int32", self.lanes)

    def _gather(self, addresses: Value, dtype: str, to: str = "float64") -> Value:
        return vector([self.machine.read(at, dtype, to) for at in addresses.each()])

    def _turns(self, addresses: Value, dtype: str) -> Value:
        """Reads an angle in radians from each lane's address, and returns them in turns."""
        return self._gather(addresses, dtype) * _TURNS_PER_RADIAN

    def fixed_phase(self, columns: Columns, coordinates: Sequence[Value]) -> Value:
        position = by_axis(columns.axes, coordinates)
        # The product wraps modulo one turn, which is the range reduction.
        phase: Value = (
            leading_bits(columns.fixed_rates * position, self.variant.compute) + columns.shifts
        )
        return phase

    def _turns_at(self, columns: Columns, token: Token) -> Value:
        """Returns the float64 phase of each column, in turns, at a token's real coordinates."""
        variant, coordinates = self.variant, token.coordinates
        if variant.encoding == "select":
            coordinates = (self._gather(columns.places + token.row, str(variant.positions)),)
        elif variant.encoding == "adjacent":
            coordinates = (
                self.machine.load_each(token.row + columns.places, "float64", self.lanes),
            )
        turns: Value = columns.shifts
        for coordinate, rates in zip(coordinates, columns.rates, strict=True):
            turns = fma(coordinate, rates, turns)
        return turns

    def _near(self, columns: Columns, tokens: Sequence[Token]) -> list[phases.Near]:
        machine = self.machine
        if self.variant.encoding == "integer":
            return [phases.from_fixed(self.fixed_phase(columns, t.coordinates)) for t in tokens]
        if self.variant.split:
            start, rates = columns.shifts, columns.rates
            return [phases.from_products(machine, start, t.coordinates, rates) for t in tokens]
        return phases.from_biased(machine, [self._turns_at(columns, each) for each in tokens])

    def _waves(self, columns: Columns, tokens: Sequence[Token]) -> list[list[Value]]:
        """Returns each token's cosine, followed by its sine if the columns are twins."""
        machine, variant = self.machine, self.variant
        count = 2 if variant.twins else 1
        if variant.compute == "float32" and (variant.twins or variant.encoding != "integer"):
            functions = (cosine, sine)[-count:]
            return [[f(machine, near) for f in functions] for near in self._near(columns, tokens)]
        if variant.encoding != "integer":
            return [float64_waves(machine, self._turns_at(columns, t), count) for t in tokens]
        fixed = (self.fixed_phase(columns, token.coordinates) for token in tokens)
        return [[fixed_cosine(p - k * quarter_turn(p)) for k in range(count)] for p in fixed]

    def _read(self, row: Value, dtype: str, step: Value, first: Value, count: int) -> Value:
        """Reads `count` columns of a table's row."""
        machine, stride = self.machine, self.variant.table_stride
        apart = stride * ITEMSIZE[dtype] or step
        if stride == 1 and self.lanes > 1:
            stored = machine.fetch(row + first * apart, dtype, count)
        else:
            stored = machine.fetch_spaced(row + first * apart, apart, dtype, count)
        return machine.widen(stored, dtype, self.variant.compute)

    def _rows(self, a: KernelArguments, column: Value, token: Token) -> list[Value]:
        """Reads a token's encoding from the table, followed by its sines for a rotation."""
        variant = self.variant

        def read(row: Value, dtype: str, step: Value) -> list[Value]:
            """Returns one vector, or one for each channel of a pair."""
            if not variant.per_channel:
                return [self._read(row, dtype, step, column, self.lanes)]
            if variant.pairing == "pairs":
                return list(unzipped(self._read(row, dtype, step, 2 * column, 2 * self.lanes)))
            # Each earlier pair has two columns, and `column` counts only one of them.
            starts = token.block[:2] if token.block else (0, a.row.width)
            return [self._read(row, dtype, step, column + each, self.lanes) for each in starts]

        found = read(token.row, str(variant.table), a.row.table_step)
        if variant.rotates:
            sines = read(token.second_row, str(variant.sines), a.row.sines_step)
            sign = number(a.row.scale, variant)
            # The gradient takes the transpose, in which the two channels exchange their sines.
            found += [
                where(sign < 0, *each) * sign for each in zip(sines[::-1], sines, strict=True)
            ]
        return [masked(token, amplify(a, variant, each)) for each in found]

    def values(self, a: KernelArguments, columns: Columns, *tokens: Token) -> list[list[Value]]:
        """Returns each token's encoding: one vector, or two in the order of their columns.

        There are two for twins, and for the cosines and sines of a rotation. If each channel of a
        pair has its own, there are four: both cosines, and then both sines.
        """
        variant = self.variant
        if variant.encoding == "none":  # Adding -0 changes no number, so the compiler removes it.
            return [[vector([constant(-0.0, variant.compute)] * self.lanes)]] * len(tokens)
        if variant.reads_rows:
            return [self._rows(a, columns.places, token) for token in tokens]
        order = -1 if variant.twins and variant.twins.sine_first else 1
        return [
            [
                masked(token, amplify(a, variant, wave))
                for wave in self._faded(a, columns, token, waves[::order])
            ]
            for token, waves in zip(tokens, self._waves(columns, tokens), strict=True)
        ]


def by_axis(axes: Word, choices: Sequence[Value]) -> Value:
    """Returns a vector whose lane k is taken from `choices[axes[k]]`."""
    chosen, *others = choices
    for axis, other in enumerate(others, 1):
        chosen = where(axes.equals(axis), other, chosen)
    return chosen


def amplify(a: KernelArguments, variant: Variant, wave: Value) -> Value:
    return wave * number(a.row.amplitude, variant) if variant.amplified else wave


def masked(token: Token, value: Value) -> Value:
    return value if token.encoded is None else where(token.encoded, value, token.otherwise)
