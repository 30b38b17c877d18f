"""Encodings that are added to the data, appended to it, or returned alone."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from . import _request, _values
from ._arrays import dtype_name, is_tensor, library_of
from ._dispatch import run
from ._request import Array
from ._shortcuts import repeat, repeat_with
from .encodings import Grid, Sinusoidal

__all__ = ["add_positional", "concat_positional", "embed", "encode"]

Encoding = Sinusoidal | Grid | str | Any | None


def add_positional(
    x: Array,
    encoding: Encoding = None,
    *,
    offset: int | Array = 0,
    positions: Array | None = None,
    mask: Array | None = None,
    scale: float = 1.0,
    seq_axis: int = -2,
    out: Array | None = None,
    backend: str | None = None,
) -> Array:
    """`scale * x + PE` in one pass, with x's library, dtype and device.

    Args:
        x: `(..., S, D)`: positions along `seq_axis`, channels last.
        encoding: None (the Transformer paper's), a preset's name, a `Sinusoidal`, a `Grid`, or a
            learned table of shape `(positions, D)`.
        offset: added to every position. An int, or an integer array (0-d, or one per batch row)
            that the kernel reads.
        positions: in place of `arange(S)`; integer or real. `(S,)`, or the rank of `x.shape[:-1]`
            with 1 on shared axes, or `(B, S)` if x has four axes.
        mask: shaped like `positions`. A token whose entry is false or 0 gets no encoding.
        out: where to write: x itself, or an array that overlaps no input.
        backend: "cpu", "cuda" or "reference". By default, the kernel for where x lives.

    >>> fastpe.add_positional(np.zeros((2, 4), np.float32)).round(3)
    array([[0.   , 1.   , 0.   , 1.   ],
           [0.841, 0.54 , 0.01 , 1.   ]], dtype=float32)
    """
    settings = None
    if out is None and type(seq_axis) is int:
        settings = (encoding, scale, seq_axis, backend)
        if positions is None and mask is None:
            result = repeat(x, offset, settings)
        else:
            result = repeat_with((x, None, positions, None, mask), offset, settings)
        if result is not None:
            return result
    request = _request.sequence(
        "add", x, encoding, offset=offset, positions=positions, mask=mask, scale=scale,
        axis=seq_axis, backend=backend,
    )  # fmt: skip
    return run(request, out, settings)


def concat_positional(
    x: Array,
    dim: int,
    encoding: Encoding = None,
    *,
    offset: int | Array = 0,
    positions: Array | None = None,
    mask: Array | None = None,
    seq_axis: int = -2,
    out: Array | None = None,
    backend: str | None = None,
) -> Array:
    """x with `dim` columns of encoding appended: `(..., S, D)` to `(..., S, D + dim)`.

    The other arguments are those of `add_positional`. A masked token gets zeros.

    >>> fastpe.concat_positional(np.full((1, 2), 7.0), 2)
    array([[7., 7., 0., 1.]])
    """
    request = _request.sequence(
        "concat", x, encoding, offset=offset, positions=positions, mask=mask, axis=seq_axis,
        width=dim, backend=backend,
    )  # fmt: skip
    return run(request, out)


def embed(
    ids: Array,
    weight: Array,
    encoding: Encoding = None,
    *,
    offset: int | Array = 0,
    positions: Array | None = None,
    mask: Array | None = None,
    scale: float = 1.0,
    seq_axis: int = -1,
    out: Array | None = None,
    backend: str | None = None,
) -> Array:
    """`scale * weight[ids] + PE` in one pass: `(..., S)` and `(V, D)` to `(..., S, D)`.

    `seq_axis` is an axis of `ids`, and the result has `weight`'s library, dtype and device. The
    other arguments are those of `add_positional`. An id outside `weight` raises `IndexError` on
    the CPU and gives a row of NaN on a GPU.

    >>> fastpe.embed([[2]], np.arange(6.0).reshape(3, 2), scale=10)
    array([[[40., 51.]]])
    """
    settings = None
    if out is None and ids is not None and type(seq_axis) is int:
        settings = (encoding, scale, seq_axis, backend)
        result = repeat_with((weight, None, positions, ids, mask), offset, settings)
        if result is not None:
            return result
    request = _request.sequence(
        "embed", weight, encoding, ids=ids, offset=offset, positions=positions, mask=mask,
        scale=scale, axis=seq_axis, backend=backend,
    )  # fmt: skip
    return run(request, out, settings)


def encode(
    positions: int | Array,
    dim: int,
    encoding: Encoding = None,
    *,
    mask: Array | None = None,
    dtype: Any = None,
    out: Array | None = None,
    backend: str | None = None,
) -> Array:
    """The encoding alone, `(*positions.shape, dim)`: a table, or diffusion timestep embeddings.

    An int n means `arange(n)`. `dtype` defaults to `out`'s, or else to float32. The result has the
    library and device of the learned table if there is one, else of `positions`. For an int or a
    list it is a NumPy array, unless `out`, `mask` or `dtype` belongs to another library.

    >>> fastpe.encode([0.0, 0.5], 2, "stable-diffusion").round(4)
    array([[1.    , 0.    ],
           [0.8776, 0.4794]], dtype=float32)
    """
    table = _request.split_encoding(encoding)[1]
    name = dtype_name(getattr(out, "dtype", "float32") if dtype is None else dtype)
    like = next((a for a in (table, out, mask) if hasattr(a, "shape")), None)
    free: tuple[type, ...] = (list, tuple, range, float)  # kinds of positions with no library
    if dtype is not None and str(dtype).startswith("torch."):
        like = sys.modules["torch"].empty(0) if like is None else like
        free += (np.ndarray,)
    if _values.is_integer(positions):  # no array of positions: the encoding, appended to nothing
        shape = (_values.integer("positions", positions, 0), 0)
        if is_tensor(like):
            nothing = like.new_empty(shape, dtype=getattr(sys.modules["torch"], name))  # type: ignore[union-attr]
        else:
            nothing = library_of(np.empty(0) if like is None else like).empty(shape, name, like)
        return concat_positional(nothing, dim, encoding, mask=mask, out=out, backend=backend)
    if like is not None and table is None and isinstance(positions, free):
        positions = library_of(like).compute(
            lambda _, __, given: given, like, np.asarray(positions)
        )
    request = _request.sequence(
        "encode", None, encoding, positions=positions, mask=mask, width=dim, dtype=name,
        backend=backend,
    )  # fmt: skip
    return run(request, out)
