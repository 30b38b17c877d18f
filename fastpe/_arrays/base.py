"""What an array library's adapter does."""

from __future__ import annotations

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
    """The methods that take a tape are part of every call, and put only the least on it."""

    name: str
    #: Whether new arrays of it may turn up after its GPU is reset. PyTorch's and CuPy's cannot.
    outlives_a_reset = False
    #: Whether it has array operations of its own, which the portable backend is made of.
    has_operations = True

    @abstractmethod
    def layout(self, array: Array) -> Layout: ...

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        """A contiguous array on `like`'s device."""

    @abstractmethod
    def to_host(self, array: Array) -> Array:
        """A host array of some library: the array itself, if it is one."""

    @abstractmethod
    def assign(self, target: Array, host: Array) -> None:
        """Copy in a NumPy array, or the result of a call on arrays from `to_host`."""

    @abstractmethod
    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        """`function(module, *arrays)` on the first array's device, in the library's own terms.

        The others may be None, NumPy arrays, or another library's arrays on that GPU.
        """

    def native_reader(self, array_type: type) -> Reader | None:
        """A way for native code to read such arrays without calling `layout` and `address`."""
        return None

    def is_ready(self, array: Array) -> bool:
        """Whether the kernels can use its memory as it is. Never raises."""
        return True

    def readable(self, array: Array) -> Array:
        """The array, or a view or copy of it that `is_ready`."""
        return array

    def writable(self, out: Array) -> Array:
        """The array, or a view of it that `is_ready`."""
        return out

    def stream(self, array: Array) -> int:
        return 0

    def host_bits(self, array: Array) -> np.ndarray:
        """A NumPy array with the same bits in each element."""
        return np.asarray(self.to_host(array))

    def host_values(self, array: Array) -> np.ndarray:
        return self.host_bits(array)

    def allocate(self, tape: Tape, shape: Shape, dtype: str, like: ArrayProxy) -> TracedObject:
        return tape.call(self.empty, shape, dtype, like)

    def current_stream(self, tape: Tape, like: ArrayProxy) -> TracedObject:
        return tape.call(self.stream, like)

    def check_memory(self, array: Array, name: str) -> None:
        """Raise if its memory has been freed while the array lives on."""
        return

    def guard_memory(self, tape: Tape, array: ArrayProxy, name: str) -> None:
        """`check_memory` at each replay, for an array that could fail it."""
        return

    def check_writable(self, tape: Tape, out: ArrayProxy) -> None:
        """Raise if the library forbids writing to it."""
        return

    def written(self, tape: Tape, out: ArrayProxy) -> None:
        """Tell the library that we wrote to it."""
        return
