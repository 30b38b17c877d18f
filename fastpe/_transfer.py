"""Moving data to a backend that was asked for by name, and small host arguments to a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _indices, _oracle, _plan
from ._arrays import LIBRARIES, Library, library_of
from ._request import Array, Arrays, Request
from ._shapes import Layout, Problem, Shape
from ._spec import Fourier


def _each(request: Request, change: Callable[[Library, Array], Array]) -> Request:
    arrays = (a if a is None else change(library_of(a), a) for a in request.arrays)
    return request._replace(arrays=Arrays(*arrays))


def on_host(request: Request) -> Request:
    return _each(request, lambda library, array: library.to_host(array))


def resident(array: Array, device: int) -> Any:
    """A contiguous copy on the device, kept for later calls with the same values."""
    from fastpe_kernels.cuda import constants

    return constants.resident(device, library_of(array).host_bits(array).tobytes())


def by_reference(problem: Problem, request: Request, library: Library, out: Array) -> None:
    request = _each(request, lambda library, array: library.host_values(array))
    _indices.check(problem, request)
    exact = _oracle.evaluate(problem, request)
    with np.errstate(over="ignore"):
        library.assign(out, exact if problem.dtype == "float64" else exact.astype(np.float32))


@dataclass
class _Buffer:
    """A contiguous array in the driver's own memory, so that no GPU array library is needed."""

    layout: Layout
    address: int
    angles: _Buffer | None = None


class _Buffers(Library):
    name = "driver"

    def layout(self, array: _Buffer) -> Layout:
        return array.layout

    def address(self, array: _Buffer) -> int:
        return array.address

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        return arrays[0].angles  # `through_device` has projected them on the host

    def _unused(self, *_: Any) -> Any:
        raise NotImplementedError("buffers are only passed to a launch")

    empty = to_host = assign = _unused


LIBRARIES[_Buffer] = _Buffers()


def through_device(
    problem: Problem, request: Request, library: Library, out: Array, execute: Callable[..., Array]
) -> None:
    """Copy host arrays to the current GPU, run there, and copy the result to `out`."""
    from fastpe_kernels.cuda import driver

    device = driver.current_device()
    with contextlib.ExitStack() as buffers:

        def allocate(shape: Shape, dtype: str, size: int) -> _Buffer:
            address = driver.allocate(device, size)
            buffers.callback(driver.free, device, address)
            return _Buffer(_plan.contiguous(shape, dtype, device), address)

        def upload(its: Library, array: Array) -> _Buffer:
            bits, layout = its.host_bits(array), its.layout(array)
            buffer = allocate(layout.shape, layout.dtype, bits.nbytes)
            driver.upload(device, buffer.address, np.ascontiguousarray(bits))
            return buffer

        there, arrays = _each(request, upload), request.arrays
        if isinstance(request.options.encoding, Fourier) and not _plan.fuses(
            problem.coordinates or 1, True
        ):
            angles = library.compute(_plan.project, arrays.positions, arrays.table, arrays.phase)
            there.arrays.positions.angles = upload(library, angles)
        bits = library.host_bits(out)
        result = allocate(problem.shape, problem.dtype, bits.nbytes)
        execute(there, result)
        landed = bits if bits.flags.c_contiguous else np.empty(bits.shape, bits.dtype)
        driver.download(device, result.address, landed, 0)
        if landed is not bits:
            bits[...] = landed
