"""The names of dtypes, which are the same in every library."""

from __future__ import annotations

import functools

import numpy as np

from fastpe_kernels import loading

from .._call.names import FLOATS


@functools.cache
def name_of(dtype: np.dtype) -> str:
    return dtype.name  # This is cached because NumPy takes a microsecond for it each time.


@loading.once
def _bfloat16() -> np.dtype:
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError(
            "dtype bfloat16 needs a PyTorch tensor, or: pip install ml_dtypes"
        ) from error
    return np.dtype(ml_dtypes.bfloat16)


def numpy_dtype(name: str) -> np.dtype:
    return _bfloat16() if name == "bfloat16" else np.dtype(name)


def short_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def float_name(dtype: object) -> str:
    """Returns the name of a floating dtype of any library, however it is spelt, or raises."""
    name = short_name(dtype)
    if name not in FLOATS:
        try:
            name = np.dtype(dtype).name  # type: ignore[call-overload]
        except TypeError:
            name = repr(dtype)
    if name not in FLOATS:
        raise TypeError(f"dtype is {name}, but must be one of {', '.join(FLOATS)}")
    return name
