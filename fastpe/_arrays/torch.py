"""The adapter for PyTorch tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from fastpe_kernels.cpu.memory import HUGE_PAGE, use_huge_pages
from fastpe_kernels.cuda import constants
from fastpe_kernels.plan import ITEMSIZE
from fastpe_kernels.replay import layouts
from fastpe_kernels.replay.program import Reader
from fastpe_kernels.replay.tape import Tape, TracedObject, greatest

from .._call.names import Array
from .._call.request import Layout, Shape
from .._torch import internals
from .._torch.state import PLAIN_TYPES, holds_values, is_plain, needs_gradient
from .base import ArrayProxy, Library
from .dtypes import short_name

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_name_of = functools.cache(short_name)


def as_tensor(array: Array, device: torch.device | None = None) -> Tensor:
    """Converts a tensor, a NumPy array or another library's GPU array to a tensor."""
    if isinstance(array, np.ndarray):
        copy = np.array(array, order="C")  # PyTorch takes no read-only or reversed arrays.
        bfloat16 = copy.dtype.name == "bfloat16"
        array = torch.from_numpy(copy.view(np.int16) if bfloat16 else copy)
        array = array.view(torch.bfloat16) if bfloat16 else array
    if isinstance(array, Tensor):  # `torch.as_tensor` would move it to the default device.
        return array if device is None else on_device(array, device)
    return torch.as_tensor(array, device=device)


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor to a device.

    A small host tensor is copied to a GPU in a way that neither waits for the GPU nor breaks the
    capture of a CUDA graph.
    """
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    if not holds_values(tensor) or needs_gradient(tensor) or torch.version.hip or 0 in tensor.shape:
        return tensor.to(device, non_blocking=True)
    content = TORCH.host_bits(tensor.resolve_neg()).tobytes()
    index = torch.cuda.current_device() if device.index is None else device.index
    constant = constants.resident(index, content)
    interface = {
        "version": 2,
        "data": (constant.use(internals.current_stream(index)), False),
        "typestr": "|u1",
        "shape": (len(content),),
    }
    view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    return view.clone().view(tensor.dtype).view(tensor.shape)


def fresh(shape: Shape, dtype: torch.dtype, like: Tensor) -> Tensor:
    """Returns an uninitialised tensor on `like`'s device, with huge pages if it is on the host."""
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.is_cpu:
        use_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)


def _reach(layout: Layout, storage_offset: int) -> int:
    """Returns how many bytes the storage of a tensor must have, unless the tensor is empty."""
    span = sum((n - 1) * stride for n, stride in zip(layout.shape, layout.strides, strict=True))
    return span + (storage_offset + 1) * ITEMSIZE.get(layout.dtype, 1)


class _Torch(Library):
    name = "PyTorch"

    def layout(self, array: Tensor) -> Layout:
        size = array.element_size()
        strides = tuple([stride * size for stride in array.stride()])
        device = None if array.is_cpu else array.get_device()
        return Layout(tuple(array.shape), _name_of(array.dtype), strides, device)

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def empty(self, shape: Shape, dtype: str, like: Tensor) -> Tensor:
        return fresh(shape, getattr(torch, dtype), like)

    def to_host(self, array: Tensor) -> Tensor:
        return array.detach().cpu()

    def assign(self, target: Tensor, host: Tensor | np.ndarray) -> None:
        target.detach().copy_(as_tensor(host))

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        device = arrays[0].device
        return function(torch, *(a if a is None else as_tensor(a, device).detach() for a in arrays))

    def native_reader(self, array_type: type) -> Reader | None:
        return layouts.dlpack_reader(array_type) if array_type in PLAIN_TYPES else None

    def is_ready(self, array: Tensor) -> bool:
        return holds_values(array) and has_kernels(array) and not array.is_neg()

    def readable(self, array: Tensor) -> Tensor:
        if not has_kernels(array):
            raise ValueError(
                f"a tensor is on {array.device}, but the data that it goes with is not: move one "
                "of them"
            )
        if type(array) not in PLAIN_TYPES:
            array = array.as_subclass(Tensor)
        return array.resolve_neg() if array.is_neg() else array

    def writable(self, out: Tensor) -> Tensor:
        if out.is_neg() or not is_plain(out):
            raise ValueError("out is a lazy, sparse or subclassed tensor: pass an ordinary one")
        return self.readable(out)

    def host_bits(self, array: Tensor) -> np.ndarray:
        return self.to_host(array).view(_BITS[array.element_size()]).numpy()

    def host_values(self, array: Tensor) -> np.ndarray:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def allocate(self, tape: Tape, shape: Shape, dtype: str, like: ArrayProxy) -> TracedObject:
        on_host = like.layout.device is None
        if not on_host and tape.ask(internals.current_device) != like.layout.device:
            return super().allocate(tape, shape, dtype, like)
        sizes = [greatest(n, 1) for n in shape]
        strides = tuple(math.prod(sizes[k + 1 :]) for k in range(len(shape)))
        empty = internals.empty_on_host if on_host else internals.empty_on_current_gpu
        tensor = tape.call(empty, shape, strides, getattr(torch, dtype))
        if on_host and (size := math.prod(shape) * ITEMSIZE[dtype]) >= 2 * HUGE_PAGE:
            tape.call(use_huge_pages, tape.call(Tensor.data_ptr, tensor), size)
        return tensor

    def clear(self, tape: Tape, array: TracedObject) -> None:
        tape.call(Tensor.zero_, array)

    def current_stream(self, tape: Tape, like: ArrayProxy) -> TracedObject:
        return tape.call(internals.current_stream, like.layout.device)

    def check_memory(self, array: Tensor, name: str) -> None:
        # While `jit.trace` runs, sizes are tensors. The operator's kernel makes this check again.
        if internals.is_tracing() or not (is_plain(array) and array.numel()):
            return
        size = array.untyped_storage().nbytes()
        if size < (needed := _reach(self.layout(array), int(array.storage_offset()))):
            cause = f"shrunk to {size} bytes, and it needs {needed}"
            if size == 0:
                cause = "freed, as FSDP frees that of a parameter which is not gathered"
            raise RuntimeError(
                f"{name} has shape {tuple(array.shape)}, but its storage has been {cause}: give it "
                "its memory back first"
            )

    def guard_memory(self, tape: Tape, array: ArrayProxy, name: str) -> None:
        size = tape.ask(torch.UntypedStorage.nbytes, tape.call(Tensor.untyped_storage, array))
        if size < _reach(array.layout, tape.ask(Tensor.storage_offset, array)):
            tape.call(self.check_memory, array, name)

    def check_writable(self, tape: Tape, out: ArrayProxy) -> None:
        if not tape.ask(torch.is_inference_mode_enabled) and tape.ask(Tensor.is_inference, out):
            raise RuntimeError(
                "out is an inference tensor: write to it in inference mode, or clone it"
            )

    def written(self, tape: Tape, out: ArrayProxy) -> None:
        tape.effect(internals.increment_versions, (out,))


TORCH = _Torch()
