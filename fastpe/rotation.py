"""Rotary position embeddings."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ._call import alignment, arguments
from ._call.names import Align, Array, ArrayLike, Backend, Like, Numbers, Result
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
    """Returns queries or keys with each pair of channels rotated by its position's angle.

    Args:
        x: `(..., S, D)`, usually `(B, H, S, D)`. It may be any view, such as a slice of a packed
            qkv. The result has its shape, library, dtype and device.
        rotary: a `Rotary`, which sets the frequencies and which channels form pairs. None means
            `Rotary()`, as in Llama 2.
        offset: is added to every position. It is an int, or an integer array that is 0-d or has one
            entry for each batch row.
        positions: integer or real positions in place of `arange(S)`, as `(S,)` or with the axes of
            the tokens and a size of 1 on any that share them. With four axes, `(B, S)` also works.
        coordinates: for a `Rotary` with `axes`, these replace `positions`. They have one more axis,
            with an entry for each coordinate. A grid's rotation needs them.
        cos: your own cosines, with a column for each rotated channel, or for each pair if `rotary`
            has a `dim`. A matrix has a row for each position. An array with an axis for each axis
            of the tokens has a row for each token, and so does `(B, S, n)` if there are three.
        sin: your own sines, in the shape of `cos`.
        seq_axis: the axis along which positions count: -2 for `(B, H, S, D)`, 1 for `(B, S, H, D)`
            and 0 for packed `(T, H, D)`.
        norm: an `RMSNorm` to apply to each head before the rotation, in the same pass. The heads
            are the last axis that is neither the channels nor `seq_axis`.
        norm_weight: the norm's weight, as `(D,)`, `(H, D)` or `(H * D,)`, or None for no weight.
        out: an array of the result's shape and dtype to write into. It may be x itself.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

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
    align: Align | None = None,
    norm: RMSNorm | None = None,
    norm_weight: Sequence[ArrayLike | None] | None = None,
    out: Sequence[ArrayLike] | None = None,
    backend: Backend | None = None,
) -> tuple[Result, Result]:
    """Rotates queries and keys together. The results are exactly those of `apply_rotary`.

    Args:
        q: the queries, usually `(B, H, S, D)`.
        k: the keys, which may have another number of heads.
        rotary: a `Rotary`, which sets the frequencies and which channels form pairs. None means
            `Rotary()`, as in Llama 2.
        offset: is added to every position. It is an int, or an integer array that is 0-d or has one
            entry for each batch row.
        positions: integer or real positions in place of `arange(S)`, as `(S,)` or with the axes of
            the tokens and a size of 1 on any that share them. With four axes, `(B, S)` also works.
        coordinates: for a `Rotary` with `axes`, these replace `positions`. They have one more axis,
            with an entry for each coordinate. A grid's rotation needs them.
        cos: your own cosines, with a column for each rotated channel, or for each pair if `rotary`
            has a `dim`. A matrix has a row for each position. An array with an axis for each axis
            of the tokens has a row for each token, and so does `(B, S, n)` if there are three.
        sin: your own sines, in the shape of `cos`.
        seq_axis: the axis along which positions count: -2 for `(B, H, S, D)`, 1 for `(B, S, H, D)`
            and 0 for packed `(T, H, D)`.
        align: is needed if q and k differ in length. The arguments above then describe k's tokens.
            "end" gives q the last of their positions, as in cached decoding, and "start" the first.
        norm: an `RMSNorm` to apply to each head before the rotation, in the same pass. The heads
            are the last axis that is neither the channels nor `seq_axis`.
        norm_weight: a pair, with the norm's weight for q and that for k. Each is `(D,)`, `(H, D)`,
            `(H * D,)` or None.
        out: a pair of arrays to write into, which may be q and k themselves.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

    >>> q, k = fastpe.apply_rotary_qk(np.ones((1, 8, 5, 64)), np.ones((1, 2, 5, 64)), offset=7)
    >>> np.array_equal(q[:, :2], k)
    True
    """
    if out is not None and (not isinstance(out, (tuple, list)) or len(out) != 2):
        raise TypeError("out must be a pair of arrays, one for q and one for k")
    out_q, out_k = (None, None) if out is None else out
    of_q, of_k = (None, None) if norm_weight is None else arguments.split_weights(norm_weight)
    return (dispatcher() if align is None else _aligned)(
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
        align=align,
        norm=norm,
        norm_weight=of_q,
        key_norm_weight=of_k,
        out_q=out_q,
        out_k=out_k,
        backend=backend,
    )


def _aligned(entry: object, **given: object) -> Array:
    return alignment.rotate(functools.partial(dispatcher(), entry), given)


def _in_pairs(
    norm_weight: object, key_norm_weight: object, out_q: object, out_k: object, **named: object
) -> dict[str, object]:
    """Joins the pairs of arguments that `apply_rotary_qk` splits, as native code reads no tuple."""
    weights = norm_weight, key_norm_weight
    named["norm_weight"] = None if all(each is None for each in weights) else weights
    return named if out_q is None else named | {"out": (out_q, out_k)}


_ROTATE = public(apply_rotary, arguments.rotate)
_ROTATE_BOTH = public(apply_rotary_qk, arguments.rotate_both, _in_pairs)
