"""Rotary position embeddings."""

from __future__ import annotations

from ._call import arguments
from ._call.names import ArrayLike, Backend, Like, Numbers, Result
from ._run.dispatch import entry, parsed_by
from .encodings import Rotary

__all__ = ["apply_rotary"]


@parsed_by(arguments.rotate)
def apply_rotary(
    x: Like[Result] | Numbers,
    rotary: Rotary | None = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    seq_axis: int = -2,
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Result:
    """Queries or keys with each pair of channels turned by its position's angle.

    `seq_axis` is -2 for `(B, H, S, D)`, 1 for `(B, S, H, D)` and 0 for packed `(T, H, D)`. x may be
    any view, such as a slice of a fused QKV tensor, and `out=x` rotates it in place. The other
    arguments are those of `add_positional`.

    >>> fastpe.apply_rotary(np.array([[1.0, 0, 0, 0]]), offset=1).round(4)
    array([[0.5403, 0.    , 0.8415, 0.    ]])
    """
    return entry()(arguments.rotate, x, rotary, offset, positions, seq_axis, out, backend)
