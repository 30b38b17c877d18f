"""Arrays of any library, brought to the host."""

from __future__ import annotations

import numpy as np

from .._arrays.registry import library_of
from .._call.names import FLOATS, Array


def on_host(name: str, array: Array) -> np.ndarray:
    """Returns the values as a NumPy array of integers or floats, which may share their memory."""
    values = np.asarray(library_of(array, name).host_values(array))
    if values.dtype.kind not in "iu" and values.dtype.name not in FLOATS:
        raise TypeError(f"{name} has dtype {values.dtype}, but must hold real numbers")
    return values
