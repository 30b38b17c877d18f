"""The error of float32 encodings, as positions grow."""

from __future__ import annotations

import numpy as np

from ..additive import encode
from ..encodings import Sinusoidal
from ._pairs import exponent_divisor, has_lone_column, pair_columns

#: Errors are measured against fastpe's float64 result. Up to this length, that is accurate to 1e-9,
#: a sixtieth of float32's rounding error.
MAX_LENGTH = 2**32
_POINTS = 96
_WINDOW = 16


def usual_table(positions: np.ndarray, dim: int, encoding: Sinusoidal) -> np.ndarray:
    """Returns `sin(position * exp(k * -log(base) / n))` and its cosine, computed all in float32."""
    whole = dim + has_lone_column(encoding, dim)
    slope = np.float32(-np.log(encoding.base) / exponent_divisor(encoding, dim))
    frequencies = np.exp(np.arange(whole // 2, dtype=np.float32) * slope)
    angles = (positions + encoding.start).astype(np.float32)[..., None] * frequencies
    sines, cosines = pair_columns(encoding, whole)
    table = np.zeros((*positions.shape, whole), np.float32)
    table[..., sines], table[..., cosines] = np.sin(angles), np.cos(angles)
    return np.float32(encoding.amplitude) * table[..., :dim]


def errors(length: int, dim: int, encoding: Sinusoidal) -> tuple[np.ndarray, ...]:
    """Returns sample positions, the usual table's error at each, and fastpe's error at each.

    Each error is the largest in the 16 rows that end at that position.
    """
    ends = np.unique(np.geomspace(1, length - 1, _POINTS).round().astype(np.int64))
    positions = np.maximum(ends[:, None] - np.arange(_WINDOW), 0)
    exact = encode(positions, dim, encoding, dtype="float64")
    tables = usual_table(positions, dim, encoding), encode(positions, dim, encoding)
    return ends, *(np.abs(table - exact).max(axis=(1, 2)) for table in tables)
