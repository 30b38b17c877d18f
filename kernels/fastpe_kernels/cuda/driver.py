"""Every call to the CUDA driver. Devices are ordinals; streams and memory are plain integers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, SupportsInt

import numpy as np

from .. import loading, memo
from ..errors import BackendError
from .compiler import INSTALL, Image

#: The default stream. It is named by this handle, and not by 0, so that no build option can change
#: its meaning.
LEGACY_STREAM = 1
#: This one handle stands for a different stream in each thread.
PER_THREAD_STREAM = 2
_OLDEST_DRIVER = 12000
_PARAMETER_BUFFER, _PARAMETER_SIZE = 1, 2  # keys of cuLaunchKernel's `extra`
_FORKED = (
    "CUDA was first used before this process forked, and cannot be used after it: start worker "
    'processes with the "spawn" method, or keep their arrays on the host'
)
_REMEDIES = {
    "CUDA_ERROR_NOT_INITIALIZED": _FORKED,
    "CUDA_ERROR_NO_DEVICE": "no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_INVALID_IMAGE": f"the compiler is newer than the driver: update it, or {INSTALL}",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the driver was updated while loaded: restart the machine",
}
_REMEDIES["CUDA_ERROR_NO_BINARY_FOR_GPU"] = _REMEDIES["CUDA_ERROR_INVALID_IMAGE"]
_started_in: int | None = None
#: For each device, its primary context and that context's `incarnation`.
_contexts: dict[int, tuple[SupportsInt, int]] = {}


class Device(NamedTuple):
    name: str
    architecture: int
    multiprocessors: int
    cache_bytes: int
    driver_version: int


def _check(result: tuple[Any, ...]) -> Any:
    """Returns the value in a driver call's result, or raises `BackendError` if the call failed."""
    status, *values = result
    if status:
        name = getattr(status, "name", str(status))
        remedy = f": {_REMEDIES[name]}" if name in _REMEDIES else ""
        raise BackendError(f"the CUDA driver reported {name}{remedy}")
    return values[0] if values else None


@loading.once
def _start() -> ModuleType:
    global _started_in
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise BackendError(f"the package cuda-bindings is missing: {INSTALL}") from error
    try:
        version = _check(driver.cuDriverGetVersion())
    except (RuntimeError, OSError) as error:
        raise BackendError("no NVIDIA driver was found: install one, or use host arrays") from error
    if version < _OLDEST_DRIVER:
        raise BackendError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and "
            "fastpe needs 12.0: update the driver to release 525 or later"
        )
    _check(driver.cuInit(0))
    _started_in = os.getpid()
    return driver


def _api() -> ModuleType:
    if _started_in not in (None, os.getpid()):
        raise BackendError(_FORKED)
    return _start()


@functools.cache
def describe(device: int) -> Device:
    api = _api()
    handle, names = _check(api.cuDeviceGet(device)), api.CUdevice_attribute
    major, minor, multiprocessors, cache = (
        _check(api.cuDeviceGetAttribute(getattr(names, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))
        for name in (
            "COMPUTE_CAPABILITY_MAJOR",
            "COMPUTE_CAPABILITY_MINOR",
            "MULTIPROCESSOR_COUNT",
            "L2_CACHE_SIZE",
        )
    )
    name = _check(api.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
    version = _check(api.cuDriverGetVersion())
    return Device(name, 10 * major + minor, multiprocessors, cache, version)


def current_device() -> int:
    api = _api()
    return int(_check(api.cuCtxGetDevice())) if int(_check(api.cuCtxGetCurrent())) else 0


def device_of(address: int) -> int:
    api = _api()
    ordinal = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_check(api.cuPointerGetAttribute(ordinal, address)))


def incarnation(device: int) -> int:
    """Returns a number that changes when the device is reset, as by `numba.cuda.close()`.

    A reset destroys our modules, streams and memory, so noticing one also forgets all of those.
    """
    api = _api()
    handle = _check(api.cuDeviceGet(device))
    # The context is retained afresh, since the one that we hold must not be queried if a reset has
    # destroyed it.
    context = _check(api.cuDevicePrimaryCtxRetain(handle))
    number = int(_check(api.cuCtxGetId(context)))
    _, known = _contexts.get(device, (None, None))
    if number == known:
        _check(api.cuDevicePrimaryCtxRelease(handle))
        return number
    _contexts[device] = context, number
    if known is not None:
        _copy_stream.cache_clear()
        _function.cache_clear()
        memo.forget()
    return number


def _context(device: int) -> SupportsInt:
    """Returns the device's primary context, which CuPy, PyTorch and Numba all use."""
    if device not in _contexts:
        incarnation(device)
    return _contexts[device][0]


@contextlib.contextmanager
def _on(device: int) -> Iterator[ModuleType]:
    """Make a device current, and let this thread allocate while a graph is being captured."""
    api = _api()
    _check(api.cuCtxPushCurrent(_context(device)))
    relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = _check(api.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield api
    finally:
        api.cuThreadExchangeStreamCaptureMode(previous)
        api.cuCtxPopCurrent()


@functools.cache
def _copy_stream(device: int) -> object:
    """Returns a stream of our own, so that waiting for it waits for none of the caller's work."""
    with _on(device) as api:
        return _check(api.cuStreamCreate(int(api.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def allocate(device: int, size: int) -> int:
    with _on(device) as api:
        return int(_check(api.cuMemAlloc(max(size, 1))))


def free(device: int, address: int, made_in: int) -> None:
    """Frees memory that no kernel is still using, unless a reset has already destroyed it.

    `made_in` is the incarnation that allocated it.
    """
    if incarnation(device) == made_in:
        with _on(device) as api:
            _check(api.cuMemFree(address))


def wait(device: int, stream: int) -> None:
    """Waits for one stream. Waiting for the whole device is an error while any is captured."""
    with _on(device) as api:
        _check(api.cuStreamSynchronize(stream or LEGACY_STREAM))


def upload(device: int, address: int, host: np.ndarray, stream: int | None = None) -> None:
    """Copies to the device and waits for the copy, so that a launch on any stream sees the data."""
    with _on(device) as api:
        on = _copy_stream(device) if stream is None else stream or LEGACY_STREAM
        _check(api.cuMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, on))
        _check(api.cuStreamSynchronize(on))


def download(device: int, address: int, host: np.ndarray, stream: int) -> None:
    with _on(device) as api:
        on = stream or LEGACY_STREAM
        _check(api.cuMemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, on))
        _check(api.cuStreamSynchronize(on))


def capturing(stream: int) -> bool:
    """Returns whether the stream is being captured in a CUDA graph.

    The driver is not asked about the legacy stream, which cannot be captured: asking about it can
    break another stream's capture.
    """
    return stream > LEGACY_STREAM and bool(_check(_start().cuStreamIsCapturing(stream)))


@functools.cache
def _function(device: int, image: Image) -> object:
    with _on(device) as api:
        module = _check(api.cuModuleLoadData(image.cubin))
        return _check(api.cuModuleGetFunction(module, image.entry.encode()))


def launcher(device: int, image: Image) -> Callable[..., None]:
    """Loads a kernel, and returns a function that launches it.

    That function takes the packed words, the stream, the grid's x, y and z, and a block's x and y.
    """
    size = 8 * len(image.words)
    api, function, context = _api(), _function(device, image), _context(device)
    wanted, current, launch_kernel = int(context), api.cuCtxGetCurrent, api.cuLaunchKernel
    buffer, length = ctypes.create_string_buffer(size), ctypes.c_size_t(size)
    extra = (ctypes.c_size_t * 5)(
        _PARAMETER_BUFFER, ctypes.addressof(buffer), _PARAMETER_SIZE, ctypes.addressof(length), 0
    )
    address, lock = ctypes.addressof(extra), threading.Lock()

    def launch(arguments: bytes, stream: int, *shape: int, _keep: object = (length, extra)) -> None:
        status, found = current()
        switch = status or int(found) != wanted
        if switch:
            _check(_api().cuCtxPushCurrent(context))
        try:
            with lock:  # The driver copies the buffer during the call, with the GIL released.
                buffer.raw = arguments
                on = stream or LEGACY_STREAM
                result = launch_kernel(function, *shape, 1, 0, on, 0, address)
        finally:
            if switch:
                api.cuCtxPopCurrent()
        if result[0]:
            _check(result)

    return launch
