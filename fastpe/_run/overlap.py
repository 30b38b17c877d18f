"""Finds out whether writing `out` would disturb an input, or other elements of `out` itself.

Only addresses and strides are used, and no memory is read, so this works for any device.
"""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np

from fastpe_kernels.plan import ITEMSIZE
from fastpe_kernels.replay.tape import Tape, greatest, least

from .._arrays.base import ArrayProxy
from .._call.request import Layout


def _extent(array: ArrayProxy) -> tuple[int, int]:
    """Returns the address of the array's lowest byte, and the address just past its highest."""
    shape, dtype, strides, _ = array.layout
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    first = array.address + sum(least(reach, 0) for reach in reaches)
    return first, array.address + ITEMSIZE[dtype] + sum(greatest(reach, 0) for reach in reaches)


def _phantom(layout: Layout, address: int) -> np.ndarray:
    """Returns a NumPy array at that address, for `np.shares_memory` only: it must never be read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{ITEMSIZE[layout.dtype]}",
        "shape": layout.shape,
        "strides": layout.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_an_element(a: Layout, a_address: int, b: Layout, b_address: int) -> bool:
    """Whether two arrays share memory. The answer is True if NumPy finds it too hard to tell."""
    try:
        return bool(np.shares_memory(_phantom(a, a_address), _phantom(b, b_address), 10**6))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def same_elements(a: ArrayProxy, b: ArrayProxy) -> bool:
    """Whether two arrays are the same view of the same memory, as in a call that runs in place."""
    if (a.address, a.layout._replace(strides=())) != (b.address, b.layout._replace(strides=())):
        return False
    strides = zip(a.shape, a.layout.strides, b.layout.strides, strict=True)
    return all(s == t or n == 1 for n, s, t in strides)


def overlap(tape: Tape, a: ArrayProxy, b: ArrayProxy) -> bool:
    if a.layout.device != b.layout.device or 0 in a.shape + b.shape:
        return False
    (a_first, a_last), (b_first, b_last) = _extent(a), _extent(b)
    if least(a_last, b_last) <= greatest(a_first, b_first):
        return False
    # Views can interleave and still share no element, as q and k of one fused tensor do.
    return bool(tape.ask(_share_an_element, a.layout, a.address, b.layout, b.address))


def overlaps_itself(layout: Layout) -> bool:
    """Whether two elements of the array may share memory, as they do in a broadcast view.

    The answer is False if each axis steps over all that the axes with smaller strides cover, which
    holds for any slice or transpose.
    """
    covered = ITEMSIZE[layout.dtype]
    axes = zip(layout.strides, layout.shape, strict=True)
    for stride, size in sorted((abs(stride), size) for stride, size in axes if size > 1):
        if stride < covered:
            return 0 not in layout.shape
        covered += (size - 1) * stride
    return False
