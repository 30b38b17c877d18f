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
    """Cosines and sines of `points @ weights.T + phase`, times `amplitude`, in points' dtype.

    Args:
        points: `(..., in_dim)`.
        weights: `(rows, in_dim)`, in radians: any factor of pi is already in them.
        dim: keep this many of the `2 * rows` columns, so an odd `dim` drops the last sine.
        phase: `(rows,)`, or one number.
        layout: "halves" (all cosines, then all sines) or "interleaved". `cos_first=False` puts
            the sines first.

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
    """NeRF's encoding of `(..., in_dim)` points, at the exponents k in `levels` (or its range).

    With a = coordinate and t = sine then cosine, the columns run, outermost first:

    - "paper" (also tiny-cuda-nn): a, k, t, at frequency `2**k * pi`.
    - "nerf-code": the points themselves, then k, t, a, at `2**k`.
    - "shap-e": the points themselves, then t, k, a, at `2**k`.
    - "nerfstudio": t, a, k, at `2**k * 2 * pi`.

    >>> fastpe.nerf_features([[0.5]], 1, convention="nerf-code").round(4)
    array([[0.5   , 0.4794, 0.8776]])
    """
    return dispatcher()(
        _NERF, points=points, levels=levels, convention=convention, out=out, backend=backend
    )


_FOURIER = public(fourier_features, arguments.fourier)
_NERF = public(nerf_features, arguments.nerf)
