"""Rotates q and k of different lengths, when the positions, cos or sin have a row for each token.

Those rows are k's, so q gets the first or the last of them. With one query and five keys, and
`align="end"`, `positions=[7, 8, 9, 10, 11]` gives the query the positions `[11]`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..encodings import Rotary
from . import operations, tracing
from .names import Array

#: This starts the name of an argument that is for q alone.
OF_QUERIES = "q_"


def _array(given: Array) -> Array:
    return given if hasattr(given, "shape") else np.asarray(given)


def _cut(array: Array, axis: int, first: int, count: int) -> Array:
    return array[(*[slice(None)] * axis, slice(first, first + count))]


def _padded(q: Array, axis: int, count: int, before: bool) -> Array:
    """Returns q with that many tokens of zeros before or after its own."""
    library = type(q).__module__.partition(".")[0]
    xp = sys.modules["jax.numpy"] if library.startswith("jax") else np  # NumPy defers to CuPy.
    xp = sys.modules["torch"] if hasattr(q, "requires_grad") else xp
    shape = [count if k == axis else n for k, n in enumerate(q.shape)]
    zeros = xp.broadcast_to(xp.zeros_like(q.sum(axis, keepdims=True)), shape)
    return xp.concatenate([zeros, q] if before else [q, zeros], axis)


def rotate(run: Callable[..., Array], given: dict[str, Any]) -> Array:
    """Returns `run(**given)`, where `run` takes the arguments of `arguments.rotate_both`."""
    if tracing.is_proxy(*given.values()):
        return run(**given)
    names = ("positions", "coordinates", "cos", "sin")
    arrays = {name: _array(given[name]) for name in names if given[name] is not None}
    # A matrix of cos or sin has a row for each position, and not for each token.
    arrays = {name: a for name, a in arrays.items() if name not in ("cos", "sin") or a.ndim > 2}
    length, whole = (operations.length(given[name], given["seq_axis"]) for name in "qk")
    if not arrays or length is None or whole is None or length >= whole:
        return run(**given)

    q, at_end = _array(given["q"]), given["align"] == "end"
    axis, first = given["seq_axis"] % len(q.shape), whole - length if at_end else 0
    if isinstance(given["rotary"], Rotary) and given["rotary"]._follows_length:
        # The frequencies depend on the greatest of k's positions, so q must take them all.
        if given.get("out_q") is not None:
            raise ValueError(
                "out is given, but q is shorter than k and their scaling follows the positions: "
                "leave out unset, or fix the scaling with at_length()"
            )
        queries, keys = run(**given | {"q": _padded(q, axis, whole - length, at_end)})
        queries = _cut(queries, axis, first, length)
        return queries.contiguous() if hasattr(queries, "contiguous") else queries.copy(), keys

    own = {}
    for name, array in arrays.items():
        token_axes = array.ndim - (name != "positions")
        along = axis if token_axes == len(q.shape) - 1 else token_axes - 1
        fits = along >= 0 and array.shape[along] == whole
        own[OF_QUERIES + name] = _cut(array, along, first, length) if fits else array
    return run(**given, **own)
