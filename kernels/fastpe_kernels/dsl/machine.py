"""The operations that differ between the CPU and CUDA, behind one interface.

Both backends share the arithmetic in `parts/`, but each has its own instructions for loads, stores
and conversions. So a shared part takes a `Machine`, which each backend subclasses. This part
compiles for either:

    def double(machine: Machine, address: Value) -> None:
        x = machine.read(address, "bfloat16", "float32", lanes=8)
        machine.write(address, x * 2, "bfloat16")

`load` and `store` move bits unchanged. `read` and `write` are built on them, and also convert
between an array's dtype and the type of the arithmetic.
"""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from ..plan import ITEMSIZE, unflatten
from .values import Value, ValueLike, vector, where

#: A function of `Value`s, or the wrapper through which Numba code calls it with plain numbers.
Part = Callable[..., Any]

_Record = TypeVar("_Record")


class Machine(ABC):
    #: Whether the low 16 bits are zero in every NaN that is rounded to bfloat16. Rounding then
    #: cannot carry into the sign, so it needs no check for NaN. This holds for the NaNs that
    #: arithmetic makes, and for those that are read from bfloat16.
    short_nans = False

    @abstractmethod
    def part(self, function: Part) -> Part:
        """Make a function of `Value`s callable from this target's kernels."""

    @abstractmethod
    def load(self, address: Value, dtype: str, lanes: int = 1) -> Value: ...

    def load_each(self, address: Value, dtype: str, lanes: int) -> Value:
        """Load a vector from an address that may be aligned only for a single element."""
        return self.load(address, dtype, lanes)

    @abstractmethod
    def store(self, address: Value, value: Value) -> None: ...

    @abstractmethod
    def multiply_high(self, a: Value, b: Value) -> Value:
        """Return the top 64 bits of the 128-bit product of two unsigned words."""

    @abstractmethod
    def nearest_integer(self, value: Value) -> Value: ...

    @abstractmethod
    def inverse_sqrt(self, value: Value) -> Value: ...

    def any_bits(self, words: Value, mask: int) -> Value:
        """Return whether any lane of `words` has one of the bits of `mask` set."""
        return ~(functools.reduce(operator.or_, words.each()) & mask).equals(0)

    def flip_signs(self, values: Value, flips: Value) -> Value:
        """Negate the float32 `values` in the lanes where the int32 `flips` are negative."""
        return (values.view("int32") ^ flips & -(2**31)).view("float32")

    @abstractmethod
    def to_int32(self, value: Value) -> Value:
        """Round a float to the nearest int32, saturating. NaN gives some int32."""

    @abstractmethod
    def from_float16(self, bits: Value) -> Value: ...

    @abstractmethod
    def to_float16(self, value: Value) -> Value: ...

    def unzips(self, dtype: str, lanes: int) -> bool:
        """Return whether such a vector converts fastest with its even and odd lanes separated."""
        return False

    def from_bfloat16(self, bits: Value) -> Value:
        return (bits.to("int32", signed=False) << 16).view("float32")

    def to_bfloat16(self, value: Value) -> Value:
        bits = value.view("int32")
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        if not self.short_nans:
            rounded = where(value.equals(value), rounded, 0x7FC0)
        return rounded.to("int16")

    def fetch(self, address: Value, dtype: str, lanes: int = 1) -> Value:
        """Load array elements unconverted: 16-bit floats and unsigned types come as plain ints."""
        native = dtype in ("float32", "float64")
        return self.load(address, dtype if native else f"int{8 * ITEMSIZE[dtype]}", lanes)

    def fetch_spaced(self, address: Value, step: ValueLike, dtype: str, lanes: int) -> Value:
        """Do what `fetch` does, for elements that lie `step` bytes apart."""
        return vector([self.fetch(address + step * k, dtype) for k in range(lanes)])

    def widen(self, stored: Value, dtype: str, to: str) -> Value:
        """Convert elements of type `dtype`, as `fetch` returned them, to numbers of type `to`."""
        if dtype == "float16":
            stored = self.from_float16(stored)
        elif dtype == "bfloat16":
            stored = self.from_bfloat16(stored)
        return stored.to(to, signed=dtype.startswith("int"))

    def read(self, address: Value, dtype: str, to: str, lanes: int = 1) -> Value:
        return self.widen(self.fetch(address, dtype, lanes), dtype, to)

    def narrow(self, value: Value, dtype: str) -> Value:
        """Round numbers to `dtype`, to nearest even, and return them as `fetch` would."""
        if dtype == "float16":
            return self.to_float16(value)
        return self.to_bfloat16(value) if dtype == "bfloat16" else value

    def write(self, address: Value, value: Value, dtype: str) -> None:
        self.store(address, self.narrow(value, dtype))

    def record(self, address: Value, layout: type[_Record]) -> _Record:
        """Load consecutive int64 words into `layout`, a named tuple that may hold others."""
        offsets = iter(range(0, 1 << 20, 8))
        return unflatten(layout, lambda: self.load(address + next(offsets), "int64"))
