"""Powers of two, by which a variance fades NeRF's columns."""

from __future__ import annotations

from ..coefficients import POWER_OF_TWO
from ..dsl.values import Value, where
from .trigonometry import polynomial

#: For each dtype, its exponent's bias and the bits of its mantissa.
_FORMATS = {"float32": (127, 23), "float64": (1023, 52)}


def power_of_two(x: Value) -> Value:
    """Returns `2**x`, or 0 if that is below about the square root of the least normal number.

    A smaller factor could make a subnormal result, which slows some processors a hundredfold.
    """
    bias, bits = _FORMATS[x.dtype]
    least, most = -(bias + 1) // 2, bias + 1
    x = where(x < least, least, x)
    x = where(x > most, most, x)
    # This sum rounds x to an integer, and has `integer - least` in its lowest bits. As an exponent,
    # that is 0 for the least x, and otherwise too small by a power of two that the terms make up.
    rounder = 1.5 * 2**bits - least
    rounded, terms = x + rounder, [each * 2.0 ** (bias + least) for each in POWER_OF_TWO[x.dtype]]
    power = (rounded.view(f"int{x.width}") << bits).view(x.dtype)
    return polynomial(terms, x - (rounded - rounder)) * power
