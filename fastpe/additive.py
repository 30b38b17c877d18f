"""Encodings that are added to the data, appended to it, or returned alone."""

from __future__ import annotations

import sys

import numpy as np

from ._arrays import registry
from ._arrays.dtypes import float_name, numpy_dtype
from ._call import arguments, tracing, values
from ._call.arguments import USUAL_AXIS
from ._call.names import Array, ArrayLike, Backend, Like, Numbers, Preset, Result
from ._call.request import Request
from ._run import seeds
from ._run.dispatch import dispatcher, public
from .encodings import Grid, Sinusoidal

__all__ = ["add_positional", "concat_positional", "embed", "encode"]

Encoding = Sinusoidal | Grid | Preset | ArrayLike | None


def add_positional(
    x: Like[Result] | Numbers,
    encoding: Encoding = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | Like[object] = 1.0,
    seq_axis: int = USUAL_AXIS,
    channel_axis: int = -1,
    dropout: float = 0.0,
    seed: int | ArrayLike | None = None,
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Result:
    """Returns `dropout(scale * x + PE)`, where PE is the positional encoding, in one pass.

    Args:
        x: `(..., S, D)`, with S tokens of D channels. The result has its shape, library, dtype and
            device.
        encoding: None for the Transformer paper's, a preset's name such as "whisper", a
            `Sinusoidal`, a `Grid`, or a learned table of shape `(positions, D)`.
        offset: is added to every position. It is an int, or an integer array that is 0-d or has one
            entry for each batch row.
        positions: integer or real positions in place of `arange(S)`, as `(S,)` or with the axes of
            `x.shape[:-1]` and a size of 1 on any that share them. If x has four axes, `(B, S)` also
            works.
        mask: has the shape of `positions`. A token whose entry is false or 0 gets no encoding.
        scale: multiplies x. It is a number, or a 0-d array, which may need a gradient.
        seq_axis: the axis of x along which positions count. If the default names the channels, the
            last axis is meant.
        channel_axis: the axis of x that holds the channels.
        dropout: the probability of zeroing each element, from 0 to 1. The others are scaled up to
            keep the mean. It applies at every call, so pass 0 when you evaluate.
        seed: decides which elements are zeroed. It is an int, a 0-d integer array or a JAX key. By
            default, tensors draw one from PyTorch's generator, and other arrays from the system.
        out: an array of the result's shape and dtype to write into. It may be x itself, and must
            not overlap any other input.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

    >>> fastpe.add_positional(np.zeros((2, 4), np.float32)).round(3)
    array([[0.   , 1.   , 0.   , 1.   ],
           [0.841, 0.54 , 0.01 , 1.   ]], dtype=float32)
    """
    return dispatcher()(
        _ADD,
        x=x,
        encoding=encoding,
        offset=offset,
        positions=positions,
        mask=mask,
        scale=scale,
        seq_axis=None if seq_axis is USUAL_AXIS else seq_axis,
        channel_axis=channel_axis,
        dropout=dropout,
        seed=seeds.as_array(seed, x, encoding, offset, positions, mask, scale) if dropout else None,
        out=out,
        backend=backend,
    )


def concat_positional(
    x: Like[Result] | Numbers,
    dim: int,
    encoding: Encoding = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    seq_axis: int = USUAL_AXIS,
    channel_axis: int = -1,
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Result:
    """Returns x with `dim` channels of positional encoding appended, as `(..., S, D + dim)`.

    Args:
        x: `(..., S, D)`, with S tokens of D channels. The result has its library, dtype and device.
        dim: the number of channels to append.
        encoding: None for the Transformer paper's, a preset's name such as "whisper", a
            `Sinusoidal`, a `Grid`, or a learned table of shape `(positions, dim)`.
        offset: is added to every position. It is an int, or an integer array that is 0-d or has one
            entry for each batch row.
        positions: integer or real positions in place of `arange(S)`, as `(S,)` or with the axes of
            `x.shape[:-1]` and a size of 1 on any that share them.
        mask: has the shape of `positions`. A token whose entry is false or 0 gets zeros.
        seq_axis: the axis of x along which positions count. If the default names the channels, the
            last axis is meant.
        channel_axis: the axis of x that holds the channels.
        out: an array of the result's shape and dtype to write into.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

    >>> fastpe.concat_positional(np.full((1, 2), 7.0), 2)
    array([[7., 7., 0., 1.]])
    """
    return dispatcher()(
        _CONCAT,
        x=x,
        dim=dim,
        encoding=encoding,
        offset=offset,
        positions=positions,
        mask=mask,
        seq_axis=None if seq_axis is USUAL_AXIS else seq_axis,
        channel_axis=channel_axis,
        out=out,
        backend=backend,
    )


def embed(
    ids: ArrayLike,
    weight: Like[Result] | Numbers,
    encoding: Encoding = None,
    *,
    offset: int | ArrayLike = 0,
    positions: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | Like[object] = 1.0,
    seq_axis: int = -1,
    dropout: float = 0.0,
    seed: int | ArrayLike | None = None,
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Result:
    """Looks up tokens and adds their positions: `dropout(scale * weight[ids] + PE)`, in one pass.

    An id outside `weight` raises `IndexError` on the CPU, and gives a row of NaN on a GPU.

    Args:
        ids: `(..., S)` integers. The result has the shape `(..., S, D)`.
        weight: the `(V, D)` embedding matrix. The result has its library, dtype and device.
        encoding: None for the Transformer paper's, a preset's name such as "whisper", a
            `Sinusoidal`, a `Grid`, or a learned table of shape `(positions, D)`.
        offset: is added to every position. It is an int, or an integer array that is 0-d or has one
            entry for each batch row.
        positions: integer or real positions in place of `arange(S)`, as `(S,)` or with the axes of
            `ids` and a size of 1 on any that share them.
        mask: has the shape of `positions`. A token whose entry is false or 0 gets no encoding.
        scale: multiplies the embeddings. It is a number, or a 0-d array, which may need a gradient.
        seq_axis: the axis of `ids` along which positions count.
        dropout: the probability of zeroing each element, from 0 to 1. The others are scaled up to
            keep the mean. It applies at every call, so pass 0 when you evaluate.
        seed: decides which elements are zeroed. It is an int, a 0-d integer array or a JAX key. By
            default, tensors draw one from PyTorch's generator, and other arrays from the system.
        out: an array of the result's shape and dtype to write into.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

    >>> fastpe.embed([[2]], np.arange(6.0).reshape(3, 2), scale=10)
    array([[[40., 51.]]])
    """
    if dropout:
        seed = seeds.as_array(seed, weight, ids, encoding, offset, positions, mask, scale)
    return dispatcher()(
        _EMBED,
        ids=ids,
        weight=weight,
        encoding=encoding,
        offset=offset,
        positions=positions,
        mask=mask,
        scale=scale,
        seq_axis=seq_axis,
        dropout=dropout,
        seed=seed if dropout else None,
        out=out,
        backend=backend,
    )


def encode(
    positions: float | ArrayLike,
    dim: int,
    encoding: Encoding = None,
    *,
    mask: ArrayLike | None = None,
    dtype: object = None,
    out: ArrayLike | None = None,
    backend: Backend | None = None,
) -> Array:
    """Returns the encoding alone, such as a table or a diffusion model's timestep embeddings.

    If any array is JAX's, so is the result. Otherwise it has the library and device of the learned
    table if there is one, else of `positions`. For an int or a list, it has those of `out` or else
    of `mask`. With neither it is a NumPy array, or a tensor if `dtype` is one of PyTorch's, which
    also makes a tensor of NumPy positions. A dtype such as `jnp.float32` chooses no library.

    Args:
        positions: an array or a list of integer or real positions, or an int n for `arange(n)`. The
            result has the shape `(*positions.shape, dim)`. For a `Grid`, the last axis of
            `positions` holds each token's coordinates, and `dim` takes its place.
        dim: the number of channels.
        encoding: None for the Transformer paper's, a preset's name such as "whisper", a
            `Sinusoidal`, a `Grid`, or a learned table of shape `(positions, dim)`.
        mask: has the shape of `positions`. A token whose entry is false or 0 gets zeros.
        dtype: the result's dtype. By default it is that of `out`, or else float32.
        out: an array of the result's shape and dtype to write into.
        backend: "cpu", "cuda", "portable" or "reference". By default, the call runs where its data
            is.

    >>> fastpe.encode([0.0, 0.5], 2, "stable-diffusion").round(4)
    array([[1.    , 0.    ],
           [0.8776, 0.4794]], dtype=float32)
    """
    counts = values.is_integer(positions)
    if not (counts or tracing.is_size(positions)) or tracing.is_proxy(
        dim, encoding, mask, dtype, out
    ):
        return dispatcher()(
            _ENCODE,
            positions=positions,
            dim=dim,
            encoding=encoding,
            mask=mask,
            dtype=dtype,
            out=out,
            backend=backend,
        )
    # `positions` is a count, so no array of positions is needed: the result is the encoding
    # appended to an array with that many rows and no columns.
    name, like = _result_of_encode(encoding, mask, dtype, out)
    count: Array = values.integer("positions", positions, 0) if counts else positions
    shape = (count, 0)
    if registry.is_tensor(like):
        nothing = like.new_empty(shape, dtype=getattr(sys.modules["torch"], name))
    elif like is None:
        nothing = np.empty(shape, numpy_dtype(name))
    else:
        nothing = registry.library_of(like).empty(shape, name, like)
    return concat_positional(nothing, dim, encoding, mask=mask, out=out, backend=backend)


def _is_torch_dtype(dtype: object) -> bool:
    return type(dtype).__module__ == "torch" or (
        isinstance(dtype, str) and dtype.startswith("torch.")
    )


def _result_of_encode(
    encoding: object, mask: object, dtype: object, out: object
) -> tuple[str, Array]:
    """Return the name of `encode`'s dtype, and an array of the library that its result should have.

    The array comes from the arguments other than `positions`, and is None if they imply no library.
    """
    _, table = arguments.split_encoding(encoding)
    name = float_name(getattr(out, "dtype", "float32") if dtype is None else dtype)
    for each in (table, out, mask):
        if hasattr(each, "shape"):
            return name, each
    return name, sys.modules["torch"].empty(0) if _is_torch_dtype(dtype) else None


def _encode(positions: Array, dtype: object, **given: Array) -> Request:
    """Make the request for a call of `encode`.

    Positions that belong to no library, such as a list, move to the library of another argument.
    """
    encoding = given["encoding"]
    name, like = _result_of_encode(encoding, given["mask"], dtype, given["out"])
    free = (list, tuple, range, float, *[np.ndarray] * _is_torch_dtype(dtype))
    _, table = arguments.split_encoding(encoding)
    if like is not None and table is None and isinstance(positions, free):
        positions = np.asarray(positions)
        if getattr(like, "is_mps", False) and positions.dtype == np.float64:  # MPS lacks it.
            positions = positions.astype(np.float32)
        if registry.is_tensor(like) and sys.modules["torch"].compiler.is_compiling():
            positions = sys.modules["torch"].as_tensor(positions, device=like.device)
        elif not registry.is_jax(like):  # JAX would narrow them to 32 bits, so they stay NumPy's.
            positions = registry.compute(lambda _, __, given: given, like, positions)
    return arguments.encode(positions=positions, dtype=name, **given)


_ADD = public(add_positional, arguments.add)
_CONCAT = public(concat_positional, arguments.concat)
_EMBED = public(embed, arguments.embed)
_ENCODE = public(encode, _encode)
