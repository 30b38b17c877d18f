"""Where an array can live: a library on a device. Each takes NumPy arrays, strides and all."""

import ml_dtypes
import numpy as np
import pytest

from .emulator import Memory

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = ("float16", "bfloat16", "float32", "float64")


def _span(array):
    """A copy of the bytes from the array's first to its last, and where element 0 is in them."""
    reach = [(n - 1) * s for n, s in zip(array.shape, array.strides, strict=True) if array.size]
    start = -sum(each for each in reach if each < 0)
    span = np.zeros(sum(map(abs, reach)) + array.itemsize, np.uint8)
    view = np.ndarray(array.shape, array.dtype, span, start, array.strides)
    view[...] = array
    return span, start, (array.ctypes.data - start) % 16 if array.size else 0


class Place:
    on_gpu = portable = False

    def put(self, value):
        """NumPy arrays move here with their strides and misalignment; anything else stays."""
        return self._view(value, *_span(value)) if isinstance(value, np.ndarray) else value

    def call(self, function, *args, **kwargs):
        moved = {name: self.put(value) for name, value in kwargs.items()}
        return self.get(function(*map(self.put, args), **moved))


class NumPy(Place):
    def _view(self, like, span, start, skew):
        raw = np.empty(span.size + 32, np.uint8)
        memory = raw[-raw.ctypes.data % 16 + skew :][: span.size]
        memory[:] = span
        return np.ndarray(like.shape, like.dtype, memory, start, like.strides)

    def get(self, array):
        assert type(array) is np.ndarray
        return array


class Torch(Place):
    def __init__(self, device):
        self.device, self.on_gpu = device, device == "cuda"

    def _view(self, like, span, start, skew):
        import torch

        size = like.itemsize
        if skew % size or any(stride < 0 or stride % size for stride in like.strides):
            pytest.skip("a tensor cannot have this layout")
        flat = torch.from_numpy(np.concatenate([np.zeros(skew, np.uint8), span]))
        flat = flat.to(self.device, copy=True).view(getattr(torch, like.dtype.name))
        return flat.as_strided(like.shape, [s // size for s in like.strides], skew // size)

    def get(self, array):
        import torch

        assert array.device.type == self.device
        if array.dtype == torch.bfloat16:
            return array.cpu().view(torch.int16).numpy().view(BFLOAT16)
        return array.cpu().numpy()


class Portable(Torch):
    """Tensors on a device that has no kernel, no float64, and no way to raise for a bad index."""

    def __init__(self):
        self.device, self.on_gpu, self.portable = "cpu", True, True


class Emulated(Place):
    on_gpu = True

    def __init__(self, emulator):
        self.emulator = emulator

    def _view(self, like, span, start, skew):
        memory = Memory(self.emulator, span.size, 0, skew)
        memory.bytes[:] = span
        view = np.ndarray(like.shape, like.dtype, memory.bytes, start, like.strides)
        return self.emulator.cupy.ndarray(memory, view)

    def get(self, array):
        return array.get()


class CuPy(Place):
    on_gpu = True

    def _view(self, like, span, start, skew):
        import cupy

        flat = cupy.asarray(np.concatenate([np.zeros(skew, np.uint8), span]))
        array = cupy.ndarray(like.shape, like.dtype, flat.data + skew + start, like.strides)
        return array

    def get(self, array):
        import cupy

        assert type(array) is cupy.ndarray
        return _download(array, array.data.ptr, cupy.cuda.get_current_stream().ptr)


class Numba(Place):
    on_gpu = True

    def _view(self, like, span, start, skew):
        from numba import cuda

        flat = cuda.to_device(np.concatenate([np.zeros(skew, np.uint8), span]))
        data = flat.gpu_data.view(skew + start)
        return cuda.devicearray.DeviceNDArray(like.shape, like.strides, like.dtype, gpu_data=data)

    def get(self, array):
        assert type(array).__name__ == "DeviceNDArray"
        return _download(array, array.__cuda_array_interface__["data"][0], int(array.stream))


def _download(array, address, stream):
    """By its bytes, since a library's own copy cannot read misaligned elements."""
    from fastpe_kernels.cuda import driver

    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    reach = [(n - 1) * s for n, s in zip(array.shape, array.strides, strict=True)]
    start = -sum(each for each in reach if each < 0)
    span = np.empty(sum(map(abs, reach)) + array.dtype.itemsize, np.uint8)
    driver.download(0, address - start, span, stream)
    return np.ndarray(array.shape, array.dtype, span, start, array.strides)


PLACES = ["numpy", "torch", pytest.param("ptx", marks=pytest.mark.ptx)]
PLACES += [pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch-cuda", "numba")]


def place_for(request):
    if request.param == "ptx":
        return Emulated(request.getfixturevalue("emulator"))
    if request.param.startswith("torch"):
        return Torch(request.param.partition("-")[2] or "cpu")
    return {"numpy": NumPy, "cupy": CuPy, "numba": Numba}[request.param]()
