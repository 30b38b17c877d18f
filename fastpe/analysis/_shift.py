"""The linear map that moves an encoding by k positions."""

from __future__ import annotations

import dataclasses

import numpy as np

from .._call import values
from ..additive import encode
from ..encodings import Sinusoidal, _sinusoidal
from ._pairs import has_lone_column, pair_columns


def _distance(k: float) -> int | float:
    """Returns k as an int if it is whole, because the angles of integer positions are exact."""
    if not values.is_integer(k) and not values.finite("k", k).is_integer():
        return float(k)
    if not -(2**63) <= int(k) < 2**63:
        raise ValueError(f"k is {k}, but must lie between -2**63 and 2**63 - 1")
    return int(k)


def shift_matrix(k: float, dim: int, encoding: Sinusoidal | str | None = None) -> np.ndarray:
    """Returns the orthogonal `(dim, dim)` matrix M with `M @ PE(p) == PE(p + k)` for every p.

    M rotates each pair of a sine and a cosine by k times its frequency.

    Args:
        k: the shift, which is an integer or a real number of either sign.
        dim: the number of channels. An odd one that leaves a sine without its cosine raises
            `ValueError`.
        encoding: None, a preset's name or a `Sinusoidal`.

    >>> table = fastpe.encode(10, 8, dtype="float64")
    >>> np.allclose(fastpe.analysis.shift_matrix(3, 8) @ table[4], table[7])
    True
    """
    encoding, dim = _sinusoidal("encoding", encoding), values.integer("dim", dim, 1)
    if has_lone_column(encoding, dim):
        kept, lost = ("cosine", "sine") if encoding.cos_first else ("sine", "cosine")
        raise ValueError(
            f"dim is {dim}, which leaves the last {kept} without its {lost}, so no matrix shifts "
            "this encoding: use an even dim, or an encoding with freq_shift"
        )
    unit = dataclasses.replace(encoding, amplitude=1.0, start=0)
    at_k = encode([_distance(k)], dim, unit, dtype="float64")[0]
    sines, cosines = pair_columns(encoding, dim)
    # A column of zeros keeps its 1 on the diagonal, so that the matrix has an inverse.
    matrix = np.eye(dim)
    matrix[sines, sines] = matrix[cosines, cosines] = at_k[cosines]
    matrix[sines, cosines] = at_k[sines]
    matrix[cosines, sines] = -at_k[sines]
    return matrix
