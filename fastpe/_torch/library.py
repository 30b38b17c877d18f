"""The adapter for PyTorch tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastpe_kernels.cpu.memory import HUGE_PAGE, use_huge_pages
from fastpe_kernels.plan import Launch

from .._arrays import Library, Shortcut, library_of
from .._request import Array
from .._shapes import Layout, Shape

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

transforms_active = torch._C._are_functorch_transforms_active
_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_storage = torch._C._has_storage
_is_functional = torch._is_functional_tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_cached_name = functools.cache(dtype_name)


def watched() -> bool:
    """Whether something records or transforms operations, and so would miss a bare launch."""
    return transforms_active() or _tracing() or _dispatch_modes() > 0


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory is its values: not a subclass, a wrapper, or a promise of zeros."""
    return (
        type(tensor) in _PLAIN_TYPES
        and _has_storage(tensor)
        and not (tensor.is_meta or tensor.is_nested)
        and not (tensor._is_zerotensor() or _is_functional(tensor))
    )


def holds_values(tensor: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or watched()) and is_plain(tensor)


def needs_gradient(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def adopt(array: Array, device: torch.device | None = None) -> Tensor:
    """Anything as a tensor. Python floats keep all their digits."""
    if not isinstance(array, Tensor):
        if torch.compiler.is_compiling():
            return torch.as_tensor(np.asarray(array), device=device)
        library = library_of(array)
        array = library.readable(array)
        if library.layout(array).device is None:
            copy = np.array(array, order="C")  # torch takes neither read-only nor reversed arrays
            bfloat16 = copy.dtype.name == "bfloat16"
            array = torch.from_numpy(copy.view(np.int16) if bfloat16 else copy)
            array = array.view(torch.bfloat16) if bfloat16 else array
    return torch.as_tensor(array, device=device)


def fresh(shape: Shape, dtype: torch.dtype, like: Tensor) -> Tensor:
    tensor = like.new_empty(shape, dtype=dtype)
    if tensor.is_cpu:
        use_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _current_stream(device: int) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, less the microseconds of making a Stream."""
    return torch._C._cuda_getCurrentRawStream(device)


class _Torch(Library):
    name = "PyTorch"

    def readable(self, array: Tensor) -> Tensor:
        if not (array.is_cpu or array.is_cuda) or (array.is_cuda and torch.version.hip):
            raise ValueError(
                f"a tensor is on {array.device}, but fastpe has kernels for the CPU and for "
                "NVIDIA GPUs only: move it with .cpu()"
            )
        return array.resolve_neg() if array.is_neg() else array

    def layout(self, array: Tensor) -> Layout:
        size = array.element_size()
        strides = tuple([stride * size for stride in array.stride()])
        device = None if array.is_cpu else array.get_device()
        return Layout(tuple(array.shape), _cached_name(array.dtype), strides, device)

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def stream(self, array: Tensor) -> int:
        return 0 if array.is_cpu else _current_stream(array.get_device())

    def empty(self, shape: Shape, dtype: str, like: Tensor) -> Tensor:
        return fresh(shape, getattr(torch, dtype), like)

    def to_host(self, array: Tensor) -> Tensor:
        return array.detach().cpu()

    def assign(self, target: Tensor, host: Array) -> None:
        target.detach().copy_(adopt(host))

    def compute(self, function: Callable[..., Array], *arrays: Array) -> Array:
        device = arrays[0].device
        return function(torch, *(a if a is None else adopt(a, device).detach() for a in arrays))

    def check_writable(self, out: Tensor) -> None:
        if out.is_neg() or not is_plain(out):
            raise ValueError("out is a lazy, sparse or subclassed tensor: pass an ordinary one")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                "out is an inference tensor: write to it in inference mode, or clone it"
            )

    def written(self, out: Tensor) -> None:
        torch.autograd.graph.increment_version(out)

    def host_bits(self, array: Tensor) -> np.ndarray:
        return self.to_host(array).view(_BITS[array.element_size()]).numpy()

    def host_values(self, array: Tensor) -> np.ndarray:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def signature(self, array: Tensor) -> Hashable:
        if (
            type(array) not in _PLAIN_TYPES
            or (array.requires_grad and torch.is_grad_enabled())
            or forward_ad._current_level >= 0
            or transforms_active()
            or _tracing()
            or _dispatch_modes()
            or array.is_neg()
        ):
            return None
        try:
            if not array.data_ptr():  # meta, functional and zero tensors
                return None
            return array.shape, array.stride(), array.dtype, array.is_cpu or array.device
        except RuntimeError:  # sparse, nested and batched ones
            return None

    def shortcut(self, like: Tensor, launch: Launch, start: int) -> Shortcut:
        if not like.is_contiguous():
            return super().shortcut(like, launch, start)
        device, empty_like = like.get_device(), torch.empty_like  # the quickest way to allocate
        huge = like.nbytes if like.is_cpu and like.nbytes >= 2 * HUGE_PAGE else 0

        def run(x: Tensor, offset: int) -> Any:
            out = empty_like(x)
            if huge:
                use_huge_pages(out.data_ptr(), huge)
            stream = 0 if device < 0 else _current_stream(device)
            launch(stream, offset + start, out.data_ptr(), x.data_ptr())
            return out

        return run


TORCH = _Torch()
