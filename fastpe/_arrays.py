"""What an array library's adapter does, NumPy's, and choosing one by an array's type."""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fastpe_kernels.plan import Launch

from ._request import FLOATS, Array
from ._shapes import Layout, Shape

Shortcut = Callable[[Array, int], Array]


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # takes NumPy a microsecond each time


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError(
            "dtype bfloat16 needs a PyTorch tensor, or: pip install ml_dtypes"
        ) from error
    return np.dtype(ml_dtypes.bfloat16)


def dtype_name(dtype: Any) -> str:
    """The name of a floating dtype of any library."""
    name = str(dtype).removeprefix("torch.")
    if name not in FLOATS:
        try:
            name = np.dtype(dtype).name
        except TypeError:
            name = repr(dtype)
    if name not in FLOATS:
        raise TypeError(f"dtype is {name}, but must be one of {', '.join(FLOATS)}")
    return name


class Library(ABC):
    name: str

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
        """`function(module, *arrays)` on the first array's device, in the library's own terms."""

    def readable(self, array: Array) -> Array:
        """The array, or a copy whose memory holds its values as the kernels read them."""
        return array

    def stream(self, array: Array) -> int:
        return 0

    def check_writable(self, out: Array) -> None:
        """Raise if the library forbids writing to it."""
        return

    def written(self, out: Array) -> None:
        """Tell the library that we wrote to it."""
        return

    def host_bits(self, array: Array) -> np.ndarray:
        """A NumPy array with the same bits in each element."""
        return np.asarray(self.to_host(array))

    def host_values(self, array: Array) -> np.ndarray:
        return self.host_bits(array)

    def signature(self, array: Array) -> Hashable:
        """All that a plan depends on, or None if the array needs more than a launch."""
        return self, self.layout(array)

    def shortcut(self, like: Array, launch: Launch, start: int) -> Shortcut:
        """`run(x, offset)` for arrays with the signature of `like`."""
        shape, dtype, *_ = self.layout(like)

        def run(x: Array, offset: int) -> Array:
            out = self.empty(shape, dtype, x)
            launch(self.stream(x), offset + start, self.address(out), self.address(x))
            return out

        return run


class _NumPy(Library):
    name = "NumPy"

    def layout(self, array: Array) -> Layout:
        return Layout(array.shape, name_of(array.dtype), array.strides, None)

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        return np.empty(shape, numpy_dtype(dtype))  # NumPy asks for huge pages itself

    def to_host(self, array: Array) -> Array:
        return array

    def assign(self, target: Array, host: Array) -> None:
        with np.errstate(over="ignore"):
            target[...] = host

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            return function(np, *(a if a is None else library_of(a).host_values(a) for a in arrays))

    def readable(self, array: Array) -> Array:
        array = np.asarray(array)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())

    def check_writable(self, out: Array) -> None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be an array, not {type(out).__name__}")
        if not out.flags.writeable:
            raise ValueError("out is read-only: pass a writable array, or leave out unset")

    def signature(self, array: Array) -> Hashable:
        return None  # `_shortcuts.repeat` makes its own, for plain arrays

    def shortcut(self, like: Array, launch: Launch, start: int) -> Shortcut:
        shape, dtype, empty = like.shape, like.dtype, np.empty

        def run(x: Array, offset: int) -> Array:
            out = empty(shape, dtype)
            launch(0, offset + start, out, x)
            return out

        return run


NUMPY = _NumPy()
#: The adapter of each type met so far.
LIBRARIES: dict[type, Library] = dict.fromkeys((np.ndarray, list, tuple, int, float), NUMPY)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _discover(array: Array, name: str) -> Library:
    if isinstance(array, np.ndarray) and hasattr(array, "mask"):
        raise TypeError(f"{name} is a masked array, whose mask would be lost: use .filled()")
    if isinstance(array, (np.ndarray, np.generic, list, tuple, range)):
        return NUMPY
    if is_tensor(array):
        from ._torch.library import TORCH

        return TORCH
    for module, kind, adapter in (
        ("cupy", "ndarray", "CuPy"),
        ("numba.cuda.cudadrv.devicearray", "DeviceNDArray", "Numba"),
    ):
        if isinstance(array, getattr(sys.modules.get(module), kind, ())):
            from . import _device_arrays

            # A subclass shares its base's adapter, so that both count as one library.
            base = getattr(sys.modules[module], kind)
            return LIBRARIES.setdefault(base, getattr(_device_arrays, adapter)())
    raise TypeError(
        f"{name} is a {type(array).__module__}.{type(array).__qualname__}, but must be a NumPy or "
        "CuPy array, a PyTorch tensor, a Numba device array or a nested list"
    )


def library_of(array: Array, name: str = "the array") -> Library:
    library = LIBRARIES.get(type(array))
    if library is None:
        library = LIBRARIES[type(array)] = _discover(array, name)
    return library
