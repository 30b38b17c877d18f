"""The real spherical harmonics, as polynomials in the coordinates of a direction.

The column of degree l and order m is a polynomial in z times one in x and y:

    along(z)[l, abs(m)] * around(x, y)[m]

The kernels and the portable backend both run this code, each with its own `Arithmetic`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Arithmetic(NamedTuple):
    #: This makes a constant of the coordinates' type.
    number: Callable[[float], Any] = float
    fma: Callable[[Any, Any, Any], Any] = lambda a, b, c: a * b + c


def indices(levels: int) -> Iterator[tuple[int, int]]:
    """Yields the degree and the order of each column."""
    return ((degree, m) for degree in range(levels) for m in range(-degree, degree + 1))


def around(how: Arithmetic, x: Any, y: Any, levels: int) -> dict[int, Any]:
    """Returns the real part of `(x + iy)**m` under m, and its imaginary part under -m."""
    found = {0: how.number(1), 1: x, -1: y}
    for m in range(1, levels - 1):
        found[m + 1] = how.fma(x, found[m], -(y * found[-m]))
        found[-m - 1] = how.fma(x, found[-m], y * found[m])
    return found


def along(how: Arithmetic, z: Any, levels: int) -> dict[tuple[int, int], Any]:
    """Returns the m-th derivative of each Legendre polynomial, with the column's sign and norm.

    They follow from the recurrence over the degree n, which is stable.
    """

    def rise(n: int, m: int) -> float:
        return math.sqrt((4 * n * n - 1) / (n * n - m * m))

    found, first = {}, 0.5 / math.sqrt(math.pi)
    for m in range(levels):
        found[m, m] = how.number(first)
        if m + 1 < levels:
            found[m + 1, m] = z * how.number(first * rise(m + 1, m))
        for n in range(m + 2, levels):
            earlier = found[n - 2, m] * how.number(-rise(n, m) / rise(n - 1, m))
            found[n, m] = how.fma(z * how.number(rise(n, m)), found[n - 1, m], earlier)
        first *= -math.sqrt((2 * m + 3) / (2 * m + 2) * (1 if m else 2))
    return found


def columns(how: Arithmetic, direction: Sequence[Any], levels: int) -> list[Any]:
    """Returns the `levels**2` columns. The first is a constant, and has no axes."""
    x, y, z = direction
    of_z, of_xy = along(how, z, levels), around(how, x, y, levels)
    return [of_z[n, abs(m)] * of_xy[m] if m else of_z[n, 0] for n, m in indices(levels)]
