"""Exact phases from 32-bit integer arithmetic.

A float32 angle, `position * rate`, loses its fraction of a turn at far positions, and many devices
have neither float64 nor int64. So a rate is held as a 64-bit fraction of a turn, as in the kernels.
Its product with a position wraps modulo one turn, and the top 32 bits of that are the phase. They
are assembled from products of 16-bit digits, in int32:

    rates = fractions(np.array([0.25]))  # A quarter turn per position is 2**62.
    phase = product(space, of_number(70_001), rates)  # 17,500.25 turns wrap to 2**30.
    cosine(phase)  # This is 0.

A real position is first cut exactly into such digits and a small rest, by `of_reals`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fastpe_kernels.coefficients import SINE

from .._call.names import Array
from .space import Space, cast, name_of

_HALF_WORD = 1 << 16


class Digits(NamedTuple):
    """The integer `low + 2**16 * middle + 2**32 * high`, whose digits are int32 arrays or ints.

    `plus` does not carry from one digit to the next. Call `carried` before using a sum.
    """

    low: Array
    middle: Array = 0
    high: Array = 0

    def map(self, change: Callable[[Array], Array]) -> Digits:
        """Apply `change` to the digits that are arrays, and leave plain ints as they are."""
        return Digits(*(change(each) if hasattr(each, "shape") else each for each in self))

    def plus(self, other: Digits) -> Digits:
        return Digits(*(a + b for a, b in zip(self, other, strict=True)))

    def carried(self) -> Digits:
        """Return the same number in its unique form, with `low` and `middle` in `range(2**16)`."""
        middle = self.middle + (self.low >> 16)
        return Digits(self.low & 0xFFFF, middle & 0xFFFF, self.high + (middle >> 16))


def of_number(n: int) -> Digits:
    return Digits(n % _HALF_WORD, n // _HALF_WORD % _HALF_WORD, n // _HALF_WORD**2)


def fit_one_digit(first: int, count: int) -> bool:
    """Return whether `count` positions from `first` on all fit in the low digit.

    It is False for symbolic numbers, since comparing them would tie a traced program to one
    outcome.
    """
    return isinstance(first, int) and isinstance(count, int) and 0 <= first <= _HALF_WORD - count


def of_integers(array: Array) -> Digits:
    """Split an integer array into digits.

    This runs in the array's own library, so an array on the host may be wider than the device
    allows.
    """
    dtype = name_of(array)
    array = cast(array, "int64" if dtype.endswith("64") else "int32")
    high = array >> 32 if dtype.endswith("64") else (array >> 31) * int(dtype != "uint32")
    return Digits(*(cast(each, "int32") for each in (array & 0xFFFF, array >> 16 & 0xFFFF, high)))


def of_reals(array: Array, levels: int) -> tuple[list[Digits], Array]:
    """Cut real positions exactly into integer parts and a rest.

    The list has the whole part, and then `levels` parts that each hold 16 more bits of the
    fraction. The rest is float32, in units of the last part, from -1/2 to 1/2. It carries the
    gradient, and any NaN.
    """
    rest, digits = cast(array, "float64" if name_of(array) == "float64" else "float32"), []
    for unit in (2.0**32, 2.0**16, 1.0):
        digits.append((rest / unit).round())
        rest = rest - digits[-1] * unit
    for _ in range(levels):
        digits.append((rest := rest * 2.0**16).round())
        rest = rest - digits[-1]
    high, middle, low, *finer = (cast(each, "int32") for each in digits)
    return [Digits(low, middle, high), *map(Digits, finer)], cast(rest, "float32")


def levels_for(rates: np.ndarray) -> int:
    """Return how many levels `of_reals` needs to leave a rest of under a tenth of a turn."""
    return max(0, math.ceil(math.log2(max(float(abs(rates).max()), 0.1) * 5) / 16))


def fractions(turns: np.ndarray, level: int = 0) -> np.ndarray:
    """Convert float64 turns, divided by `2**(16 * level)`, to uint64 fractions of a turn."""
    scaled = (Fraction(each) * Fraction(2) ** (64 - 16 * level) for each in turns.tolist())
    return np.array([round(each) % 2**64 for each in scaled], np.uint64)


def top_word(fixed: np.ndarray) -> np.ndarray:
    """Return the top 32 bits of each uint64, as int32."""
    return (fixed >> np.uint64(32)).astype(np.uint32).view(np.int32)


def product(space: Space, position: Digits, rates: np.ndarray) -> Array:
    """Return `position * rates` modulo one turn, as int32 fractions of a turn.

    The lowest partial products are dropped, which is an error of under 2**-29 of a turn.
    """
    lower = rates.astype(np.uint32)
    upper, third = (space.put(each.view(np.int32)) for each in (top_word(rates), lower >> 16))
    low, middle, high = position
    carry = (low >> 1) * third >> 15
    if all(isinstance(each, int) and each == 0 for each in (middle, high)):
        return low * upper + carry
    bottom, fourth = (space.put(each.view(np.int32)) for each in (lower, (lower & 0xFFFF) >> 1))
    whole = (middle << 16 | low) * upper + high * bottom + middle * third
    return whole + (middle * fourth >> 15) + carry


def _horner(terms: Sequence[float], square: Array) -> Array:
    total = terms[-1]
    for term in terms[-2::-1]:
        total = square * total + term
    return total


def cosine(phase: Array) -> Array:
    """Return the cosine of a phase that is an int32 or an int64, and wraps at one turn.

    This is the same formula as `fixed_cosine` in the kernels' `parts/trigonometry.py`.
    """
    bits = 8 * phase.dtype.itemsize
    dtype = f"float{bits}"
    turns = cast(2 ** (bits - 2) - abs(phase), dtype) * 2.0**-bits
    return turns * _horner(SINE[dtype], turns * turns)


def cosine_with_rest(space: Space, phase: Array, rest: Array) -> Array:
    """Return the cosine of an int32 phase plus `rest`, a small float32 angle in turns.

    The result can be differentiated with respect to `rest`.
    """
    units = (rest * 2.0**32).round()
    phase, rest = phase + cast(units, "int32"), rest - units * 2.0**-32
    folded = cast(2**30 - abs(phase), "float32") * 2.0**-32
    return space.xp.sin((folded + space.xp.where(phase < 0, rest, -rest)) * math.tau)
