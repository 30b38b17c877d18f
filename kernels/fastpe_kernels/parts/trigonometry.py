"""Sines and cosines of a phase that is measured in turns.

cos(2 pi t) = sin(2 pi (1/4 - |t|)) for |t| <= 1/2, so one absolute value folds the whole turn onto
the range of one odd polynomial, with no quadrant to select and no sign to restore.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..coefficients import COSINE, SINE
from ..dsl.machine import Machine
from ..dsl.values import Value, copy_sign, fma
from .phases import Near


def polynomial(terms: Sequence[float], x: Value) -> Value:
    *lower, second, top = terms
    total = fma(x, top, second)
    for term in reversed(lower):
        total = fma(x, total, term)
    return total


def _sine(turns: Value) -> Value:
    """Returns the sine of a phase that lies within a quarter turn of 0."""
    return turns * polynomial(SINE[turns.dtype], turns * turns)


def sine(machine: Machine, near: Near) -> Value:
    turns = near.turns
    return machine.flip_signs(turns, near.flips) * polynomial(SINE["float32"], turns * turns)


def cosine(machine: Machine, near: Near) -> Value:
    return machine.flip_signs(polynomial(COSINE, near.turns * near.turns), near.flips)


def leading_bits(phase: Value, dtype: str) -> Value:
    """Returns as much of a 64-bit fixed-point phase as arithmetic in `dtype` can use."""
    return phase if dtype == "float64" else (phase >> 32).to("int32")


def quarter_turn(phase: Value) -> int:
    return 1 << (phase.width - 2)


def fixed_cosine(phase: Value) -> Value:
    """Returns the cosine of a fixed-point phase, whose integer type wraps at one turn.

    An int32 phase gives a float32 result, and an int64 phase a float64 one.
    """
    folded = quarter_turn(phase) - abs(phase)
    return _sine(folded.to(f"float{phase.width}") * 2.0**-phase.width)


def float64_waves(machine: Machine, turns: Value, count: int) -> list[Value]:
    """Returns the cosine of any number of turns, followed by its sine if `count` is 2.

    A phase that is not finite gives NaN.
    """
    near = turns - machine.nearest_integer(turns)
    folded = 0.25 - abs(near)
    return [_sine(folded), _sine(copy_sign(0.25 - abs(folded), near))][:count]
