"""The adapter for JAX arrays and tracers. No kernel takes them: see `_run/jax.py`."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from .._call.names import Array
from .._call.request import Layout, Shape
from .base import Library


class _Jax(Library):
    name = "JAX"

    def layout(self, array: Array) -> Layout:
        return Layout(array.shape, array.dtype.name)

    def is_ready(self, array: Array) -> bool:
        return False

    def address(self, array: Array) -> int:
        raise TypeError("a JAX array has no address that fastpe may use")

    def assign(self, target: Array, host: Array) -> None:
        raise TypeError("a JAX array cannot be written to")

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        return sys.modules["jax"].numpy.zeros(shape, dtype)

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        return function(sys.modules["jax"].numpy, *arrays)


JAX = _Jax()
