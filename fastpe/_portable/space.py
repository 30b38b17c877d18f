"""An array library and a device: the array API, and the little that it leaves open."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from .._arrays.dtypes import short_name
from .._call.names import Array


def name_of(array: Array) -> str:
    return short_name(array.dtype)


def cast(array: Array, dtype: str) -> Array:
    """In the array's own library, wherever it is."""
    if hasattr(array, "astype"):
        return array.astype(dtype)
    return array.to(getattr(sys.modules["torch"], dtype))


class Space(NamedTuple):
    #: Only what the array API standard shares with NumPy 1, torch, CuPy and JAX is used of it.
    xp: ModuleType
    #: A NumPy array, or one of the library's from elsewhere, on the device.
    put: Callable[[Array], Array]
    #: `arange(n)` there, as int32.
    count: Callable[[int], Array]
    #: The same values, with no gradient.
    detach: Callable[[Array], Array] = lambda array: array
    #: Angles are plain float64 products, for runtimes whose integers cannot wrap or shift.
    plain_angles: bool = False

    def real(self, array: Array, dtype: str) -> Array:
        """Narrowed before it moves, since the device may have no float64."""
        return self.put(cast(array, dtype))
