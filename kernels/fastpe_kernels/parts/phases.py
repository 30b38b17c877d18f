"""Phases reduced to within a quarter turn of 0, for results in float32 and narrower types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..dsl.machine import Machine
from ..dsl.values import Value, branch, constant, fma

#: A float64 sum that starts from this has its fraction of half a turn in its low word.
BIAS = 1.5 * 2**19
_BIAS_EXPONENT = 1023 + 19
_ROUNDER = 1.5 * 2**52  # adding it leaves no bit below 1
_UNIT = 2.0**-33


class Near(NamedTuple):
    """Half a turn only negates a sine or a cosine, so a phase is kept as these two."""

    #: float32, from -1/4 to 1/4. NaN where the phase was not finite.
    turns: Value
    #: int32, negative where an odd number of half turns was taken off.
    flips: Value


class Sum(NamedTuple):
    """A phase in the making."""

    #: int32, which wraps at one turn.
    fixed: Value
    #: float32 turns, too few to need more bits.
    rest: Value


def from_fixed(phase: Value) -> Near:
    """For an int32 that wraps at one turn."""
    return Near((phase << 1).to("float32") * _UNIT, phase + 2**30)


def _words(turns: Value) -> list[Value]:
    words = turns.view("int32")
    return [words.pick(range(half, words.lanes, 2)) for half in (0, 1)]


def from_biased(machine: Machine, sums: Sequence[Value]) -> list[Near]:
    """For float64 turns plus `BIAS`. It converts no float64, which is slow on every GPU."""

    def near(turns: Value) -> Near:
        low, high = _words(turns)
        return Near(low.to("float32") * _UNIT, (high << 31) + low)

    def far(turns: Value) -> Near:
        """The same bits as `near`, wherever that is right."""
        fraction = turns - ((turns + _ROUNDER) - _ROUNDER)
        found = near(fraction + BIAS)
        return found._replace(turns=fma(fraction.to("float32"), 0, found.turns))  # keeps a NaN

    strays = constant(0, "int32")
    for each in sums:
        strays |= _words(each)[1] ^ _BIAS_EXPONENT << 20
    found = branch(
        machine.any_bits(strays, -(1 << 20)),
        lambda: [value for each in sums for value in far(each)],
        lambda: [value for each in sums for value in near(each)],
    )
    return list(map(Near, found[::2], found[1::2]))


def split(rate: Value) -> tuple[Value, Value]:
    """Two float32 that add up to the first 48 bits of a float64."""
    high = rate.to("float32")
    return high, (rate - high.to("float64")).to("float32")


def _fixed(machine: Machine, turns: Value) -> Value:
    return machine.to_int32((turns - machine.nearest_integer(turns)) * 2.0**32)


def start_sum(machine: Machine, turns: Value) -> Sum:
    high, low = split(turns)
    return Sum(_fixed(machine, high), low)


def from_products(
    machine: Machine, start: Sum, coordinates: Sequence[Value], rates: Sequence[Sequence[Value]]
) -> Near:
    """`start` plus float32 coordinates times `split` rates, with no float64."""
    fixed, rest = start
    for coordinate, (high, low) in zip(coordinates, rates, strict=True):
        product = fma(coordinate, high, 0)  # a plain product might be fused into its uses
        fixed += _fixed(machine, product)
        rest += fma(coordinate, low, fma(coordinate, high, -product))
    found = from_fixed(fixed + _fixed(machine, rest))
    return found._replace(turns=fma(rest, 0, found.turns))  # keeps a NaN
