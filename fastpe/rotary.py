"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence

from ._call import arguments
from ._call.names import ArrayLike, Backend, Like, Numbers, Result
from ._run.dispatch import dispatcher, public
from .encodings import RMSNorm, Rotary

__all__ = ["apply_rotary", "apply_rotary_qk"]


def apply_rotary(
    x: Like[Result] | Numbers,
    rotary: Rotary | None = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    coordinates: ArrayLike | None = None,
    cos: ArrayLike | None = None,
    sin: ArrayLike | None = None,
    seq_axis: int = -2,
    norm: RMSNorm | None = None,
    norm_weight: ArrayLike | None = None,
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Result:
    """Queries or keys with each pair of channels rotated by its position's angle.

    `seq_axis` is -2 for `(B, H, S, D)`, 1 for `(B, S, H, D)` and 0 for packed `(T, H, D)`. x may be
    any view, such as a slice of a fused QKV tensor, and `out=x` rotates it in place.

    `coordinates` are for a `Rotary` with `axes`: shaped like `positions`, plus a last axis. `cos`
    and `sin` are your own values, with a column for each pair or for each rotated channel. They
    are matrices with a row for each position, or have a row for each token: with x's rank, or as
    `(B, S, n)` if x has four axes.

    `norm` scales each head before it is rotated, in the same pass. The heads are the last axis that
    is neither the channels nor `seq_axis`, and `norm_weight` is `(D,)`, `(H, D)` or `(H * D,)`.
    The other arguments are those of `add_positional`.

    >>> fastpe.apply_rotary(np.array([[1.0, 0, 0, 0]]), offset=1).round(4)
    array([[0.5403, 0.    , 0.8415, 0.    ]])
    """
    return dispatcher()(
        _ROTATE,
        x=x,
        rotary=rotary,
        offset=offset,
        positions=positions,
        coordinates=coordinates,
        cos=cos,
        sin=sin,
        seq_axis=seq_axis,
        norm=norm,
        norm_weight=norm_weight,
        out=out,
        backend=backend,
    )


def apply_rotary_qk(
    q: Like[Result] | Numbers,
    k: Like[Result] | Numbers,
    rotary: Rotary | None = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    coordinates: ArrayLike | None = None,
    cos: ArrayLike | None = None,
    sin: ArrayLike | None = None,
    seq_axis: int = -2,
    norm: RMSNorm | None = None,
    norm_weight: Sequence[ArrayLike | None] | None = None,
    out: Sequence[ArrayLike] | None = None,
    backend: Backend | None = None,
) -> tuple[Result, Result]:
    """`apply_rotary` of q and of k, with the same bits, in one launch.

    `norm_weight` and `out` are pairs, with one array for q and one for k.

    >>> q, k = fastpe.apply_rotary_qk(np.ones((1, 8, 5, 64)), np.ones((1, 2, 5, 64)), offset=7)
    >>> np.array_equal(q[:, :2], k)
    True
    """
    if out is not None and (not isinstance(out, (tuple, list)) or len(out) != 2):
        raise TypeError("out must be a pair of arrays, one for q and one for k")
    out_q, out_k = (None, None) if out is None else out
    of_q, of_k = (None, None) if norm_weight is None else arguments.split_weights(norm_weight)
    return dispatcher()(
        _ROTATE_BOTH,
        q=q,
        k=k,
        rotary=rotary,
        offset=offset,
        positions=positions,
        coordinates=coordinates,
        cos=cos,
        sin=sin,
        seq_axis=seq_axis,
        norm=norm,
        norm_weight=of_q,
        key_weight=of_k,
        out_q=out_q,
        out_k=out_k,
        backend=backend,
    )


_ROTATE = public(apply_rotary, arguments.rotate)
_ROTATE_BOTH = public(apply_rotary_qk, arguments.rotate_both)
