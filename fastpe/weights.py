"""Weight matrices for `fourier_features`. Each is float64, of shape `(ceil(dim / 2), in_dim)`."""

from __future__ import annotations

import math

import numpy as np

from ._call import values

__all__ = ["gaussian_weights", "positional_weights", "power2_weights"]

_LN2 = 0.6931471805599453


def _shape(in_dim: int, dim: int) -> tuple[int, int]:
    return (values.integer("dim", dim, 1) + 1) // 2, values.integer("in_dim", in_dim, 1)


def _log(x: np.ndarray) -> np.ndarray:
    """Return the natural logarithm, computed from IEEE's basic operations alone.

    A maths library's last bit varies between machines, which would change the weights of a seed.
    """
    mantissa, exponent = np.frexp(x)
    z = (mantissa - 1) / (mantissa + 1)
    series = np.zeros_like(z)
    for k in range(35, 0, -2):
        series = series * (z * z) + 1 / k
    return 2 * z * series + exponent * _LN2


def _normals(count: int, seed: int) -> np.ndarray:
    """Return standard normal samples, by Marsaglia's polar method on PCG64's raw bits.

    NumPy keeps those bits the same across its releases, but not the results of its `normal`.
    """
    bits, found = np.random.PCG64(seed), np.empty(0)
    while found.size < count:
        pairs = (bits.random_raw((count, 2)) >> np.uint64(11)) * 2.0**-52 - 1
        square = pairs[:, 0] * pairs[:, 0] + pairs[:, 1] * pairs[:, 1]
        inside = (square > 0) & (square < 1)
        pairs, square = pairs[inside], square[inside, None]
        found = np.append(found, pairs * np.sqrt(-2 * _log(square) / square))
    return found[:count]


def gaussian_weights(in_dim: int, dim: int, sigma: float, *, seed: int) -> np.ndarray:
    """Returns random weights for `fourier_features`, drawn from `2 * pi * sigma * N(0, 1)`.

    Args:
        in_dim: the number of coordinates of a point.
        dim: the number of features wanted. The result has the shape `(ceil(dim / 2), in_dim)`.
        sigma: the standard deviation of the frequencies, in cycles per unit. A larger one suits
            finer detail.
        seed: an int of 0 or more. It gives exactly the same weights on every machine and in every
            release.

    >>> fastpe.gaussian_weights(3, 256, sigma=10.0, seed=0).shape
    (128, 3)
    """
    rows, columns = _shape(in_dim, dim)
    if values.finite("sigma", sigma) < 0:
        raise ValueError(f"sigma is {sigma}, but a standard deviation cannot be negative")
    normals = _normals(rows * columns, values.integer("seed", seed, 0))
    return math.tau * float(sigma) * normals.reshape(rows, columns)


def _one_coordinate_each(frequencies: np.ndarray, in_dim: int) -> np.ndarray:
    """Return a matrix of zeros whose row r has `frequencies[r]` on coordinate `r % in_dim`."""
    rows = np.arange(len(frequencies))
    weights = np.zeros((len(rows), in_dim))
    weights[rows, rows % in_dim] = frequencies
    if not np.isfinite(weights).all():
        raise ValueError(f"{len(rows)} rows reach frequencies beyond float64: use a smaller dim")
    return weights


def power2_weights(in_dim: int, dim: int, *, offset: float = 0) -> np.ndarray:
    """Returns weights for `fourier_features` whose frequencies double, as NeRF's do.

    Row r has `2**(k - offset) * pi` on coordinate `r % in_dim`, with `k = r // in_dim`.

    Args:
        in_dim: the number of coordinates of a point.
        dim: the number of features wanted. The result has the shape `(ceil(dim / 2), in_dim)`.
        offset: lowers every frequency by this many octaves.

    >>> fastpe.power2_weights(2, 6) / np.pi
    array([[1., 0.],
           [0., 1.],
           [2., 0.]])
    """
    rows, columns = _shape(in_dim, dim)
    exponents = np.arange(rows) // columns - values.finite("offset", offset)
    with np.errstate(over="ignore"):
        return _one_coordinate_each(2.0**exponents * math.pi, columns)


def positional_weights(in_dim: int, dim: int, *, base: float = 10000.0) -> np.ndarray:
    """Returns weights for `fourier_features` that give each coordinate the Transformer's encoding.

    Row r has `base**(-2k * in_dim / dim)` on coordinate `r % in_dim`, with `k = r // in_dim`.

    Args:
        in_dim: the number of coordinates of a point.
        dim: the number of features wanted. The result has the shape `(ceil(dim / 2), in_dim)`.
        base: the frequencies fall from 1 to about `1 / base`.

    >>> fastpe.positional_weights(1, 4)
    array([[1.  ],
           [0.01]])
    """
    rows, columns = _shape(in_dim, dim)
    exponents = -2 * (np.arange(rows) // columns) * columns / dim
    return _one_coordinate_each(values.positive("base", base) ** exponents, columns)
