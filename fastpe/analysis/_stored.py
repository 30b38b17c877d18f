"""A stored table, and how far rounding can have moved it from its formula."""

from __future__ import annotations

import numpy as np

from .. import reference
from .._call.names import Array
from ..encodings import Sinusoidal
from ._inputs import on_host
from ._pairs import exponent_divisor, has_lone_column, pair_columns

# The largest relative error of one rounding to float32.
_FLOAT32 = 2.0**-24
# This many rows are enough to measure the frequencies.
_HEAD = 256
# The number of values to compare at once, which bounds the memory used.
_CHUNK = 2**18


def as_matrix(table: Array) -> np.ndarray:
    """Returns the table in float64 with shape `(S, D)`, or raises if its shape is unusable."""
    values = on_host("table", table)
    shape = values.shape
    if values.ndim == 3 and 1 in shape[:2]:
        values = values.reshape(shape[0] * shape[1], shape[2])
    if values.ndim != 2:
        raise ValueError(f"table has shape {shape}, but must be (S, D), (1, S, D) or (S, 1, D)")
    if values.shape[0] < 3 or values.shape[1] < 4:
        raise ValueError(
            f"table has shape {shape}, too small to tell encodings apart: "
            "pass at least 3 positions and 4 channels"
        )
    return values.astype(np.float64, copy=False)


@np.errstate(over="ignore")
def _rounding(values: np.ndarray) -> float:
    """Returns the relative rounding error of the coarsest float type that holds every value.

    The dtype would not tell: whisper-tiny keeps float16 values in a float32 tensor.
    """
    used = np.bitwise_or.reduce(values.astype(np.float32).view(np.uint32), axis=None)
    if not used & 0xFFFF:  # bfloat16 leaves float32's last 16 bits empty, and float16 its last 13
        return 2.0**-8
    return _FLOAT32 if used & 0x1FFF else 2.0**-11


class StoredTable:
    """A finite float64 `(S, D)` table that is not all zeros."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.dim = values.shape[1]
        self.rounding = _rounding(values)
        #: The rows that must follow the formula: all but one zeroed padding row.
        self.rows = np.delete(np.arange(len(values)), np.flatnonzero(~values.any(axis=1))[:1])
        self.head = self.rows[:_HEAD]
        spread = np.linspace(0, len(self.rows) - 1, 64).astype(int)
        #: A few rows that are spread over the whole table.
        self.sample = np.unique(self.rows[spread])

    def tolerance(self, encoding: Sinusoidal, rows: np.ndarray) -> np.ndarray:
        """Returns each value's largest error from being computed in float32 and then stored."""
        sines, cosines = pair_columns(encoding, self.dim)
        pair = np.full(self.dim, self.dim // 2 * has_lone_column(encoding, self.dim))
        pair[sines] = pair[cosines] = np.arange(self.dim // 2)
        exponent = pair * np.log(encoding.base) / exponent_divisor(encoding, self.dim)
        angle = np.abs(rows + encoding.start)[:, None] * np.exp(-exponent)
        # exp() turns the absolute error of its float32 argument into a relative one.
        computed = _FLOAT32 * (8 + angle * (6 + 4 * np.abs(exponent)))
        # Allow two roundings, since a table may have been scaled or converted again. Tiny values in
        # a 16-bit table may also be off by float16's smallest step.
        stored = 2 * self.rounding * np.abs(self.values[rows])
        subnormal = 2.0**-24 if self.rounding > _FLOAT32 else 0.0
        return np.asarray(abs(encoding.amplitude) * computed + stored + subnormal)

    def _rows_match(self, encoding: Sinusoidal, rows: np.ndarray) -> bool:
        error = np.abs(reference.encode(rows, self.dim, encoding) - self.values[rows])
        return bool((error <= self.tolerance(encoding, rows)).all())

    def matches(self, encoding: Sinusoidal) -> bool:
        """Returns whether all values fit the encoding. A sample goes first, to reject quickly."""
        chunks = np.array_split(self.rows, -(-self.values.size // _CHUNK))
        return all(self._rows_match(encoding, rows) for rows in (self.sample, *chunks))
