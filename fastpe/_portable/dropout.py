"""Dropout's mask in standard array operations. It is the one in the kernels' `parts/philox.py`.

Many devices have no unsigned or 64-bit integers, so each 32-bit word is an int32 that wraps.
"""

from __future__ import annotations

import math

from fastpe_kernels.coefficients import PHILOX_INCREMENTS, PHILOX_MULTIPLIERS, PHILOX_ROUNDS

from .._call.names import Array
from .._call.request import Shape
from . import phases
from .space import Space, cast


def _int32(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31


def _top(word: Array) -> Array:
    return word >> 16 & 0xFFFF


def _product(word: Array, multiplier: int) -> tuple[Array, Array]:
    """Return the high and the low word of an unsigned product, from products of 16-bit digits."""
    (upper, lower), high, low = divmod(multiplier, 2**16), _top(word), word & 0xFFFF
    first = high * lower + _top(low * lower)
    second = low * upper + (first & 0xFFFF)
    return high * upper + _top(first) + _top(second), word * _int32(multiplier)


def _key(space: Space, seed: Array) -> list[Array]:
    """Return the low and the high word of a 0-d seed, or of the two words of a JAX key."""
    if seed.shape:
        return [cast(seed[k], "int32") for k in (1, 0)]
    low, middle, high = phases.of_integers(seed[None]).map(space.put)
    return [middle << 16 | low, high]


def draws(space: Space, seed: Array, shape: Shape) -> Array:
    """Return the random number, from 0 to 2**16 - 1, of each element of a result."""
    size, keys = math.prod(shape), _key(space, seed)
    a = space.count((size + 7) // 8)
    b = c = d = a * 0
    for _ in range(PHILOX_ROUNDS):
        (high_a, low_a), (high_c, low_c) = map(_product, (a, c), PHILOX_MULTIPLIERS)
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
        keys = [each + _int32(step) for each, step in zip(keys, PHILOX_INCREMENTS, strict=True)]
    halves = space.xp.stack([a, b, c, d], axis=-1)[..., None] >> 16 * space.count(2) & 0xFFFF
    return space.xp.reshape(space.xp.reshape(halves, (-1,))[:size], shape)
