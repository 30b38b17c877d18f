"""The adapter for NumPy arrays, and for whatever NumPy can make one of."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from fastpe_kernels.replay import layouts
from fastpe_kernels.replay.program import Reader
from fastpe_kernels.replay.tape import Tape, TracedObject

from .._call.names import Array
from .._call.request import Layout, Shape
from .base import ArrayProxy, Library
from .dtypes import name_of, numpy_dtype

_is_writable = operator.attrgetter("flags.writeable")


class _NumPy(Library):
    name = "NumPy"

    def layout(self, array: np.ndarray) -> Layout:
        return Layout(array.shape, name_of(array.dtype), array.strides, None)

    def address(self, array: np.ndarray) -> int:
        return int(array.ctypes.data)

    def empty(self, shape: Shape, dtype: str, like: np.ndarray) -> np.ndarray:
        return np.empty(shape, numpy_dtype(dtype))  # NumPy asks for huge pages itself.

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return array

    def assign(self, target: np.ndarray, host: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            target[...] = host

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            return function(np, *arrays)

    def native_reader(self, array_type: type) -> Reader | None:
        return layouts.numpy_reader()

    def is_ready(self, array: object) -> bool:
        return type(array) is np.ndarray and array.dtype.isnative

    def readable(self, array: object) -> np.ndarray:
        array = np.asarray(array)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def writable(self, out: object) -> np.ndarray:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be an array, not {type(out).__name__}")
        out = np.asarray(out)
        return out if out.dtype.isnative else out.view(out.dtype.newbyteorder())

    def allocate(self, tape: Tape, shape: Shape, dtype: str, like: ArrayProxy) -> TracedObject:
        return tape.call(np.empty, shape, numpy_dtype(dtype))

    def check_writable(self, tape: Tape, out: ArrayProxy) -> None:
        if not tape.ask(_is_writable, out):
            raise ValueError("out is read-only: pass a writable array, or leave out unset")


NUMPY = _NumPy()


def in_byte_order(result: np.ndarray, like: object) -> np.ndarray:
    """Returns the result in the byte order of `like`, if the two have the same type of element.

    The kernels write in the machine's own order, so the bytes are swapped in place if need be.
    """
    wanted = getattr(like, "dtype", result.dtype)
    if wanted.isnative or wanted.name != result.dtype.name:
        return result
    return result.byteswap(inplace=True).view(wanted)
