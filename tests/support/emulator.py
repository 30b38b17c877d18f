"""A stand-in for the CUDA driver's API whose launches run PTX on the CPU, and a CuPy to go with it.

Planning, compiling, grids, argument packing and `driver.py` itself are the production code.
"""

import collections
import contextlib
import ctypes
import operator
import sys
import types
import weakref
from typing import NamedTuple
from unittest import mock

import numpy as np

from fastpe_kernels import memo
from fastpe_kernels.cuda import compiler, constants, driver

from .executor import Fault, Region, execute

_COUNTED_BYTES = 1 << 26  # larger allocations stay untouched, and so cost no memory


class Launched(NamedTuple):
    device: int
    stream: int
    blocks: int
    threads: int
    ptx: str
    cubin: bytes
    executed: int


class Memory:
    """Starts `skew` bytes past a multiple of 256, as a view into a real allocation may."""

    def __init__(self, emulator, size, device, skew=0):
        raw = np.empty(size + 512, np.uint8)
        self.bytes = raw[-raw.ctypes.data % 256 + skew :][:size]
        self.ptr, self.device, self.writes = self.bytes.ctypes.data, device, None
        if size <= _COUNTED_BYTES:
            self.bytes[:], self.writes = 0xFF, np.zeros(size, np.uint8)  # NaN, until written
        emulator.memory[id(self)] = self

    def region(self):
        return Region(
            self.ptr, self.bytes.size, 0 if self.writes is None else self.writes.ctypes.data
        )


class Emulator:
    def __init__(self, api, architecture, multiprocessors):
        self.api, self.architecture, self.multiprocessors = api, architecture, multiprocessors
        self.memory, self.owned, self.images = weakref.WeakValueDictionary(), {}, {}
        self.contexts, self.streams = [0], {}  # context 100 + n is device n's
        self.launches, self.waits, self.captured, self.version = [], [], set(), 13000
        self.resets = self.retained = 0
        self.edit = lambda ptx: ptx  # for planting faults
        self.pick = lambda blocks: [range(blocks)]  # for grids too large to run whole

    def __getattr__(self, name):
        if name.startswith("cu"):
            raise AttributeError(f"the emulator has no {name}")
        return getattr(self.api, name)  # the real enumerations

    def _device(self):
        if not self.contexts[-1]:
            raise Fault("no context is current")
        return self.contexts[-1] - 100

    def _find(self, address, size=0):
        inside = (
            m for m in self.memory.values() if m.ptr <= address <= m.ptr + m.bytes.size - size
        )
        return next(inside)

    def reset(self):
        """As `numba.cuda.close()`: the handle of the context stays, and all that it held goes."""
        self.resets += 1
        self.owned.clear()

    def _alive(self, made_in):
        if made_in != self.resets:
            raise Fault("a handle from before the device was reset")

    def cuInit(self, flags):
        return (0,)

    def cuDriverGetVersion(self):
        return 0, self.version

    def cuDeviceGet(self, ordinal):
        return 0, ordinal

    def cuDeviceGetName(self, length, device):
        return 0, b"emulated\0  "

    def cuDeviceGetAttribute(self, attribute, device):
        major, minor = divmod(self.architecture, 10)
        known = {"MAJOR": major, "MINOR": minor, "COUNT": self.multiprocessors, "SIZE": 1 << 20}
        return 0, known[attribute.name.rpartition("_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return 0, 100 + device

    def cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1
        return (0,)

    def cuCtxGetId(self, context):
        return 0, context + 1000 * self.resets

    def cuCtxGetCurrent(self):
        return 0, self.contexts[-1]

    def cuCtxGetDevice(self):
        return 0, self._device()

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (0,)

    def cuCtxPopCurrent(self):
        return 0, self.contexts.pop()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return 0, mode

    def cuStreamCreate(self, flags):
        return 0, ("private" if flags == 1 else "blocking", self.resets)

    def cuStreamSynchronize(self, stream):
        if stream in self.captured:
            raise Fault("a wait for a stream that is being captured")
        if isinstance(stream, tuple):
            stream, made_in = stream
            self._alive(made_in)
        self.waits.append(stream)
        return (0,)

    def cuStreamIsCapturing(self, stream):
        return 0, stream in self.captured

    def cuPointerGetAttribute(self, attribute, address):
        return 0, self._find(address).device

    def cuMemAlloc(self, size):
        memory = Memory(self, size, self._device())
        self.owned[memory.ptr] = memory
        return 0, memory.ptr

    def cuMemFree(self, address):
        del self.owned[address]
        return (0,)

    def cuMemcpyHtoDAsync(self, device, host, size, stream):
        self._find(device, size)
        ctypes.memmove(device, host, size)
        return (0,)

    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        self._find(device, size)
        ctypes.memmove(host, device, size)
        return (0,)

    def cuModuleLoadData(self, cubin):
        return 0, (self._device(), self.images[cubin], self.resets)

    def cuModuleGetFunction(self, module, name):
        assert name + b"\0" in module[1].cubin
        return 0, module

    def cuLaunchKernel(self, function, x, y, z, tx, ty, tz, shared, stream, params, extra):
        device, image, made_in = function
        self._alive(made_in)
        if device != self._device():
            raise Fault("the function was loaded on another device than the current one")
        shape, blocks, threads = (x, y, z, tx, ty), x * y * z, tx * ty
        # 256 threads is the most that fit whatever registers each takes.
        if min(shape) < 1 or x >= 2**31 or max(y, z) >= 2**16 or threads > 256 or tz != 1:
            raise Fault(f"a grid of {x, y, z} blocks of {tx, ty, tz} threads")
        first, buffer, second, size, end = (ctypes.c_size_t * 5).from_address(extra)
        keys = (
            self.api.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT,
            self.api.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT,
        )
        assert (first, second, end, params, shared) == (*keys, 0, 0, 0)
        arguments = ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value)
        regions = [memory.region() for memory in self.memory.values() if memory.device == device]
        ptx = self.edit(image.ptx)
        executed = sum(execute(ptx, arguments, each, shape, regions) for each in self.pick(blocks))
        self.launches.append(Launched(device, stream, blocks, threads, ptx, image.cubin, executed))
        return (0,)


def _cupy(emulator):
    """As much of CuPy as fastpe uses, over emulated memory."""
    cupy = types.ModuleType("cupy")
    current = [0]

    class Device:
        def __init__(self, ordinal):
            self.id = ordinal

        def __enter__(self):
            current.append(self.id)

        def __exit__(self, *_):
            current.pop()

    def by_numpy(function):
        return lambda *given: asarray(np.asarray(function(*(getattr(a, "view", a) for a in given))))

    class ndarray:
        def __init__(self, memory, view):
            self.memory, self.view, self.device = memory, view, Device(memory.device)
            self.shape, self.strides, self.dtype, self.ndim = (
                view.shape,
                view.strides,
                view.dtype,
                view.ndim,
            )
            self.data = types.SimpleNamespace(ptr=view.ctypes.data if view.size else 0)

        def get(self):
            return self.view.copy()

        def __getitem__(self, index):
            return ndarray(self.memory, self.view[index])

        def __setitem__(self, index, value):
            self.view[index] = getattr(value, "view", value)

        def astype(self, dtype, copy=True):
            return asarray(self.view.astype(dtype))

        def __matmul__(self, other):
            return asarray(self.view @ other.view)

        def __iadd__(self, other):
            self.view += other.view
            return self

        __add__, __ge__, __and__, any, reshape = map(
            by_numpy, (operator.add, operator.ge, operator.and_, np.any, np.reshape)
        )
        T = property(lambda self: ndarray(self.memory, self.view.T))

    def empty(shape, dtype):
        memory = Memory(emulator, int(np.prod(shape)) * np.dtype(dtype).itemsize, current[-1])
        return ndarray(memory, memory.bytes.view(dtype).reshape(shape))

    def asarray(host):
        array = empty(host.shape, host.dtype)
        array.view[...] = host
        return array

    def get_current_stream(device):
        return types.SimpleNamespace(ptr=emulator.streams.get(device, 0))

    cupy.ndarray, cupy.empty, cupy.asarray, cupy.float64 = ndarray, empty, asarray, np.float64
    cupy.isfinite = by_numpy(np.isfinite)
    cupy.cuda = types.SimpleNamespace(Device=Device, get_current_stream=get_current_stream)
    return cupy


def _forget():
    memo.forget()
    constants._captured.clear()
    for each in vars(driver).values():
        if hasattr(each, "cache_clear"):
            each.cache_clear()


@contextlib.contextmanager
def emulated(architecture=90, multiprocessors=1, version=13000):
    """One multiprocessor by default, so that small arrays get the launch shapes of large ones."""
    import cuda.bindings.driver

    emulator = Emulator(cuda.bindings.driver, architecture, multiprocessors)
    emulator.cupy, emulator.version, compile_image = _cupy(emulator), version, compiler.image

    def image(*key):
        found = compile_image(*key)
        emulator.images[found.cubin] = found
        return found

    _forget()
    real_cupy = sys.modules.get("cupy")
    try:
        sys.modules["cupy"] = emulator.cupy
        with (
            mock.patch.object(compiler, "image", image),
            mock.patch.multiple(constants, _unused=collections.deque(), _waiting={}, _spare={}),
            mock.patch.object(driver, "_contexts", {}),
            mock.patch.object(driver, "_started_in", None),
        ):
            with mock.patch.object(cuda.bindings, "driver", emulator):
                driver._start()
            yield emulator
    finally:
        del sys.modules["cupy"]
        if real_cupy is not None:
            sys.modules["cupy"] = real_cupy
        _forget()
