"""Moves data to a backend that the caller named, and small host arguments to a GPU.

With `backend="cuda"` and a NumPy x, for example, `through_device` uploads x, runs the kernel and
downloads the result.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from types import ModuleType

import numpy as np

from fastpe_kernels.cuda import constants, driver
from fastpe_kernels.plan import ITEMSIZE

from .._arrays.base import Library
from .._arrays.registry import LIBRARIES, compute, library_of
from .._call import oracle
from .._call.names import Array
from .._call.request import Arrays, Layout, Problem, Request, Shape
from .._plan import lowering, projection
from .._portable import operations
from .._portable.space import Space
from . import indices


def _map_arrays(request: Request, change: Callable[[Library, Array], Array]) -> Request:
    """Returns the request with `change(library, array)` in place of each input, and no `out`."""
    arrays = (a if a is None else change(library_of(a), a) for a in request.arrays)
    return request._replace(arrays=Arrays(*arrays), out=None)


def through_host(request: Request, out: Array, execute: Callable[[Request], Array]) -> None:
    """Copy a GPU's arrays to the host, run there, and copy the result to `out`."""
    on_host = _map_arrays(request, lambda library, array: library.to_host(array))
    library_of(out).assign(out, execute(on_host))


def resident(array: Array, device: int) -> constants.Constant:
    """Returns a contiguous copy on the device, kept for later calls with the same values."""
    return constants.resident(device, library_of(array).host_bits(array).tobytes())


address_on = constants.Constant.use


def wait_for_other(device: int, other: int, stream: int) -> None:
    """Waits for the stream `other`, unless it is the call's own or a graph is being captured.

    Nothing runs during a capture, so there is then nothing to wait for.
    """
    is_same = (other or driver.LEGACY_STREAM) == (stream or driver.LEGACY_STREAM)
    if not (is_same or driver.capturing(stream) or driver.capturing(other)):
        driver.wait(device, other)


def by_reference(problem: Problem, request: Request, out: Array) -> None:
    """Computes the result with the float64 oracle on the host, and rounds it into `out`."""
    request = _map_arrays(request, lambda library, array: library.host_values(array))
    indices.check(problem, request)
    exact = oracle.evaluate(problem, request)
    with np.errstate(over="ignore"):
        rounded = exact if problem.dtype == "float64" else exact.astype(np.float32)
        library_of(out).assign(out, rounded)


def portably(problem: Problem, request: Request, out: Array) -> None:
    """Fills `out` by the portable backend, in the operations of `out`'s library on its device."""

    def run(xp: ModuleType, out: Array, *arrays: Array) -> None:
        space = Space(xp, xp.asarray, lambda n: xp.arange(n, dtype="int32"))
        out[...] = operations.evaluate(space, problem, request._replace(arrays=Arrays(*arrays)))

    compute(run, out, *request.arrays)


class _Buffer:
    """A contiguous array in the driver's own memory, so that no GPU array library is needed."""

    #: If this buffer holds points that are too wide to fuse, their projection, which was computed
    #: on the host. `_Buffers.compute` returns it, since a buffer has no operations of its own.
    angles: _Buffer | None = None

    def __init__(self, shape: Shape, dtype: str, device: int) -> None:
        self.layout, self.device = lowering.contiguous(shape, dtype, device), device
        made_in = driver.incarnation(device)
        self.address = driver.allocate(device, math.prod(shape) * ITEMSIZE[dtype])
        weakref.finalize(self, driver.free, device, self.address, made_in).atexit = False


class _Buffers(Library):
    name = "driver"
    outlives_a_reset = True
    has_operations = False

    def layout(self, array: _Buffer) -> Layout:
        return array.layout

    def address(self, array: _Buffer) -> int:
        return array.address

    def empty(self, shape: Shape, dtype: str, like: _Buffer) -> _Buffer:
        return _Buffer(shape, dtype, like.device)

    def to_host(self, array: _Buffer) -> np.ndarray:
        bits = np.empty(array.layout.shape, f"i{ITEMSIZE[array.layout.dtype]}")
        driver.download(array.device, array.address, bits, 0)
        return bits

    def assign(self, target: _Buffer, host: np.ndarray) -> None:
        driver.upload(target.device, target.address, np.ascontiguousarray(host))

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        return arrays[0].angles


_BUFFERS = LIBRARIES[_Buffer] = _Buffers()


def _upload(library: Library, array: Array) -> _Buffer:
    layout = library.layout(array)
    buffer = _Buffer(layout.shape, layout.dtype, driver.current_device())
    _BUFFERS.assign(buffer, library.host_bits(array))
    return buffer


def through_device(
    problem: Problem, request: Request, out: Array, execute: Callable[[Request], Array]
) -> None:
    """Copy host arrays to the current GPU, run there, and copy the result to `out`."""
    library = library_of(out)
    there, arrays = _map_arrays(request, _upload), request.arrays
    if projection.is_needed(request.options, problem, on_gpu=True):
        angles = compute(projection.project, arrays.positions, arrays.fourier_weights, arrays.phase)
        there.arrays.positions.angles = _upload(library, angles)
    bits = library.host_bits(out)
    bits[...] = _BUFFERS.to_host(execute(there)).view(bits.dtype)
