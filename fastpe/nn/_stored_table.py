"""Comparing a hand-written module's table, or the one in its checkpoint, with an encoding."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..analysis import identify
from ..encodings import Sinusoidal
from ..reference import concat_positional, encode

# The number of values to compare at once, which bounds the memory used.
_PIECE = 2**17
# This many rows are enough to fix a sinusoidal table's base.
_FITTED = 4096


def is_table(stored: Tensor) -> bool:
    """Return whether the tensor holds floats and has shape (S, D), (1, S, D) or (S, 1, D)."""
    return stored.is_floating_point() and (
        stored.ndim == 2 or (stored.ndim == 3 and 1 in stored.shape[:2])
    )


def is_sequence_first(stored: Tensor) -> bool:
    """Return whether the table has shape (S, 1, D), and so is added to an x of shape (S, B, D)."""
    return stored.ndim == 3 and stored.shape[0] > 1


def _rounding(pieces: tuple[Tensor, ...]) -> float:
    """Return the precision of the coarsest 16-bit type that holds every value, or else 0."""
    for dtype in (torch.bfloat16, torch.float16):
        if all(torch.equal(each.to(dtype).to(each.dtype), each) for each in pieces):
            return torch.finfo(dtype).eps
    return 0.0


def _exact_pieces(rows: int, dim: int, encoding: Any, step: int) -> Iterator[np.ndarray]:
    """Yield the encoding's table in float64, `step` rows at a time. This compiles no kernel."""
    if encoding._whole_grid:  # A grid can only be encoded whole.
        yield from np.split(encode(rows, dim, encoding), range(step, rows, step))
        return
    for first in range(0, rows, step):
        nothing = np.empty((min(step, rows - first), 0))
        yield concat_positional(nothing, dim, encoding, offset=first)


def _first_difference(table: Tensor, encoding: Any) -> str | None:
    rows, dim = table.shape
    step = max(_PIECE // dim, 1)
    pieces = table.split(step)
    rounding, amplitude = _rounding(pieces), 0.0
    for index, exact in enumerate(_exact_pieces(rows, dim, encoding, step)):
        first, stored = index * step, pieces[index].cpu().double().numpy()
        position = np.arange(len(stored))[:, None] + first + abs(encoding._start)
        amplitude = max(amplitude, np.abs(exact).max())
        # The tolerance allows for float32 angles, with which such tables are made, and for the
        # rounding of a table that has been cast to a 16-bit type since.
        wrong = ~(np.abs(stored - exact) <= (rounding + 1e-6 + 4e-7 * position) * amplitude)
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            return (
                f"row {first + row}, column {column} holds {stored[row, column]:.6f}, but "
                f"{encoding} gives {exact[row, column]:.6f}"
            )
    return None


def mismatch(stored: Tensor, encoding: Any) -> str | None:
    """Return why `stored` is not a table of the encoding, or None if it is one."""
    if not is_table(stored):
        return f"a {stored.dtype} tensor of shape {tuple(stored.shape)} is not a table of positions"
    if stored.is_meta or stored.numel() == 0:
        return None
    try:
        return _first_difference(stored.detach().flatten(0, -2), encoding)
    except ValueError as error:
        return str(error)


def encoding_of(table: Tensor) -> Sinusoidal | None:
    """Return the encoding that every row of an (S, D) table follows, or None if there is none."""
    if table.is_meta:
        return None
    # A smaller table cannot tell encodings apart, so only the usual one is tried.
    is_telling = table.shape[0] >= 3 and table.shape[1] >= 4
    found = identify(table[:_FITTED].detach()) if is_telling else Sinusoidal()
    return found if found and mismatch(table, found) is None else None
