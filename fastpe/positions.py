"""Positions for padded and packed batches, made with the array library's own operations."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from types import ModuleType

import numpy as np

from ._arrays.dtypes import short_name
from ._arrays.registry import compute, host_values, is_tensor, library_of
from ._call import tracing, values
from ._call.names import Array
from ._call.shapes import is_integer

__all__ = ["packed_positions", "padded_coordinates", "padded_positions"]


def _checked_integers(name: str, array: Array, allow_bool: bool) -> Array:
    """Return the input as an array, after checking that it holds integers, or bools if allowed."""
    if not is_tensor(array):
        array = library_of(array, name).readable(array)
    elif not sys.modules["torch"].compiler.is_compiling():
        library_of(array).check_memory(array, name)
    dtype = short_name(array.dtype)
    if not (is_integer(dtype) or (allow_bool and dtype == "bool")):
        raise TypeError(f"{name} has dtype {dtype}, but must be {'bool or ' * allow_bool}integers")
    return array


def _is_compiled_numpy(array: object) -> bool:
    """Return whether this is a NumPy array or a list that torch.compile is tracing.

    Dynamo holds NumPy's arrays as tensors and cannot read their dtypes as NumPy's, so the callers
    convert them to tensors first.
    """
    compiling = (
        "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()
    )
    return compiling and isinstance(array, (np.ndarray, list, tuple))


def _integer_dtype(xp: ModuleType) -> object:
    """Return the library's int64, or for JAX the widest integer type that it has enabled."""
    return int if xp.__name__ == "jax.numpy" else xp.int64


def _compute(function: Callable[..., Array], array: Array) -> Array:
    # A tensor is passed on directly, so that torch.compile and torch.func can follow the function.
    if is_tensor(array):
        return function(sys.modules["torch"], array)
    return compute(function, array)


def padded_positions(mask: Array) -> Array:
    """Returns int64 positions that count only the real tokens of a padded batch.

    Args:
        mask: `(..., S)`, true or 1 on real tokens. The result has its shape, with 0 on the padding.

    >>> fastpe.padded_positions([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
    array([[0, 0, 0, 1, 2],
           [0, 1, 2, 0, 0]])
    """
    if tracing.is_proxy(mask):
        return tracing.defer(padded_positions, mask=mask)
    if _is_compiled_numpy(mask):
        return padded_positions(sys.modules["torch"].from_numpy(np.asarray(mask))).numpy()
    mask = _checked_integers("mask", mask, allow_bool=True)
    if mask.ndim == 0:
        raise ValueError("mask has shape (), but needs a last axis of tokens")
    return _compute(
        lambda xp, m: ((m != 0).cumsum(-1, dtype=_integer_dtype(xp)) - 1) * (m != 0), mask
    )


def padded_coordinates(mask: Array, *, extent: float | None = 2 * math.pi) -> Array:
    """Returns DETR's coordinates for a batch of padded images, as `(B, *grid, N)`.

    They are the mask's running sums along each of the N grid axes.

    Args:
        mask: `(B, *grid)`, true or 1 on real pixels.
        extent: the sums are scaled to end at this number, as float32. None leaves them as int64.

    >>> fastpe.padded_coordinates([[1, 1, 0]], extent=4)[..., 0]
    array([[2., 4., 4.]], dtype=float32)
    """
    if tracing.is_proxy(mask):
        return tracing.defer(padded_coordinates, mask=mask, extent=extent)
    if _is_compiled_numpy(mask):
        mask = sys.modules["torch"].from_numpy(np.asarray(mask))
        return padded_coordinates(mask, extent=extent).numpy()
    mask = _checked_integers("mask", mask, allow_bool=True)
    end = None if extent is None else values.finite("extent", extent)
    if mask.ndim < 2:
        raise ValueError(f"mask has shape {tuple(mask.shape)}, but needs a batch axis and a grid's")

    def along(xp: ModuleType, live: Array, axis: int) -> Array:
        sums = live.cumsum(axis, dtype=_integer_dtype(xp) if end is None else xp.float32)
        last = sums[(slice(None),) * axis + (slice(-1, None),)]
        return sums if end is None else sums / (last + (last == 0)) * end

    return _compute(
        lambda xp, m: xp.stack([along(xp, m != 0, axis) for axis in range(1, m.ndim)], -1), mask
    )


def _readable_now(array: Array) -> bool:
    """Return whether the array can be read without waiting for a GPU or breaking a trace."""
    if not is_tensor(array):
        return isinstance(array, np.ndarray)
    if sys.modules["torch"].compiler.is_compiling():
        return False
    return array.is_cpu and library_of(array).is_ready(array)


def _is_being_saved() -> bool:
    torch = sys.modules["torch"]
    return bool(torch.compiler.is_exporting() or getattr(torch.jit, "is_tracing", bool)())


def _in_tensors(ends: Array, total: int) -> Array:
    """Return `packed_positions`, with no sorted search, which ONNX lacks."""
    torch, ends = sys.modules["torch"], ends.long()
    starts = ends.new_zeros(total + 1).scatter_add(0, ends.clamp(0, total), torch.ones_like(ends))
    sequence = starts.cumsum(0)[:total] - 1
    if _is_being_saved():
        # A saved program cannot raise our error, so it fails on an index that is out of range.
        bounds = torch.cat([ends, ends.new_zeros(1) + total])
        is_valid = (ends[0] == 0) & (bounds[:-1] <= bounds[1:]).all()
        sequence = torch.where(is_valid, sequence, 2**31 - 1)
    return torch.arange(total, device=ends.device) - ends[sequence]


def packed_positions(cu_seqlens: Array, total: int | None = None) -> Array:
    """Returns the int64 positions of sequences that are packed end to end, each starting at 0.

    Args:
        cu_seqlens: `(sequences + 1,)` integers, which are 0 and then each sequence's end.
        total: the number of tokens, which is the result's length. Giving it avoids waiting for a
            GPU to read the last end. Tokens past that end count as one more sequence.

    >>> fastpe.packed_positions([0, 3, 5])
    array([0, 1, 2, 0, 1])
    """
    if tracing.is_proxy(cu_seqlens, total):
        return tracing.defer(packed_positions, cu_seqlens=cu_seqlens, total=total)
    if _is_compiled_numpy(cu_seqlens):
        ends = sys.modules["torch"].from_numpy(np.asarray(cu_seqlens))
        return packed_positions(ends, total).numpy()
    ends = _checked_integers("cu_seqlens", cu_seqlens, allow_bool=False)
    if ends.ndim != 1 or ends.shape[0] == 0:
        raise ValueError(f"cu_seqlens has shape {tuple(ends.shape)}, but needs (sequences + 1,)")
    if total is not None and not tracing.is_size(total):
        total = values.integer("total", total, 0)
    if total is None and is_tensor(ends) and _is_being_saved():
        raise ValueError("total is None, but a traced or exported program needs it: pass total")
    if total is None or _readable_now(ends):
        known = host_values(ends).astype(np.int64)
        if known[0] != 0 or (np.diff(known) < 0).any():
            raise ValueError(f"cu_seqlens is {known}, but must start at 0 and never decrease")
        if total is not None and total < known[-1]:
            raise ValueError(f"total is {total}, but cu_seqlens ends at {known[-1]}")
        total = int(known[-1]) if total is None else total

    def count(xp: ModuleType, ends: Array) -> Array:
        ends, tokens = ends.astype(_integer_dtype(xp)), xp.arange(total, dtype=_integer_dtype(xp))
        return tokens - ends[xp.searchsorted(ends, tokens, side="right") - 1]

    return _in_tensors(ends, total) if is_tensor(ends) else compute(count, ends)
