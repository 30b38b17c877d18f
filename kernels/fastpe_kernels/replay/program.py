"""The format of a recording, and of what native code is told about argument types.

A program is an array of words. Each instruction is its `Op`, the register for its result, the
number of its operands, and then two words for each operand: a register and a constant, which are
added. Register 0 holds zero, and the inputs follow it. A register that holds an object holds its
address, and one that holds a real number its bits.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

HEADER_WORDS = 3
REGISTERS = 2048
MAX_OPERANDS = 256
MAX_ARGUMENTS = 96
MAX_RANK = 64
#: The most words that an array's address, shape and strides can take.
ARRAY_WORDS = 1 + 2 * MAX_RANK
#: A larger int is not replayed, so that the sum of a few cannot wrap around.
LARGEST = 1 << 60


class Op(enum.IntEnum):
    # These are guards. The third operand is the answer that was recorded. If the comparison gives
    # another, the program does not apply.
    EQUAL = enum.auto()
    LESS = enum.auto()
    EQUAL_REAL = enum.auto()
    LESS_REAL = enum.auto()
    # These compute a number from numbers.
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    REMAINDER = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    LEAST = enum.auto()
    GREATEST = enum.auto()
    RECIPROCAL = enum.auto()
    TO_REAL = enum.auto()
    TO_FLOAT32 = enum.auto()
    # These take an object. All but `RETURN` read numbers from it, and `READ` fills consecutive
    # registers, as an array argument does.
    UNBOX = enum.auto()
    UNBOX_ITEM = enum.auto()
    READ = enum.auto()
    RETURN = enum.auto()
    # These make a new object.
    BOX = enum.auto()
    BOX_REAL = enum.auto()
    TUPLE = enum.auto()
    #: Copies its first operand, a bytes object, and overwrites some words of the copy. The other
    #: operands are each word's index and its value.
    PACK = enum.auto()
    CALL = enum.auto()


class Kind(enum.IntEnum):
    """How arguments of some type are read."""

    #: The argument is part of the key, and is compared by its hash and equality.
    CONSTANT = enum.auto()
    #: An int or a float takes one input register.
    INTEGER = enum.auto()
    REAL = enum.auto()
    #: The rest are arrays, whose dtype, device and rank are part of the key. An array's inputs are
    #: the object, its address, its shape and its strides in bytes.
    NUMPY = enum.auto()
    DLPACK = enum.auto()
    DESCRIBED = enum.auto()


class Reader(NamedTuple):
    """What native code needs in order to read the arguments of one type."""

    kind: Kind
    #: For `DLPACK`: the address of the library's `dltensor_from_py_object_no_sync`.
    export: int = 0
    #: For `DESCRIBED`: a function that returns these words as bytes: a number that stands for the
    #: dtype and device, then the rank, the address, the shape and the strides. It returns None for
    #: an array that cannot be replayed.
    describe: Callable[[object], bytes | None] | None = None


class Recording(NamedTuple):
    program: bytes
    #: The objects whose addresses are in the program, which must live as long as it does.
    kept: tuple[object, ...]


class Player(NamedTuple):
    """The state of the built-in function in `interpreter.py`."""

    readers: dict[type, Reader]
    #: Returns the recordings for a key, or None if there are none.
    find: Callable[[object], tuple[Recording, ...] | None]
    #: `miss(key, packed inputs, arguments, names)` runs a call that no recording fits. The key is
    #: None if some argument could not be read. The last of the arguments were passed as keywords,
    #: with those `names`. If there were no keywords, `names` is None.
    miss: Callable[..., object]
