"""Fourier features of points: projection, trigonometry and layout in one pass."""

from __future__ import annotations

from ._call import arguments
from ._call.names import ArrayLike, Backend, ColumnLayout, Convention, Like, Numbers, Result
from ._run.dispatch import dispatcher, public

__all__ = ["fourier_features", "nerf_features"]


def fourier_features(
    points: Like[Result] | Numbers,
    weights: ArrayLike,
    *,
    dim: int | None = None,
    phase: float | ArrayLike | None = None,
    amplitude: float | Like[object] = 1.0,
    layout: ColumnLayout = "halves",
    cos_first: bool = True,
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Result:
    """Returns the cosines and sines of `points @ weights.T + phase`, as `(..., 2 * rows)`.

    Args:
        points: `(..., in_dim)`. The result has their library, dtype and device.
        weights: `(rows, in_dim)`, in radians, so any factor of pi is already in them.
        dim: keeps only this many of the `2 * rows` columns, so an odd `dim` drops the last sine.
        phase: is added to the angles. It is `(rows,)`, or one number.
        amplitude: multiplies the result. It is a number, or a 0-d array, which may need a gradient.
        layout: "halves" puts all the cosines before all the sines, and "interleaved" alternates
            them.
        cos_first: whether the cosines come first. With False, the sines do.
        out: an array of the result's shape and dtype to write into.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

    >>> fastpe.fourier_features([[0.5]], [[1.0], [2.0]], dim=3).round(4)
    array([[0.8776, 0.5403, 0.4794]])
    """
    return dispatcher()(
        _FOURIER,
        points=points,
        weights=weights,
        dim=dim,
        phase=phase,
        amplitude=amplitude,
        layout=layout,
        cos_first=cos_first,
        out=out,
        backend=backend,
    )


def nerf_features(
    points: Like[Result] | Numbers,
    levels: int | range,
    *,
    convention: Convention = "paper",
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Result:
    """Returns NeRF's encoding: the sine and cosine of each coordinate, at doubling frequencies.

    The conventions differ in the frequency of level k and in the order of the columns:

    - "paper" (also tiny-cuda-nn) uses `2**k * pi`. It goes through the coordinates, and for each
      through the levels, with a sine and then a cosine.
    - "nerf-code" uses `2**k`, and starts with the point itself. For each level it has the sines of
      all coordinates, and then their cosines.
    - "shap-e" uses `2**k`, and starts with the point itself. It has all sines and then all cosines,
      each by level and then by coordinate.
    - "nerfstudio" uses `2**k * 2 * pi`. It has all sines and then all cosines, each by coordinate
      and then by level.

    Args:
        points: `(..., in_dim)`. The result has `2 * in_dim` columns for each level, and the points'
            library, dtype and device.
        levels: the number of frequencies, or a `range` of the exponents k.
        convention: one of the four names above.
        out: an array of the result's shape and dtype to write into.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

    >>> fastpe.nerf_features([[0.5]], 1, convention="nerf-code").round(4)
    array([[0.5   , 0.4794, 0.8776]])
    """
    return dispatcher()(
        _NERF, points=points, levels=levels, convention=convention, out=out, backend=backend
    )


_FOURIER = public(fourier_features, arguments.fourier)
_NERF = public(nerf_features, arguments.nerf)
