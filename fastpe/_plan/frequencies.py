"""Frequencies in turns per position, to many more digits than float64 holds.

A float64 frequency is off by 1e-16 of itself, which position 2**40 would make 1e-4 of a radian.
"""

from __future__ import annotations

import decimal
import functools
import math
from contextlib import AbstractContextManager
from decimal import Decimal

from .._call.rope_config import Config
from ..encodings import Rotary, Sinusoidal

_DIGITS = 80
_LARGEST = Decimal(10) ** 40  # leaves 40 digits after the point


def precisely() -> AbstractContextManager[decimal.Context]:
    """The context that the functions below need, whatever the caller's own is."""
    return decimal.localcontext(decimal.Context(_DIGITS, decimal.ROUND_HALF_EVEN, traps=[]))


@functools.cache
def turn() -> Decimal:
    """2 pi, by Machin's formula."""

    def arccot(n: int) -> Decimal:
        return sum((Decimal((-1) ** k) / ((2 * k + 1) * n ** (2 * k + 1)) for k in range(_DIGITS)),
                   Decimal(0))  # fmt: skip

    return 8 * (4 * arccot(5) - arccot(239))


def fraction(turns: Decimal) -> int:
    """The part of a turn, in units of 2**-64."""
    if not abs(turns) < _LARGEST:
        raise ValueError(
            f"the encoding has a frequency of {turns:.1e} turns per position, too high to reduce "
            "exactly: bring base, step or factor closer to 1"
        )
    return int((turns * 2**64).to_integral_value()) % 2**64


def _ladder(base: Decimal, count: int, span: Decimal) -> list[Decimal]:
    """base**(-k / span) radians, for k below count."""
    rungs = [1 / turn()][:count]
    ratio = base ** (-1 / span) if count > 1 else 1
    while len(rungs) < count:
        rungs.append(rungs[-1] * ratio)
    return rungs


def sinusoidal(encoding: Sinusoidal, width: int) -> list[Decimal]:
    base, shift = Decimal(encoding.base), encoding.freq_shift
    if shift is None:
        return _ladder(base, (width + 1) // 2, Decimal(width) / 2)
    return _ladder(base, width // 2, width // 2 - Decimal(shift))


def rotary(encoding: Rotary, width: int) -> list[Decimal]:
    base, pairs = Decimal(encoding.base), width // 2
    scaling = encoding.scaling or {"rope_type": "linear", "factor": 1}
    kind, factor = scaling["rope_type"], Decimal(scaling["factor"])
    if kind == "dynamic" and pairs > 1:
        trained = scaling["max_position_embeddings"]
        stretch = 1 + factor * max(scaling["length"] - trained, 0) / trained
        base *= stretch ** (Decimal(width) / (width - 2))
    rates = _ladder(base, pairs, Decimal(pairs))
    if kind == "dynamic":
        return rates
    slowed: list[Decimal | int] = [1] * pairs  # how much of each frequency is divided by the factor
    if kind == "llama3":
        low, high = Decimal(scaling["low_freq_factor"]), Decimal(scaling["high_freq_factor"])
        length = scaling["original_max_position_embeddings"]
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
    """The pairs that make beta_fast and beta_slow turns over the original length."""
    length = scaling["original_max_position_embeddings"]
    low, high = (
        width * (length / (Decimal(scaling[key]) * turn())).ln() / (2 * base.ln())
        for key in ("beta_fast", "beta_slow")
    )
    if scaling["truncate"]:
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    return max(low, Decimal(0)), min(high, Decimal(width - 1))
