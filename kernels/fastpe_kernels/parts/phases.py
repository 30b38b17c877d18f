"""Reduces phases to within a quarter turn of 0, for results in float32 and narrower types.

A phase may be millions of turns, of which float32 would keep no fraction, and the polynomials hold
only near 0. So the phase is formed with more bits, and whole half turns are taken off before it is
rounded to float32. For example, 1000.6 turns is 2001 half turns and 0.1 more. It becomes a `Near`
with `turns` of 0.1 and negative `flips`, and its sine is -sin(2 pi * 0.1).

There is a function for each way of forming the phase: `from_fixed` for integer positions,
`from_biased` for a float64 sum, and `from_products` for GPUs whose float64 is slow.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..dsl.machine import Machine
from ..dsl.values import Value, branch, constant, fma

#: A float64 sum that starts from this has a last bit of 2**-33 turns, so that its low 32 bits hold
#: the fraction of half a turn. That is true while the sum stays within 2**18 of it.
BIAS = 1.5 * 2**19
_BIAS_EXPONENT = 1023 + 19
_ROUNDER = 1.5 * 2**52  # Adding this to a float64 rounds it to an integer.
_UNIT = 2.0**-33


class Near(NamedTuple):
    """A reduced phase. Half a turn only negates a sine or a cosine, so only the parity is kept."""

    #: The remainder as a float32 from -1/4 to 1/4, or NaN where the phase was not finite.
    turns: Value
    #: An int32 that is negative where an odd number of half turns was taken off.
    flips: Value


class Sum(NamedTuple):
    """A phase that is being summed without float64. Its value is `fixed` plus `rest`."""

    #: The larger part, as an int32 that wraps at one turn.
    fixed: Value
    #: The rounding errors, in turns. They are small enough for float32 to hold them.
    rest: Value


def from_fixed(phase: Value) -> Near:
    """Reduces a fixed-point phase: an int32 that wraps at one turn."""
    return Near((phase << 1).to("float32") * _UNIT, phase + 2**30)


def _words(turns: Value) -> list[Value]:
    """Returns the low and the high 32 bits of each float64."""
    words = turns.view("int32")
    return [words.pick(range(half, words.lanes, 2)) for half in (0, 1)]


def from_biased(machine: Machine, sums: Sequence[Value]) -> list[Near]:
    """Reduces float64 phases to which `BIAS` has been added.

    The usual path reads their bits and converts no float64, which is slow on every GPU. If any
    phase is large enough to have changed its sum's exponent, all of them take a longer path.
    """

    def near(turns: Value) -> Near:
        low, high = _words(turns)
        return Near(low.to("float32") * _UNIT, (high << 31) + low)

    def far(turns: Value) -> Near:
        """Reduces a phase of any size, giving the same bits as `near` wherever that is right."""
        fraction = turns - ((turns + _ROUNDER) - _ROUNDER)
        found = near(fraction + BIAS)
        # Adding 0 times the fraction restores a NaN, which reading the bits has lost.
        return found._replace(turns=fma(fraction.to("float32"), 0, found.turns))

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
    """Returns two float32 that add up to the first 48 bits of a float64."""
    high = rate.to("float32")
    return high, (rate - high.to("float64")).to("float32")


def _fixed(machine: Machine, turns: Value) -> Value:
    """Returns the fraction of a float32 phase as an int32 that wraps at one turn."""
    return machine.to_int32((turns - machine.nearest_integer(turns)) * 2.0**32)


def start_sum(machine: Machine, turns: Value) -> Sum:
    high, low = split(turns)
    return Sum(_fixed(machine, high), low)


def from_products(
    machine: Machine, start: Sum, coordinates: Sequence[Value], rates: Sequence[Sequence[Value]]
) -> Near:
    """Reduces `start` plus the float32 coordinates times their `split` rates, with no float64."""
    fixed, rest = start
    for coordinate, (high, low) in zip(coordinates, rates, strict=True):
        # The compiler might fuse a plain product into its uses, which must all see it rounded.
        product = fma(coordinate, high, 0)
        fixed += _fixed(machine, product)
        rest += fma(coordinate, low, fma(coordinate, high, -product))
    found = from_fixed(fixed + _fixed(machine, rest))
    # Adding 0 times the rest restores a NaN, which the conversion to int32 has lost.
    return found._replace(turns=fma(rest, 0, found.turns))
