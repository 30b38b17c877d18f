"""Encodings in 60-digit arithmetic."""

import mpmath
import numpy as np


def sinusoidal(positions, width, encoding):
    """Straight from the documented formula, one value at a time."""
    shift = encoding.freq_shift
    count = (width + 1) // 2 if shift is None else width // 2
    table = np.zeros((len(positions), 2 * count + 1))
    with mpmath.workdps(60):
        for k in range(count):
            span = mpmath.mpf(width) / 2 if shift is None else count - mpmath.mpf(shift)
            frequency = mpmath.mpf(encoding.base) ** (-k / span) if k else 1
            columns = (k, count + k) if encoding.layout == "halves" else (2 * k, 2 * k + 1)
            for row, position in enumerate(positions):
                angle = (mpmath.mpf(position) + encoding.start) * frequency
                pair = [float(encoding.amplitude * f(angle)) for f in (mpmath.sin, mpmath.cos)]
                table[row, columns] = pair[::-1] if encoding.cos_first else pair
    return table[:, :width]
