"""Lays out a plan's waves, and their step table, in memory as the CPU kernel reads them."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from .. import memo
from ..plan import ITEMSIZE, Plan, Tables, Waves
from .job import KEPT_ANCHOR_BYTES, PADDING, STEPS, LoopConfig

_COLUMNS_AT_ONCE = 256
_tables = memo.cache()


def _aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an array of zeros that starts on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _padded(values: np.ndarray, spare: int = PADDING) -> np.ndarray:
    result = _aligned((values.size + spare,), values.dtype)
    result[: values.size] = values.ravel()
    return result


def _cosine_and_sine(phases: np.ndarray) -> np.ndarray:
    """Return the cosines and the sines of uint64 fractions of a turn, to within 3e-16.

    They come from Taylor's series about the nearest quarter turn, in plain float64 arithmetic. So,
    unlike NumPy's, they have the same bits on every platform.
    """
    quarters = (phases + np.uint64(1 << 61)) >> np.uint64(62)
    angle = (phases - (quarters << np.uint64(62))).view(np.int64) * (math.tau / 2**64)
    square, series = angle * angle, np.zeros((2, *angle.shape))
    for k in range(8, -1, -1):
        series *= square
        series += [[[(-1) ** k / math.factorial(2 * k + odd)]] for odd in (0, 1)]
    series[1] *= angle
    rotated = np.where(quarters & np.uint64(1), [-series[1], series[0]], series)
    return np.where(quarters & np.uint64(2), -rotated, rotated)


def _step_table(waves: Waves, dtype: str, pitch: int, paired: bool) -> np.ndarray:
    """Return the cosine and the sine of each column's rate times each step below `STEPS`."""
    assert waves.rates is not None
    rates, steps = waves.rates[:: 1 + paired], np.arange(STEPS, dtype=np.uint64)[:, None]
    table = _aligned((STEPS, 1 if paired else 2, pitch // ITEMSIZE[dtype]), dtype)
    if paired and not (waves.twins and waves.twins.sine_first):
        # Negate the angles, so that each sine has the sign that the even column needs.
        rates = -rates
    targets = table.reshape(STEPS, -1, 2).transpose(2, 0, 1) if paired else table.swapaxes(0, 1)
    for first in range(0, len(rates), _COLUMNS_AT_ONCE):
        some = rates[first : first + _COLUMNS_AT_ONCE]
        targets[..., first : first + len(some)] = _cosine_and_sine(some * steps)
    return table


def lay_out(plan: Plan, pitch: int, config: LoopConfig) -> tuple[Tables, object]:
    """Return the addresses of the wave tables, and an object that keeps their memory alive."""
    waves, dtype, anchored = plan.waves, plan.variant.compute, plan.variant.anchored
    if waves is None:
        return Tables(), None
    by_channel, paired = config.tiled == "by_channel", config.paired
    pitch, keeps = 0 if by_channel else int(pitch), plan.variant.keeps_anchors
    if found := _tables.get(key := (waves, dtype, pitch, paired, anchored, keeps)):
        return found
    arrays = {name: _padded(values) for name, values in waves.arrays(dtype).items()}
    if by_channel:
        # This loop needs the table transposed: each column's cosines, and then its sines.
        steps = _step_table(waves, dtype, len(waves.shifts) * ITEMSIZE[dtype], paired)
        arrays["steps"] = _padded(steps.T, STEPS)
    elif anchored:
        arrays["steps"] = _step_table(waves, dtype, pitch, paired)
    if keeps:
        # The last anchor, which is up to two rows and a tag, may end beyond the limit.
        arrays["anchors"] = _aligned((KEPT_ANCHOR_BYTES + 2 * pitch + 64,), np.uint8)
    tables = Tables(**{name: values.ctypes.data for name, values in arrays.items()})
    size = sum(values.nbytes for values in arrays.values())
    return memo.remember(_tables, key, (tables, arrays), size)
