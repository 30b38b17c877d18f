"""Rotary position embeddings."""

from __future__ import annotations

from . import _request
from ._dispatch import run
from ._request import Array
from ._shortcuts import repeat, repeat_with
from .encodings import Rotary

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Array,
    rotary: Rotary | None = None,
    *,
    offset: int | Array = 0,
    positions: Array | None = None,
    seq_axis: int = -2,
    out: Array | None = None,
    backend: str | None = None,
) -> Array:
    """Queries or keys with each pair of channels turned by its position's angle.

    `seq_axis` is -2 for `(B, H, S, D)`, 1 for `(B, S, H, D)` and 0 for packed `(T, H, D)`. x may be
    any view, such as a slice of a fused QKV tensor, and `out=x` rotates it in place. The other
    arguments are those of `add_positional`.

    >>> fastpe.apply_rotary(np.array([[1.0, 0, 0, 0]]), offset=1).round(4)
    array([[0.5403, 0.    , 0.8415, 0.    ]])
    """
    settings = None
    if out is None and type(seq_axis) is int:
        settings = (rotary, seq_axis, backend)
        if positions is None:
            result = repeat(x, offset, settings)
        else:
            result = repeat_with((x, None, positions, None, None), offset, settings)
        if result is not None:
            return result
    request = _request.sequence(
        "rotate", x, rotary, offset=offset, positions=positions, axis=seq_axis, backend=backend
    )
    return run(request, out, settings)
