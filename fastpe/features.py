"""Fourier features of points: projection, trigonometry and layout in one pass."""

from __future__ import annotations

from collections.abc import Sequence

from ._call import arguments, tracing
from ._call.names import ArrayLike, Backend, ColumnLayout, Convention, Like, Numbers, Result
from ._run.dispatch import dispatcher, public
from ._spec import Nerf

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
    levels: int | range | Sequence[float] | Like[object],
    *,
    convention: Convention = "paper",
    include_input: bool | None = None,
    level_weights: ArrayLike | None = None,
    variance: ArrayLike | None = None,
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
      each by level and then by coordinate. "mip-nerf" is the same without the point.
    - "nerfstudio" uses `2**k * 2 * pi`. It has all sines and then all cosines, each by coordinate
      and then by level.

    Args:
        points: `(..., in_dim)`. The result has `2 * in_dim` columns for each level, and the points'
            library, dtype and device.
        levels: the number of frequencies, or a sequence of their exponents k, which may be real.
        convention: one of the five names above.
        include_input: whether the result also has the point. None follows the convention. The
            point comes last for "nerfstudio", and otherwise first.
        level_weights: a factor on the columns of each level, such as `coarse_to_fine` gives.
        variance: shaped like `points`. A column of frequency f, in radians, is multiplied by
            `exp(-f**2 * variance / 2)`, as in mip-NeRF.
        out: an array of the result's shape and dtype to write into.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

    >>> fastpe.nerf_features([[0.5]], 1, convention="nerf-code").round(4)
    array([[0.5   , 0.4794, 0.8776]])
    """
    exponents: object = levels
    if not isinstance(levels, (int, range)) and not tracing.is_proxy(levels):
        # A replay cannot read a sequence, but it can compare a spec.
        exponents = arguments.nerf_spec(levels, convention, include_input)
    return dispatcher()(
        _NERF,
        points=points,
        levels=exponents,
        convention=convention,
        include_input=include_input,
        level_weights=level_weights,
        variance=variance,
        out=out,
        backend=backend,
    )


def _with_exponents(levels: object, **named: object) -> dict[str, object]:
    return named | {"levels": levels.levels if isinstance(levels, Nerf) else levels}


_FOURIER = public(fourier_features, arguments.fourier)
_NERF = public(nerf_features, arguments.nerf, _with_exponents)
