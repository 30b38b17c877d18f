"""Where a `Sinusoidal` keeps the sine and the cosine of each frequency."""

from __future__ import annotations

import numpy as np

from ..encodings import Sinusoidal


def has_lone_column(encoding: Sinusoidal, dim: int) -> bool:
    """Whether the last frequency has lost one of its two columns to an odd width."""
    return dim % 2 == 1 and encoding.freq_shift is None


def pair_columns(encoding: Sinusoidal, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sine columns and the cosine columns of the whole pairs, fastest pair first."""
    k = np.arange(dim // 2)
    if encoding.layout == "halves":
        first, second = k, k + dim // 2 + has_lone_column(encoding, dim)
    else:
        first, second = 2 * k, 2 * k + 1
    return (second, first) if encoding.cos_first else (first, second)


def exponent_divisor(encoding: Sinusoidal, dim: int) -> float:
    """Returns the n for which frequency k is `base**(-k/n)`."""
    if encoding.freq_shift is None:
        return dim / 2
    return dim // 2 - encoding.freq_shift if dim // 2 > 1 else 1.0
