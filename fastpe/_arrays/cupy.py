"""The adapter for CuPy arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from .._call.names import Array
from .._call.request import Layout, Shape
from .base import Library
from .dtypes import name_of, numpy_dtype


class CuPy(Library):
    name = "CuPy"

    def __init__(self) -> None:
        self.cupy = sys.modules["cupy"]

    def layout(self, array: Array) -> Layout:
        return Layout(array.shape, name_of(array.dtype), array.strides, array.device.id)

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def stream(self, array: Array) -> int:
        return int(self.cupy.cuda.get_current_stream(array.device.id).ptr)

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        with like.device:
            return self.cupy.empty(shape, numpy_dtype(dtype))

    def to_host(self, array: Array) -> np.ndarray:
        return array.get()

    def assign(self, target: Array, host: np.ndarray) -> None:
        with target.device:
            target[...] = self.cupy.asarray(host.astype(target.dtype, copy=False))

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        with arrays[0].device:
            return function(self.cupy, *(self._adopt(each) for each in arrays))

    def _adopt(self, array: Array) -> Array:
        if array is None or isinstance(array, self.cupy.ndarray):
            return array
        return self.cupy.asarray(array)
