"""Chooses an adapter by an array's type, among the libraries that are already imported.

A caller who has a library's array has imported that library, so fastpe never imports one just to
test a type.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from fastpe_kernels import loading

from .._call.names import Array
from .base import Library
from .cupy import CuPy
from .jax import JAX
from .numba import Numba
from .numpy import NUMPY

#: The adapter of each type met so far.
LIBRARIES: dict[type, Library] = dict.fromkeys((np.ndarray, list, tuple, int, float), NUMPY)


def _imported(module: str, name: str) -> type | tuple[()]:
    """Returns a class for `isinstance`, without importing its module.

    If the module is not imported, or has not defined the class yet, the result is an empty tuple,
    which matches nothing.
    """
    return getattr(sys.modules.get(module), name, ())


def is_tensor(value: object) -> bool:
    return isinstance(value, _imported("torch", "Tensor"))


def is_jax(value: object) -> bool:
    return isinstance(value, _imported("jax", "Array"))


@loading.once
def _torch() -> Library:
    from .torch import TORCH

    return TORCH


def _discover(array: object) -> Library | None:
    if isinstance(array, np.ndarray) and hasattr(array, "mask"):
        return None
    if isinstance(array, (np.ndarray, np.generic, list, tuple, range)):
        return NUMPY
    if is_tensor(array):
        return _torch()
    if is_jax(array):
        return JAX
    # A subclass shares its base's adapter, so that both count as one library.
    if isinstance(array, base := _imported("cupy", "ndarray")):
        return LIBRARIES.setdefault(base, CuPy())  # type: ignore[arg-type]
    if isinstance(array, base := _imported("numba.cuda.cudadrv.devicearray", "DeviceNDArray")):
        return LIBRARIES.setdefault(base, Numba())  # type: ignore[arg-type]
    return None


def find(array: object) -> Library | None:
    library = LIBRARIES.get(type(array))
    if library is None and (library := _discover(array)) is not None:
        LIBRARIES[type(array)] = library
    return library


def library_of(array: object, name: str = "the array") -> Library:
    if library := find(array):
        return library
    if isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost: use .filled()")
    raise TypeError(
        f"{name} is a {type(array).__module__}.{type(array).__qualname__}, but must be a NumPy or "
        "CuPy array, a PyTorch tensor, a JAX array, a Numba device array or a nested list"
    )


def host_values(array: Array) -> np.ndarray:
    library = library_of(array)
    library.check_memory(array, "an input")
    return library.host_values(array)


def compute(function: Callable[..., Array], first: Array, *others: Array) -> Array:
    """Returns `function(module, *arrays)`, computed in the library and on the device of `first`."""
    library = library_of(first)

    def adoptable(array: Array) -> Array:
        own = library if array is None else library_of(array)
        stays = own is library or (library is not NUMPY and own.layout(array).device is not None)
        return array if stays else own.host_values(array)

    return library.compute(function, first, *map(adoptable, others))
