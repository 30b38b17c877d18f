"""Native code that reads a call's arguments into a key and the input registers.

A replay must find its recording and its inputs without running any Python. The *key* holds what a
recording is specific to: types, ranks, dtypes, devices and constants. The *registers* hold what may
differ from call to call: ints, floats, and each array's address, shape and strides. For
`f(x, offset=7)`, where x is a float32 NumPy array of shape (2, 8), they are:

    key       = (the bytes of [ndarray, 2, 0, int], ("offset",), dtype("float32"))
    registers = [0, x, x's address, 2, 8, 32, 4, 7]

The two words after an array's type in the key are its *tags*, which `read_array` explains. In these
routines, every Python object and every buffer is an int that holds its address.
"""

from __future__ import annotations

import ctypes

from ..cpu import cpython as py
from ..cpu import vectors
from ..cpu.cpython import cpu
from ..cpu.routines import routine
from .layouts import DLTensor, NumPyArray
from .program import ARRAY_WORDS, LARGEST, MAX_ARGUMENTS, MAX_RANK, REGISTERS, Kind, Reader

#: These are returned in place of a rank or a key. `UNREADABLE` means that the call cannot be
#: replayed, and `RAISED` that a Python exception is set.
UNREADABLE, RAISED = -1, -2

_KIND, _EXPORT, _DESCRIBE = map(Reader._fields.index, ("kind", "export", "describe"))
_CONSTANT, _INTEGER, _REAL = map(int, (Kind.CONSTANT, Kind.INTEGER, Kind.REAL))
_NUMPY, _DLPACK = int(Kind.NUMPY), int(Kind.DLPACK)

word, half_word, byte = map(py.loader, ("int64", "int32", "uint8"))
bits_of = cpu.part(lambda real: real.view("int64"))
export = cpu.part(
    lambda function, array, into: vectors.invoke(function, array, into, result="int32")
)
tensor_memory, one_word = py.stack(ctypes.sizeof(DLTensor) // 8), py.stack(1)
tag_memory, object_memory = py.stack(3 * MAX_ARGUMENTS), py.stack(2 + MAX_ARGUMENTS)


def _offsets(structure: type[ctypes.Structure], *fields: str) -> tuple[int, ...]:
    return tuple(getattr(structure, field).offset for field in fields)


_DATA, _RANK, _SHAPE, _STRIDES, _DTYPE = _offsets(
    NumPyArray, "data", "rank", "shape", "strides", "dtype"
)
_DL_DATA, _DL_SKIP, _DL_DEVICE, _DL_RANK, _DL_BITS, _DL_SHAPE, _DL_STRIDES = _offsets(
    DLTensor, "data", "byte_offset", "device_type", "rank", "bits", "shape", "strides"
)


@routine
def _fill(into: int, address: int, rank: int, shape: int, strides: int, unit: int) -> int:
    """Writes an array's address, shape and strides at `into`, and returns its rank or UNREADABLE.

    Each stride is multiplied by `unit`, to give bytes.
    """
    if rank > MAX_RANK or (rank and not strides):
        return UNREADABLE
    py.put(into, 0, address)
    for k in range(rank):
        py.put(into, 1 + k, py.get(shape, k))
        py.put(into, 1 + rank + k, py.get(strides, k) * unit)
    return rank


@routine
def reader_of(readers: int, argument: int) -> tuple[int, int]:
    """Returns the argument's type, and the `Reader` for that type or 0 if it has none."""
    its_type = py.type_of(argument)
    py.release(its_type)  # The argument keeps its type alive.
    return its_type, py.dict_item(readers, its_type)


@routine
def read_array(reader: int, array: int, into: int, tags: int) -> int:
    """Writes an array's address, shape and strides at `into`, and returns its rank.

    It also writes two words at `tags`, which go in the key. They differ between arrays of different
    ranks, dtypes or devices. The exception is NumPy's dtype, an object that `read_all` adds to the
    key itself. On failure the result is `UNREADABLE` or `RAISED`.
    """
    kind = py.int_value(py.tuple_item(reader, _KIND))
    if kind == _NUMPY:
        rank = half_word(array + _RANK)
        py.put(tags, 0, rank)
        py.put(tags, 1, 0)
        return _fill(
            into, word(array + _DATA), rank, word(array + _SHAPE), word(array + _STRIDES), 1
        )
    if kind == _DLPACK:
        tensor = tensor_memory()
        if export(py.int_value(py.tuple_item(reader, _EXPORT)), array, tensor):
            # The error comes from C++, and is about a tensor with no memory. It is safe to drop,
            # because it can never be one that a signal handler raised.
            py.clear_error()
            return UNREADABLE
        py.put(tags, 0, word(tensor + _DL_RANK))  # This word holds the dtype too.
        py.put(tags, 1, word(tensor + _DL_DEVICE))  # This holds the device's type and number.
        address, rank = (
            word(tensor + _DL_DATA) + word(tensor + _DL_SKIP),
            half_word(tensor + _DL_RANK),
        )
        shape, strides = word(tensor + _DL_SHAPE), word(tensor + _DL_STRIDES)
        return _fill(into, address, rank, shape, strides, byte(tensor + _DL_BITS) // 8)
    py.put(tags, 0, array)
    packed = py.vectorcall(py.tuple_item(reader, _DESCRIBE), tags, 1, 0)
    if not packed:
        return RAISED
    rank = UNREADABLE
    if packed != py.none():
        words = py.bytes_content(packed)
        py.put(tags, 0, py.get(words, 0))
        axes = py.get(words, 1)
        py.put(tags, 1, axes)
        rank = _fill(into, py.get(words, 2), axes, words + 8 * 3, words + 8 * (3 + axes), 1)
    py.release(packed)
    return rank


@routine
def read_all(
    readers: int, arguments: int, count: int, names: int, registers: int
) -> tuple[int, int]:
    """Reads every argument, and returns a new key and the number of registers filled.

    The key is a tuple: the bytes of the types and the arrays' tags, then the keywords' `names`,
    then the constants. On failure, `UNREADABLE` or `RAISED` is returned in its place.
    """
    tags, objects, overflow = tag_memory(), object_memory(), one_word()
    tagged, constants, filled = 0, 2, 1
    py.put(objects, 1, names)
    py.put(registers, 0, 0)
    for k in range(count):
        argument = py.get(arguments, k)
        its_type, reader = (0, 0) if argument == py.none() else reader_of(readers, argument)
        if k == MAX_ARGUMENTS or filled + 1 + ARRAY_WORDS > REGISTERS or (its_type and not reader):
            return UNREADABLE, 0
        py.put(tags, tagged, its_type)
        tagged += 1
        if not reader:
            continue
        kind = py.int_value(py.tuple_item(reader, _KIND))
        if kind == _CONSTANT:
            py.put(objects, constants, argument)
            constants += 1
        elif kind == _INTEGER:
            value = py.int_value_or_overflow(argument, overflow)
            if half_word(overflow) or not -LARGEST < value < LARGEST:
                return UNREADABLE, 0
            py.put(registers, filled, value)
            filled += 1
        elif kind == _REAL:
            py.put(registers, filled, bits_of(py.float_value(argument)))
            filled += 1
        else:
            py.put(registers, filled, argument)
            rank = read_array(reader, argument, registers + 8 * (filled + 1), tags + 8 * tagged)
            if rank < 0:
                return rank, 0
            tagged, filled = tagged + 2, filled + 2 + 2 * rank
            if kind == _NUMPY:
                py.put(objects, constants, word(argument + _DTYPE))
                constants += 1
    py.put(objects, 0, 0 if py.failed() else py.new_bytes(tags, 8 * tagged))
    key = py.tuple_of(objects, constants) if py.get(objects, 0) else 0
    py.release(py.get(objects, 0))
    return key if key else RAISED, filled
