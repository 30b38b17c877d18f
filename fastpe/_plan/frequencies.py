"""Computes frequencies in turns per position, to many more digits than float64 holds.

A float64 frequency is off by 1e-16 of itself, which position 2**40 would make 1e-4 of a radian. So
frequencies, also called rates, are computed as 80-digit decimals. For integer positions the kernels
get each as a 64-bit fraction of a turn, since whole turns do not change a sine:

    with precisely():
        rates = sinusoidal(10000.0, None, 4)  # 1 / (2 pi) and 0.01 / (2 pi)
        fraction(Decimal("1.25"))             # 2**62, which is a quarter of a turn
"""

from __future__ import annotations

import decimal
import functools
import math
from contextlib import AbstractContextManager
from decimal import Decimal

from .._call import scalings, values
from .._call.scalings import Config

_DIGITS = 80
_LARGEST = Decimal(10) ** 40  # A rate below this keeps 40 digits after the point.
_BITS = 160  # The fixed-point rates of dynamic NTK scaling have this many bits after the point.


def precisely() -> AbstractContextManager[decimal.Context]:
    """Returns the decimal context that the functions below need, whatever the caller's own is."""
    return decimal.localcontext(decimal.Context(_DIGITS, decimal.ROUND_HALF_EVEN, traps=[]))


@functools.cache
def turn() -> Decimal:
    """Returns 2 pi, the radians in one turn, computed by Machin's formula."""

    def arccot(n: int) -> Decimal:
        return sum((Decimal((-1) ** k) / ((2 * k + 1) * n ** (2 * k + 1)) for k in range(_DIGITS)),
                   Decimal(0))  # fmt: skip

    return 8 * (4 * arccot(5) - arccot(239))


def fraction(turns: Decimal) -> int:
    """Returns the fractional part of a number of turns, in units of 2**-64."""
    if not abs(turns) < _LARGEST:
        raise ValueError(
            f"the encoding has a frequency of {turns:.1e} turns per position, too high to reduce "
            "exactly: bring base, step or factor closer to 1"
        )
    return int((turns * 2**64).to_integral_value()) % 2**64


def _geometric_rates(base: Decimal, count: int, span: Decimal) -> list[Decimal]:
    """Returns the rates of base**(-k / span) radians, in turns, for each k below `count`."""
    rates = [1 / turn()][:count]
    ratio = base ** (-1 / span) if count > 1 else 1
    while len(rates) < count:
        rates.append(rates[-1] * ratio)
    return rates


def sinusoidal(base: float, shift: float | None, width: int) -> list[Decimal]:
    if shift is None:
        return _geometric_rates(Decimal(base), (width + 1) // 2, Decimal(width) / 2)
    return _geometric_rates(Decimal(base), width // 2, width // 2 - Decimal(shift))


@functools.lru_cache(maxsize=16)
def _first_rate_and_ratio(base: float, pairs: int) -> tuple[int, Decimal]:
    """Returns the first unscaled rate and the ratio between rates, both in units of 2**-_BITS."""
    with precisely():
        return int(2**_BITS / turn()), Decimal(base) ** (Decimal(-1) / pairs) * 2**_BITS


def _dynamic_ntk_rates(base: float, scaling: Config, pairs: int, length: int) -> list[int]:
    """Returns the rates of dynamic NTK scaling at a length, in units of 2**-_BITS turns.

    Decoding needs new rates for every token, so this must be fast. The ratio between the rates is
    the unscaled one times `stretch ** (-1 / (pairs - 1))`. Two of Newton's steps find that root in
    a twentieth of the time of a fractional power.
    """
    (rate, ratio), trained, n = (
        _first_rate_and_ratio(base, pairs),
        scaling[scalings.LONGEST],
        max(pairs - 1, 1),
    )
    with precisely():
        stretch = 1 + Decimal(scaling["factor"]) * (length - trained) / trained
        root = Decimal(float(stretch) ** (-1 / n))
        for _ in range(2):
            root += root * (1 - stretch * root**n) / n
        step = int(ratio * root)
    return [rate] + [rate := rate * step >> _BITS for _ in range(pairs - 1)]


def dynamic_fractions(base: float, scaling: Config, pairs: int, length: int) -> list[int]:
    """Returns the `fraction` of each dynamic NTK rate, at a length beyond the trained one."""
    half, rates = 1 << _BITS - 65, _dynamic_ntk_rates(base, scaling, pairs, length)
    return [(each + half >> _BITS - 64) & 2**64 - 1 for each in rates]


def radians(base: float, scaling: Config | None, width: int) -> list[float]:
    """Returns the rates of `rotary` as floats in radians, the unit of `Rotary.frequencies`."""
    values.check_width(width)
    with precisely():
        return [float(rate * turn()) for rate in rotary(base, scaling, width)]


def rotary(theta: float, scaling: Config | None, width: int) -> list[Decimal]:
    """Returns the rate of each pair of a rotation, in turns per position, after any scaling."""
    base, pairs, scaling = Decimal(theta), width // 2, scaling or {"rope_type": "default"}
    kind, factor = scaling["rope_type"], Decimal(scaling.get("factor", 1))
    if scalings.is_dynamic_and_extended(scaling):
        fixed_point = _dynamic_ntk_rates(theta, scaling, pairs, scaling["length"])
        return [Decimal(each) / 2**_BITS for each in fixed_point]
    if kind == "ntk_alpha" and pairs > 1:
        base *= Decimal(scaling["alpha"]) ** (Decimal(width) / (width - 2))
    rates = _geometric_rates(base, pairs, Decimal(pairs))
    if kind == "dynamic":
        return rates
    if kind == "longrope":
        factors = scaling["long_factor" if scalings.is_extended(scaling) else "short_factor"]
        return [rate / Decimal(each) for rate, each in zip(rates, factors, strict=True)]
    if kind == "proportional":
        rotated = int(scaling["partial_rotary_factor"] * width // 2)
        rates[rotated:] = [Decimal(0)] * (pairs - rotated)
    # For each rate, the share of it that is divided by the factor. The rest stays as it is.
    slowed: list[Decimal | int] = [1] * pairs
    if kind == "llama3":
        low, high = Decimal(scaling["low_freq_factor"]), Decimal(scaling["high_freq_factor"])
        length = scaling[scalings.ORIGINAL]
        slowed = [1 - _ramp(rate * length, low, high) for rate in rates]
    if kind == "yarn":
        low, high = _yarn_band(scaling, base, width)
        slowed = [_ramp(Decimal(k), low, high) for k in range(pairs)]
    return [rate * (1 - part + part / factor) for rate, part in zip(rates, slowed, strict=True)]


def _ramp(value: Decimal, low: Decimal, high: Decimal) -> Decimal:
    if low == high:
        return Decimal(value > low)
    return min(max((value - low) / (high - low), Decimal(0)), Decimal(1))


def _yarn_band(scaling: Config, base: Decimal, width: int) -> tuple[Decimal, Decimal]:
    """Returns the pair indices that make beta_fast and beta_slow turns over the original length."""
    length = scaling[scalings.ORIGINAL]
    low, high = (
        width * (length / (Decimal(scaling[key]) * turn())).ln() / (2 * base.ln())
        for key in ("beta_fast", "beta_slow")
    )
    if scaling["truncate"]:
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    return max(low, Decimal(0)), min(high, Decimal(width - 1))
