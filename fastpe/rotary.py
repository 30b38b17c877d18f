"""Rotary position embeddings."""

from __future__ import annotations

from collections.abc import Sequence

from ._call import arguments
from ._call.names import ArrayLike, Backend, Like, Numbers, Result
from ._run.dispatch import entry, parsed_by
from .encodings import Rotary

__all__ = ["apply_rotary", "apply_rotary_qk"]


@parsed_by(arguments.rotate)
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
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Result:
    """Queries or keys with each pair of channels turned by its position's angle.

    `seq_axis` is -2 for `(B, H, S, D)`, 1 for `(B, S, H, D)` and 0 for packed `(T, H, D)`. x may be
    any view, such as a slice of a fused QKV tensor, and `out=x` rotates it in place.

    `coordinates` are for a `Rotary` with `axes`: shaped like `positions`, plus a last axis. `cos`
    and `sin` are your own values, one column a pair: a matrix with a row for each position, or of
    x's rank with a row for each token. The other arguments are those of `add_positional`.

    >>> fastpe.apply_rotary(np.array([[1.0, 0, 0, 0]]), offset=1).round(4)
    array([[0.5403, 0.    , 0.8415, 0.    ]])
    """
    return entry()(
        arguments.rotate,
        x,
        rotary,
        offset,
        positions,
        seq_axis,
        out,
        backend,
        coordinates,
        cos,
        sin,
    )


@parsed_by(arguments.rotate_both)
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
    out: Sequence[ArrayLike] | None = None,
    backend: Backend | None = None,
) -> tuple[Result, Result]:
    """`apply_rotary` of q and of k, with the same bits, in one launch. `out` is a pair.

    >>> q, k = fastpe.apply_rotary_qk(np.ones((1, 8, 5, 64)), np.ones((1, 2, 5, 64)), offset=7)
    >>> np.array_equal(q[:, :2], k)
    True
    """
    call, parse = entry(), arguments.rotate_both
    if out is None:
        return call(
            parse, q, k, rotary, offset, positions, seq_axis, backend, coordinates, cos, sin
        )
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise TypeError("out must be a pair of arrays, one for q and one for k")
    return call(
        parse, q, k, rotary, offset, positions, seq_axis, backend, coordinates, cos, sin, *out
    )
