"""The columns of each kind of encoding, all in the one form that the kernels compute.

Encodings differ in their frequencies, in the order of their columns and in how they are cropped. So
that one kernel serves them all, every column is written as `cos(2 pi * (position * rate + shift))`,
with the rate and the shift in turns. A sine is a cosine shifted back by a quarter turn, and a
column of zeros is a sine of rate 0. `Sinusoidal()` at width 4 becomes:

    column  sin(p)      cos(p)      sin(p / 100)   cos(p / 100)
    rate    1 / (2 pi)  1 / (2 pi)  0.01 / (2 pi)  0.01 / (2 pi)
    shift   -1/4        0           -1/4           0
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

#: The shifts of the two functions, in quarter turns.
COSINE, SINE = 0, -1
#: For each NeRF convention, the order of its columns and the rate at level 0, in turns per unit.
#: The order nests the axis (a), the level (k) and the trigonometric function (t), outermost first.
_NERF_CONVENTIONS = {
    "paper": ("akt", 0.5),
    "nerf-code": ("kta", 1 / math.tau),
    "shap-e": ("tka", 1 / math.tau),
    "nerfstudio": ("tak", 1.0),
    "mip-nerf": ("tka", 1 / math.tau),
}


class Column(NamedTuple):
    rate: Any  # A Decimal or a float, in turns per unit of the coordinate.
    quarters: int  # The shift that makes the column a sine or a cosine, in quarter turns.
    coordinate: int = 0
    start: Decimal = Decimal(0)  # A further shift, in turns, from a grid's first position.
    level: int = 0  # Which of NeRF's levels it belongs to.


ZERO = Column(Decimal(0), SINE)


def arranged(
    rates: Sequence[Any], coordinates: Sequence[int], layout: str, cos_first: bool
) -> list[Column]:
    """Returns a sine and a cosine column for each rate, which reads the coordinate beside it."""
    functions = (COSINE, SINE) if cos_first else (SINE, COSINE)
    pairs = list(zip(rates, coordinates, strict=True))
    if layout == "halves":
        return [Column(rate, function, k) for function in functions for rate, k in pairs]
    return [Column(rate, function, k) for rate, k in pairs for function in functions]


def nerf(levels: Sequence[float], convention: str, coordinates: int) -> list[Column]:
    order, rate = _NERF_CONVENTIONS[convention]
    values = {"a": range(coordinates), "k": range(len(levels)), "t": (SINE, COSINE)}
    picks = (
        dict(zip(order, p, strict=True)) for p in itertools.product(*(values[k] for k in order))
    )
    return [Column(rate * 2.0 ** levels[p["k"]], p["t"], p["a"], level=p["k"]) for p in picks]
