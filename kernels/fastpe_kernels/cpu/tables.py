"""Waves laid out in memory as the CPU kernel reads them."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from .. import memo
from ..plan import ITEMSIZE, Plan, Tables, Waves
from .job import PADDING, STEPS

_tables = memo.cache()


def _aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros that start on a cache line."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _padded(values: np.ndarray) -> np.ndarray:
    result = _aligned((values.size + PADDING,), values.dtype)
    result[: values.size] = values.ravel()
    return result


def _step_table(waves: Waves, dtype: str, pitch: int, paired: bool) -> np.ndarray:
    rates, sine_first = waves.rates, waves.twins and waves.twins.sine_first
    assert rates is not None
    table = _aligned((STEPS, 1 if paired else 2, pitch // ITEMSIZE[dtype]), dtype)
    exact = np.longdouble if dtype == "float64" else np.float64
    radians_per_unit = np.arctan(exact(1)) * exact(2.0**-61)
    for step, rows in enumerate(table[..., : rates.size]):
        angles = (rates * np.uint64(step)).view(np.int64).astype(exact) * radians_per_unit
        if paired:  # each sine has the sign that the even column needs
            angles = angles[::2] if sine_first else -angles[::2]
            rows[0, ::2], rows[0, 1::2] = np.cos(angles), np.sin(angles)
        else:
            rows[:] = np.cos(angles), np.sin(angles)
    return table


def lay_out(plan: Plan, pitch: int, paired: bool) -> tuple[Tables, object]:
    """The addresses of the wave tables, and what keeps them alive."""
    waves, dtype, anchored = plan.waves, plan.variant.compute, plan.variant.anchored
    if waves is None:
        return Tables(), None
    pitch = int(pitch)
    if found := _tables.get(key := (waves, dtype, pitch, paired, anchored)):
        return found
    arrays = {name: _padded(values) for name, values in waves.arrays(dtype).items()}
    if anchored:
        arrays["steps"] = _step_table(waves, dtype, pitch, paired)
    tables = Tables(**{name: values.ctypes.data for name, values in arrays.items()})
    size = sum(values.nbytes for values in arrays.values())
    return memo.remember(_tables, key, (tables, arrays), size)
