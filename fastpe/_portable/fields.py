"""Spherical harmonics, and NeRF's level weights and variance, in standard array operations."""

from __future__ import annotations

import math

import numpy as np

from fastpe_kernels.harmonics import Arithmetic, columns

from .._call.names import Array
from . import encoding
from .encoding import Tokens


def harmonics(tokens: Tokens) -> Array:
    space, dtype, how = tokens.space, tokens.compute, Arithmetic()
    if space.plain_angles and dtype == "float64":  # A tracer would make a bare float a float32.
        how = Arithmetic(lambda number: space.put(np.array(number, np.float64)))
    given = space.real(tokens.request.arrays.positions, dtype)
    direction = [given[..., axis] for axis in range(3)]
    first, *others = columns(how, direction, math.isqrt(int(tokens.problem.encoded)))
    # The last term lets the constant column have a gradient, which is 0, if it is the only one.
    constant = space.xp.ones_like(direction[0]) * first + given[..., :0].sum(-1)
    return space.xp.stack([constant, *others], -1)


def faded(tokens: Tokens) -> Array:
    """Return a sinusoidal or learned encoding, times any level weights and any variance's decay."""
    space, arrays, dtype = tokens.space, tokens.request.arrays, tokens.compute
    found = encoding.of(tokens)
    if arrays.level_weights is None and arrays.variance is None:
        return found
    waves = tokens.waves("select")
    if arrays.level_weights is not None:
        found = found * space.real(arrays.level_weights, dtype)[space.put(waves.levels)]
    if arrays.variance is not None:
        variance = space.real(arrays.variance, dtype)[..., space.put(waves.rows)]
        found = found * space.xp.exp(variance * space.real(waves.decays_in(dtype, math.e), dtype))
    return found
