"""Splitting a rotation's channels into the two members of each pair, and joining them again."""

from __future__ import annotations

from types import ModuleType

from .._call import rotations
from .._call.names import Array
from .._call.request import Problem
from ..encodings import Rotary


def split(xp: ModuleType, x: Array, rotary: Rotary, problem: Problem) -> tuple[Array, Array]:
    """Return the first channel of each rotated pair of x, and the second, as two arrays."""
    runs = rotations.runs(rotary, problem)
    if rotary.layout != "halves":
        ((first, end),) = runs
        return x[..., first:end:2], x[..., first + 1 : end : 2]
    firsts = [x[..., first : (first + end) // 2] for first, end in runs]
    seconds = [x[..., (first + end) // 2 : end] for first, end in runs]
    return join_columns(xp, firsts), join_columns(xp, seconds)


def split_table(
    xp: ModuleType, table: Array, rotary: Rotary, problem: Problem
) -> tuple[Array, Array]:
    """Return the entries of cos or sin for the first channel of each pair, and for the second."""
    if table.shape[-1] != problem.encoded:
        return table, table
    return split(xp, table, rotary, problem._replace(first=0))


def join_columns(xp: ModuleType, arrays: list[Array]) -> Array:
    """Concatenate the arrays along their last axis."""
    # PyTorch's other names for `cat` cannot take a batch of gradients, and NumPy 1 has no `concat`.
    concat = xp.cat if hasattr(xp, "cat") else xp.concatenate
    return concat(arrays, axis=-1) if len(arrays) > 1 else arrays[0]


def join(
    xp: ModuleType, firsts: Array, seconds: Array, rest: Array, rotary: Rotary, problem: Problem
) -> Array:
    """Undo `split`. The channels that are not rotated are taken from `rest`."""
    start, end = problem.first, problem.first + problem.encoded
    if rotary.layout == "halves":
        pairs = [
            slice((a - start) // 2, (b - start) // 2) for a, b in rotations.runs(rotary, problem)
        ]
        rotated = [
            half[..., each] if len(pairs) > 1 else half
            for each in pairs
            for half in (firsts, seconds)
        ]
    else:
        rotated = [
            xp.reshape(xp.stack([firsts, seconds], axis=-1), (*firsts.shape[:-1], problem.encoded))
        ]
    before = [rest[..., :start]] if start else []
    return join_columns(
        xp, [*before, *rotated, *([rest[..., end:]] if end < rest.shape[-1] else [])]
    )
