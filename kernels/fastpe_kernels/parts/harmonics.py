"""Evaluates the spherical harmonics in a kernel, with a direction in each lane."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..dsl.values import Value, constant, fma, vector
from ..harmonics import Arithmetic, columns
from ..plan import Variant


def harmonics(variant: Variant, direction: Sequence[Value]) -> list[Value]:
    how = Arithmetic(lambda number: constant(number, variant.compute), fma)
    first, *others = columns(how, direction, math.isqrt(variant.features))
    return [vector([first] * direction[0].lanes), *others]
