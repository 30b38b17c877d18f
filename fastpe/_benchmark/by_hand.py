"""How people write the commonest operations by hand, with their tables ready-made.

Each function takes an array library, a function that puts a float64 table into that library, and
the arguments of the operation. It returns a formula and the arrays to call it with.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import numpy as np

from .. import reference
from .._call.names import Array

Formula = tuple[Callable[..., Array], *tuple[Array, ...]]
Put = Callable[[np.ndarray], Array]


def _add(xp: ModuleType, put: Put, x: Array, out: Array) -> Formula:
    return lambda x, pe: xp.add(x, pe, out=out), x, put(reference.encode(*x.shape[-2:]))


def _embed(xp: ModuleType, put: Put, ids: Array, weight: Array, out: Array) -> Formula:
    pe = put(reference.encode(ids.shape[-1], weight.shape[-1]))
    return lambda ids, weight, pe: xp.add(weight[ids], pe, out=out), ids, weight, pe


def _rotary(xp: ModuleType, put: Put, x: Array, out: Array) -> Formula:
    def rotate(x: Array, cos: Array, sin: Array) -> Array:
        swapped = xp.concatenate([-x[..., half:], x[..., :half]], -1)
        return xp.add(x * cos, swapped * sin, out=out)

    pe, half = reference.encode(*x.shape[-2:]), x.shape[-1] // 2
    return rotate, x, put(np.tile(pe[:, 1::2], 2)), put(np.tile(pe[:, ::2], 2))


def _gaussian(xp: ModuleType, put: Put, points: Array, weights: Array, out: Array) -> Formula:
    def features(points: Array, weights: Array) -> Array:
        angles = points @ weights.T
        return xp.concatenate([xp.cos(angles), xp.sin(angles)], -1, out=out)

    return features, points, weights


#: These are by the names of the rows of `CASES`.
FORMULAS: dict[str, Callable[..., Formula]] = {
    "add": _add,
    "embed": _embed,
    "rotary": _rotary,
    "gaussian": _gaussian,
}
