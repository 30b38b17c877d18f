"""An encoding in a run of columns: what depends on the column, then on the token too."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..dsl.machine import Machine
from ..dsl.values import Value, fma, vector, where
from ..plan import ITEMSIZE, Parameters, Variant, Word
from .tokens import Token, number
from .trigonometry import fixed_cosine, leading_bits, real_cosine

_TURNS_PER_RADIAN = 1 / (2 * math.pi)


class Columns(NamedTuple):
    """What an encoding reads once per run of columns."""

    shifts: Word = None
    #: The real rates of each coordinate.
    rates: tuple[Value, ...] = ()
    #: The fixed-point rates of an integer position.
    fixed_rates: Word = None
    #: Byte offsets into the token's row of a table or of coordinates.
    places: Word = None


class Encoder:
    """Evaluates `lanes` columns of the variant's encoding at a time."""

    def __init__(self, machine: Machine, variant: Variant, lanes: int) -> None:
        self.machine, self.variant, self.lanes = machine, variant, lanes

    def columns(self, a: Parameters, column: Value) -> Columns:
        machine, variant, lanes, tables = self.machine, self.variant, self.lanes, a.tables
        if variant.encoding == "table":
            step = a.row.table_step if lanes == 1 else ITEMSIZE[str(variant.table)]
            return Columns(places=column * step)
        if variant.encoding == "integer":
            size = ITEMSIZE[variant.compute]
            return Columns(
                machine.load(tables.shifts + column * size, f"int{8 * size}", lanes),
                fixed_rates=machine.load(tables.rates + column * 8, "int64", lanes),
            )
        shifts = machine.load(tables.shifts + column * 8, "float64", lanes)
        coordinates = range(variant.coordinates)
        if variant.encoding == "real":
            count = a.row.width * (2 if variant.rotates else 1)
            starts = (tables.rates + (k * count + column) * 8 for k in coordinates)
            return Columns(shifts, tuple(machine.load(at, "float64", lanes) for at in starts))
        rows = machine.load(tables.rows + column * 4, "int32", lanes).to("int64")
        if variant.encoding == "select":
            rates = machine.load(tables.rates + column * 8, "float64", lanes)
            return Columns(shifts, (rates,), places=rows * a.row.coordinate_step)
        if variant.phase:
            shifts += self._turns(a.call.phase + rows * a.row.phase_step, variant.phase)
        starts = (rows * a.row.table_row_step + a.call.table + k * a.row.table_step
                  for k in coordinates)  # fmt: skip
        return Columns(shifts, tuple(self._turns(at, str(variant.table)) for at in starts))

    def _gather(self, addresses: Value, dtype: str) -> Value:
        return vector([self.machine.read(at, dtype, "float64") for at in addresses.each()])

    def _turns(self, addresses: Value, dtype: str) -> Value:
        return self._gather(addresses, dtype) * _TURNS_PER_RADIAN

    def fixed_phase(self, columns: Columns, position: Value) -> Value:
        # The product wraps modulo one turn, which is the range reduction.
        phase: Value = (
            leading_bits(columns.fixed_rates * position, self.variant.compute) + columns.shifts
        )
        return phase

    def value(self, a: Parameters, columns: Columns, token: Token) -> Value:
        machine, variant = self.machine, self.variant
        if variant.encoding == "table":
            address, dtype = token.row + columns.places, str(variant.table)
            return masked(token, machine.read(address, dtype, variant.compute, self.lanes))
        if variant.encoding == "integer":
            wave = fixed_cosine(self.fixed_phase(columns, token.position))
        else:
            phase, coordinates = columns.shifts, token.coordinates or ()
            if variant.encoding == "select":
                coordinates = (self._gather(columns.places + token.row, str(variant.positions)),)
            for coordinate, rates in zip(coordinates, columns.rates, strict=True):
                phase = fma(coordinate, rates, phase)
            wave = real_cosine(machine, phase, variant.compute)
        return masked(token, amplify(a, variant, wave))


def amplify(a: Parameters, variant: Variant, wave: Value) -> Value:
    return wave * number(a.row.amplitude, variant) if variant.amplified else wave


def masked(token: Token, value: Value) -> Value:
    return value if token.encoded is None else where(token.encoded, value, token.otherwise)


def encoding_columns(a: Parameters, variant: Variant, column: Value) -> tuple[Value, ...]:
    """The encoding's columns for one output column. A rotation's cosines come before its sines."""
    return (column, column + a.row.width) if variant.rotates else (column,)
