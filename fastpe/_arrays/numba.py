"""The adapter for Numba device arrays, each of which carries its stream."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace

import numpy as np

from fastpe_kernels import loading
from fastpe_kernels.cuda import driver
from fastpe_kernels.errors import BackendError

from .._call.names import Array
from .._call.request import Layout, Shape
from .base import Library
from .cupy import CuPy
from .dtypes import name_of, numpy_dtype


@loading.once
def _cupy() -> ModuleType:
    try:
        import cupy
    except ImportError as error:
        raise BackendError(
            "Numba device arrays have no operations of their own, so this call needs CuPy"
        ) from error
    return cupy


class Numba(Library):
    name = "Numba"
    # Numba does not start a GPU again after `close()`, but can use one that other code has started.
    outlives_a_reset = True
    has_stream_in_arrays = True
    has_operations = False

    def __init__(self) -> None:
        self.cuda = sys.modules["numba.cuda"]

    def _device(self, array: Array) -> int:
        address = self.address(array)
        return driver.device_of(address) if address else driver.current_device()

    def layout(self, array: Array) -> Layout:
        shape, strides = tuple(map(int, array.shape)), tuple(map(int, array.strides))
        return Layout(shape, name_of(array.dtype), strides, self._device(array))

    def address(self, array: Array) -> int:
        return int(array.__cuda_array_interface__["data"][0])

    def stream(self, array: Array) -> int:
        return int(array.stream)

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        with self.cuda.gpus[self._device(like)]:
            return self.cuda.device_array(shape, numpy_dtype(dtype), stream=like.stream)

    def _span(self, array: Array) -> tuple[int, np.ndarray, np.ndarray]:
        """Downloads all the memory from the array's lowest byte to its highest, gaps included.

        Returns the device address of the lowest byte, the host copy of the bytes, and a view of
        that copy with the array's shape and strides.
        """
        layout = self.layout(array)
        reach = [(n - 1) * stride for n, stride in zip(layout.shape, layout.strides, strict=True)]
        before = -sum(each for each in reach if each < 0)
        span = np.empty(sum(map(abs, reach)) + array.dtype.itemsize, np.uint8)
        first = self.address(array) - before
        driver.download(self._device(array), first, span, self.stream(array))
        return first, span, np.ndarray(layout.shape, array.dtype, span, before, layout.strides)

    def to_host(self, array: Array) -> np.ndarray:
        # Numba's own copies refuse arrays with gaps.
        return self._span(array)[2] if array.size else np.empty(array.shape, array.dtype)

    def assign(self, target: Array, host: np.ndarray) -> None:
        if target.size:
            first, span, view = self._span(target)
            view[...] = host
            driver.upload(self._device(target), first, span, self.stream(target))

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        cupy = _cupy()

        def view(array: Array) -> Array:
            if not isinstance(array, self.cuda.devicearray.DeviceNDArray):
                return array
            memory = cupy.cuda.UnownedMemory(self.address(array), 0, array, self._device(array))
            pointer = cupy.cuda.MemoryPointer(memory, 0)
            return cupy.ndarray(array.shape, array.dtype, pointer, array.strides)

        first = arrays[0]
        # CuPy needs an object with `__cuda_stream__`, but an array on the default stream has a
        # plain 0 as its stream.
        stream = SimpleNamespace(__cuda_stream__=lambda: (0, self.stream(first)))
        with cupy.cuda.Device(self._device(first)), cupy.cuda.Stream.from_external(stream):
            result = CuPy().compute(function, *map(view, arrays))
            own = self.empty(result.shape, result.dtype.name, first)
            view(own)[...] = result
        return own
