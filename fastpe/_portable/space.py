"""All that the portable backend needs of an array library and a device.

The array API covers the arithmetic, but not how to move an array to the device or to stop a
gradient. A `Space` adds those, so the same formulas serve every library. JAX's is

    Space(jnp, jnp.asarray, partial(jnp.arange, dtype="int32"), jax.lax.stop_gradient)
"""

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
    """Convert an array to that dtype in its own library, without moving it."""
    if hasattr(array, "astype"):
        return array.astype(dtype)
    # A tracer would record even a cast that changes nothing, and a runtime may copy for it.
    return array if name_of(array) == dtype else array.to(getattr(sys.modules["torch"], dtype))


def contiguous(array: Array) -> Array:
    """Return the array in C order, which takes a copy only if it has other strides."""
    if hasattr(array, "flags"):
        return array.astype(array.dtype, order="C", copy=False)
    return array.contiguous() if hasattr(array, "contiguous") else array


class Space(NamedTuple):
    #: This is the library's module. Only the functions that the array API standard shares with
    #: NumPy 1, torch, CuPy and JAX are used.
    xp: ModuleType
    #: This moves a NumPy array, or an array of the library that is elsewhere, to the device.
    put: Callable[[Array], Array]
    #: This returns `arange(n)` on the device, as int32.
    count: Callable[[int], Array]
    #: This returns the same values with no gradient.
    detach: Callable[[Array], Array] = lambda array: array
    #: If this is given, it computes the sinusoids of `Tokens` in place of the usual formulas. That
    #: is for runtimes whose integers cannot wrap or shift.
    sinusoids: Callable[..., Array] | None = None
    #: If this is given, it returns the cosines of `encoding.integer_phases(tokens)`.
    of_integers: Callable[..., Array] | None = None

    @property
    def plain_angles(self) -> bool:
        """Whether positions and indices stay single numbers, and are never cut into digits."""
        return self.sinusoids is not None

    def real(self, array: Array, dtype: str) -> Array:
        """Cast an array and then move it to the device, which may have no float64 to cast from."""
        return self.put(cast(array, dtype))
