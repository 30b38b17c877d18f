"""What the shared parts need from a target, and the typed memory access built on it."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from ..plan import ITEMSIZE, unflatten
from .values import Value, where

#: A function of `Value`s, or the same made callable from Numba code, where they are numbers.
Part = Callable[..., Any]

_Record = TypeVar("_Record")


class Machine(ABC):
    #: Whether every NaN to be rounded has 16 low zero bits, and so cannot carry into its sign.
    #: Those that arithmetic makes do, and those read from bfloat16.
    short_nans = False

    @abstractmethod
    def part(self, function: Part) -> Part:
        """Make a function of `Value`s callable from this target's kernels."""

    @abstractmethod
    def load(self, address: Value, dtype: str, lanes: int = 1) -> Value: ...

    def load_each(self, address: Value, dtype: str, lanes: int) -> Value:
        """`load` from an address that need suit only one element."""
        return self.load(address, dtype, lanes)

    @abstractmethod
    def store(self, address: Value, value: Value) -> None: ...

    @abstractmethod
    def multiply_high(self, a: Value, b: Value) -> Value:
        """The top half of the 128-bit product of two unsigned words."""

    @abstractmethod
    def nearest_integer(self, value: Value) -> Value: ...

    def any_bits(self, words: Value, mask: int) -> Value:
        """Whether any lane has a bit of the mask set."""
        return ~(functools.reduce(operator.or_, words.each()) & mask).equals(0)

    def flip_signs(self, values: Value, flips: Value) -> Value:
        """float32 values, negated where the int32 `flips` are negative."""
        return (values.view("int32") ^ flips & -(2**31)).view("float32")

    def to_int32(self, value: Value) -> Value:
        """The nearest one to a float32, saturating. Only `Variant.split` needs it."""
        raise NotImplementedError

    @abstractmethod
    def from_float16(self, bits: Value) -> Value: ...

    @abstractmethod
    def to_float16(self, value: Value) -> Value: ...

    def unzips(self, dtype: str, lanes: int) -> bool:
        """Whether converting such a vector is cheapest with its even and odd lanes apart."""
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
        """Elements of an array as stored; 16-bit floats and unsigned types as plain integers."""
        native = dtype in ("float32", "float64")
        return self.load(address, dtype if native else f"int{8 * ITEMSIZE[dtype]}", lanes)

    def widen(self, stored: Value, dtype: str, to: str) -> Value:
        """The result of `fetch` as numbers of type `to`."""
        if dtype == "float16":
            stored = self.from_float16(stored)
        elif dtype == "bfloat16":
            stored = self.from_bfloat16(stored)
        return stored.to(to, signed=dtype.startswith("int"))

    def read(self, address: Value, dtype: str, to: str, lanes: int = 1) -> Value:
        return self.widen(self.fetch(address, dtype, lanes), dtype, to)

    def write(self, address: Value, value: Value, dtype: str) -> None:
        """Store numbers as `dtype`, rounding to nearest even."""
        if dtype == "float16":
            value = self.to_float16(value)
        elif dtype == "bfloat16":
            value = self.to_bfloat16(value)
        self.store(address, value)

    def record(self, address: Value, layout: type[_Record]) -> _Record:
        """Nested named tuples of consecutive words."""
        offsets = iter(range(0, 1 << 20, 8))
        return unflatten(layout, lambda: self.load(address + next(offsets), "int64"))
