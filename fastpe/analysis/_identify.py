"""Recovering the `Sinusoidal` that made a checkpoint's table."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from .._call.names import LAYOUTS, Array
from ..encodings import _PRESETS, Sinusoidal
from ._fit import estimates
from ._pairs import exponent_divisor
from ._stored import StoredTable, as_matrix

_DIGITS = range(1, 11)


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def _shifts(table: StoredTable) -> tuple[int | None, ...]:
    """Returns the usual values of freq_shift that suit the table's width and its last column."""
    if table.dim % 2 == 0:
        return (None, 1)
    return (None,) if table.values[:, -1].any() else (1, 0)


def _round_bases(table: StoredTable, fitted: Sinusoidal) -> Iterator[Sinusoidal]:
    """Yields encodings with about the fitted frequencies, those with the roundest base first.

    Each freq_shift needs a different base for the same frequencies, so all of them are tried.
    """
    spellings = []
    for shift in _shifts(table):
        spelled = dataclasses.replace(fitted, freq_shift=shift)
        power = exponent_divisor(spelled, table.dim) / exponent_divisor(fitted, table.dim)
        spellings.append(dataclasses.replace(spelled, base=fitted.base**power))
    # Among equally round bases, prefer the one nearest to the default.
    spellings.sort(key=lambda each: abs(np.log(each.base / Sinusoidal().base)))
    for digits, spelled in itertools.product(_DIGITS, spellings):
        yield dataclasses.replace(spelled, base=_rounded(spelled.base, digits))


def _round_amplitudes(fitted: Sinusoidal) -> Iterator[Sinusoidal]:
    return (dataclasses.replace(fitted, amplitude=_rounded(fitted.amplitude, n)) for n in _DIGITS)


def _first(table: StoredTable, candidates: Iterable[Sinusoidal]) -> Sinusoidal | None:
    return next(filter(table.matches, candidates), None)


def _search(table: StoredTable) -> Sinusoidal | None:
    for layout, cos_first in itertools.product(LAYOUTS, (False, True)):
        order = Sinusoidal(layout=layout, cos_first=cos_first, freq_shift=_shifts(table)[0])
        for fitted in estimates(table, order):
            found = _first(table, _round_bases(table, fitted))
            if found is not None:
                return _first(table, _round_amplitudes(found)) or found
    return None


def identify(table: Array) -> Sinusoidal | None:
    """The `Sinusoidal` that a stored table was made from, or None if the table is learned.

    `table` is `(S, D)`, `(1, S, D)` or `(S, 1, D)`, of any array library. Every value is checked
    against the answer, allowing for float32 arithmetic, for rounding to float16 or bfloat16, and
    for one zeroed padding row. Where several encodings fit, the answer is a preset, or else the
    one with the shortest base and amplitude. `start` is the position of row 0, up to ±65,536.

    >>> stored = fastpe.encode(100, 64, "whisper", dtype="float16")
    >>> fastpe.analysis.identify(stored) == fastpe.Sinusoidal(layout="halves", freq_shift=1)
    True
    >>> print(fastpe.analysis.identify(np.random.default_rng(0).normal(size=(100, 64))))
    None
    """
    values = as_matrix(table)
    if not np.isfinite(values).all() or not values.any():
        return None
    stored = StoredTable(values)
    # The fit of a wrong guess may overflow. That is harmless, since `matches` then rejects it.
    with np.errstate(all="ignore"):
        return _first(stored, _PRESETS.values()) or _search(stored)
