"""The interface that the adapter of each array library implements."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from fastpe_kernels.replay.program import Reader
from fastpe_kernels.replay.tape import Tape, TracedObject

from .._call.names import Array
from .._call.request import Layout, Shape


class ArrayProxy(TracedObject):
    """An array in a call that is being recorded. Its sizes, strides and address are traced."""

    __slots__ = ("address", "layout", "library")
    library: Library
    layout: Layout
    address: int

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> object:
        return self.value.dtype


class Library(ABC):
    """The adapter of one array library, through which fastpe reads and allocates its arrays.

    The methods that take a tape are part of every call. Whatever they put on the tape runs at each
    replay, so they put as little on it as they can.
    """

    name: str
    #: Whether the library can still make arrays after its GPU is reset. PyTorch and CuPy cannot.
    outlives_a_reset = False
    #: Whether each array has a stream of its own, in place of a current one for the device.
    has_stream_in_arrays = False
    #: Whether the library has array operations of its own, which the portable backend needs.
    has_operations = True

    @abstractmethod
    def layout(self, array: Array) -> Layout: ...

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        """Returns a new, uninitialised, contiguous array on `like`'s device."""

    @abstractmethod
    def to_host(self, array: Array) -> Array:
        """Returns the array itself if it is on the host, or else a host copy in some library."""

    @abstractmethod
    def assign(self, target: Array, host: Array) -> None:
        """Copies `host` into `target`.

        `host` is a NumPy array, or the result of a call on arrays from `to_host`.
        """

    @abstractmethod
    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """Returns `function(module, *arrays)`, computed on the first array's device.

        `module` has the library's operations, as `torch` does, and the arrays are converted to its
        type. Those after the first may be None, NumPy arrays, or another library's arrays on that
        GPU.
        """

    def native_reader(self, array_type: type) -> Reader | None:
        """Returns a way for native code to read such arrays itself, or None if there is none.

        Without one, each replay calls `layout` and `address` in Python.
        """
        return None

    def is_ready(self, array: Array) -> bool:
        """Whether the kernels can use the array's memory as it is. This never raises."""
        return True

    def readable(self, array: Array) -> Array:
        """Returns the array, or a view or a copy of it for which `is_ready` holds."""
        return array

    def writable(self, out: Array) -> Array:
        """Returns `out`, or a view of it for which `is_ready` holds, but never a copy."""
        return out

    def stream(self, array: Array) -> int:
        return 0

    def host_bits(self, array: Array) -> np.ndarray:
        """Returns a NumPy array with the same bits in each element, though maybe another dtype."""
        return np.asarray(self.to_host(array))

    def host_values(self, array: Array) -> np.ndarray:
        """Returns a NumPy array with the same values, though maybe in a wider dtype."""
        return self.host_bits(array)

    def allocate(self, tape: Tape, shape: Shape, dtype: str, like: ArrayProxy) -> TracedObject:
        return tape.call(self.empty, shape, dtype, like)

    def clear(self, tape: Tape, array: TracedObject) -> None:
        tape.call(operator.setitem, array, ..., 0)

    def current_stream(self, tape: Tape, like: ArrayProxy) -> TracedObject:
        return tape.call(self.stream, like)

    def check_memory(self, array: Array, name: str) -> None:
        """Raises if the array's memory has been freed or shrunk while the array itself lives on."""
        return

    def guard_memory(self, tape: Tape, array: ArrayProxy, name: str) -> None:
        """Puts `check_memory` on the tape, if this array could fail it."""
        return

    def check_writable(self, tape: Tape, out: ArrayProxy) -> None:
        """Raises if the library forbids writing to `out`."""
        return

    def written(self, tape: Tape, out: ArrayProxy) -> None:
        """Tells the library that a kernel has written to `out`, as autograd needs to know."""
        return
