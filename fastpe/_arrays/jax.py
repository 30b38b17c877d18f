"""The adapter for JAX arrays and tracers. No kernel takes them: see `_run/jax.py`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

import numpy as np

from .._call.names import Array
from .._call.request import Layout, Shape
from .base import Library


@contextlib.contextmanager
def standard_rules() -> Iterator[None]:
    """Suspends JAX's strict modes, which are meant to catch accidents in the caller's own code.

    Our formulas broadcast, mix types and send small constants to the device on purpose.
    """
    jax = sys.modules["jax"]
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        yield


class _Jax(Library):
    name = "JAX"

    def layout(self, array: Array) -> Layout:
        return Layout(array.shape, array.dtype.name)

    def is_ready(self, array: Array) -> bool:
        return False

    def address(self, array: Array) -> int:
        raise TypeError("a JAX array has no address that fastpe may use")

    def assign(self, target: Array, host: np.ndarray) -> None:
        raise TypeError("a JAX array cannot be written to")

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        return self.compute(lambda xp: xp.zeros(shape, dtype))

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(sys.modules["jax"].device_get(array))

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        with standard_rules():
            return function(sys.modules["jax"].numpy, *arrays)


JAX = _Jax()
