"""Whether writing `out` would disturb an input, or itself. Works on addresses, of any device."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np

from fastpe_kernels.plan import ITEMSIZE

from ._shapes import Layout


def _extent(layout: Layout, address: int) -> tuple[int, int]:
    first, last = address, address + ITEMSIZE[layout.dtype]
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if stride < 0:
            first += (size - 1) * stride
        else:
            last += (size - 1) * stride
    return first, last


def _phantom(layout: Layout, address: int) -> np.ndarray:
    """A NumPy array at that address, for its arithmetic only: it must never be read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{ITEMSIZE[layout.dtype]}",
        "shape": layout.shape,
        "strides": layout.strides,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def same_elements(a: Layout, a_address: int, b: Layout, b_address: int) -> bool:
    if (a_address, a.shape, a.dtype, a.device) != (b_address, b.shape, b.dtype, b.device):
        return False
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))


def overlap(a: Layout, a_address: int, b: Layout, b_address: int) -> bool:
    (a_first, a_last), (b_first, b_last) = _extent(a, a_address), _extent(b, b_address)
    if a_last <= b_first or b_last <= a_first or a.device != b.device or 0 in a.shape + b.shape:
        return False
    try:  # interleaved views, such as q and k of one fused tensor, share no element
        return bool(np.shares_memory(_phantom(a, a_address), _phantom(b, b_address), 10**6))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlaps_itself(layout: Layout) -> bool:
    """False if each axis steps over all that finer axes cover, as in any slice or transpose."""
    covered = ITEMSIZE[layout.dtype]
    for stride, size in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if size > 1 and stride < covered:
            return 0 not in layout.shape
        covered += (size - 1) * stride
    return False
