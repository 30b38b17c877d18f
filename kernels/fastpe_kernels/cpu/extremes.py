"""The built-in function `extremes(address, itemsize, signed, *shape, *strides)`.

It returns the least and the greatest element of an integer array, which must not be empty. Both are
clipped to the range from `-LARGEST` to `LARGEST`. For a few ids, it takes a hundredth of the time
that NumPy does.
"""

from __future__ import annotations

from ..dsl.machine import Part
from ..replay.program import LARGEST, MAX_RANK
from . import cpython as py
from .routines import routine

# The number of arguments that come before the shape.
_LEADING = 3
int8, int16, int32, int64 = map(py.loader, ("int8", "int16", "int32", "int64"))


@routine
def _element(at: int, itemsize: int, signed: int) -> int:
    if itemsize == 8:
        value = int64(at)
        return LARGEST if value < 0 and not signed else max(-LARGEST, min(value, LARGEST))
    value = int32(at) if itemsize == 4 else int16(at) if itemsize == 2 else int8(at)
    return value if signed else value & ((1 << 8 * itemsize) - 1)


def build() -> Part:
    for_arguments, for_index = py.stack(_LEADING + 2 * MAX_RANK), py.stack(MAX_RANK + 2)

    def extremes(_state: int, arguments: int, count: int, _names: int) -> int:
        given, index, rank = for_arguments(), for_index(), (count - _LEADING) // 2
        for k in range(count):
            py.put(given, k, py.int_value(py.get(arguments, k)))
        at, itemsize, signed = py.get(given, 0), py.get(given, 1), py.get(given, 2)
        shape, strides = given + 8 * _LEADING, given + 8 * (_LEADING + rank)
        for k in range(rank):
            py.put(index, k, 0)
            if not py.get(strides, k):  # A broadcast axis repeats its first element.
                py.put(shape, k, 1)
        length, step = (py.get(shape, rank - 1), py.get(strides, rank - 1)) if rank else (1, 0)
        least, greatest, more = LARGEST, -LARGEST, True
        while more:
            for k in range(length):
                value = _element(at + k * step, itemsize, signed)
                least, greatest = min(least, value), max(greatest, value)
            axis = rank - 2  # Count through the outer axes like an odometer.
            while axis >= 0 and py.get(index, axis) == py.get(shape, axis) - 1:
                at -= py.get(index, axis) * py.get(strides, axis)
                py.put(index, axis, 0)
                axis -= 1
            more = axis >= 0
            if more:
                at += py.get(strides, axis)
                py.put(index, axis, py.get(index, axis) + 1)

        py.put(index, 0, py.new_int(least))
        py.put(index, 1, py.new_int(greatest))
        result = py.tuple_of(index, 2) if py.get(index, 0) and py.get(index, 1) else 0
        py.release(py.get(index, 0))
        py.release(py.get(index, 1))
        return result

    return extremes
