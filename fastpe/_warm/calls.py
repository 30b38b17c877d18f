"""The calls that `fastpe warm` makes for each `--op`. docs/deployment.md lists them for users."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from ..additive import add_positional, embed, encode
from ..rotation import apply_rotary, apply_rotary_qk

#: At an odd width one sine has no cosine beside it, which takes other kernels.
_WIDTHS = (16, 15)
_DROPOUTS = (0.0, 0.1)
_POSITIONS = np.arange(4, dtype=np.int64)


def _add(dtype: str) -> None:
    for width, dropout in itertools.product(_WIDTHS, _DROPOUTS):
        add_positional(np.zeros((2, 4, width), dtype), dropout=dropout)


def _embed(dtype: str) -> None:
    for width, dropout in itertools.product(_WIDTHS, _DROPOUTS):
        embed(_POSITIONS, np.zeros((4, width), dtype), dropout=dropout)


def _encode(dtype: str) -> None:
    for width in _WIDTHS:
        for positions in (4, _POSITIONS, _POSITIONS.astype(np.float32)):
            encode(positions, width, dtype=dtype)
        # The backward pass of real positions makes this call, for the slope of each column.
        encode(_POSITIONS.astype(np.float64), width, dtype=np.promote_types(dtype, np.float32))


def _rotary(dtype: str) -> None:
    x = np.zeros((2, 2, 4, 16), dtype)
    for positions in (None, _POSITIONS):
        apply_rotary(x, positions=positions)
        apply_rotary_qk(x, x, positions=positions)


BY_OPERATION: dict[str, Callable[[str], None]] = {
    "add": _add,
    "embed": _embed,
    "encode": _encode,
    "rotary": _rotary,
}
