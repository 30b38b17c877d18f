"""Questions about a tensor and PyTorch's state, which decide if a kernel may run directly."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import internals

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def traced() -> bool:
    """Return whether torch.compile, `jit.trace` or a dispatch mode is recording operations."""
    return torch.compiler.is_compiling() or internals.is_tracing() or internals.modes() > 0


def watched() -> bool:
    """Return whether operations are being recorded, or transformed by torch.func."""
    return traced() or internals.transforms_active()


def is_exporting_onnx() -> bool:
    """Return whether this thread is being traced for ONNX.

    PyTorch's flag is not enough, because it is also set while another thread exports.
    """
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export() and watched()


def refuse_transformed_export() -> None:
    """Raise if an exporter is tracing a call inside one of torch.func's transforms."""
    if internals.transforms_active() and (torch.compiler.is_exporting() or is_exporting_onnx()):
        raise ValueError(
            "a call of fastpe cannot be exported from inside vmap or another torch.func "
            "transform: give it the whole batch, since it takes any number of batch axes"
        )


def has_memory(tensor: Tensor) -> bool:
    """Return whether the tensor has storage with an address.

    Sparse tensors, torch.func's wrappers and PyTorch's lazy tensors of zeros have none.
    """
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return True


def is_plain(tensor: Tensor) -> bool:
    """Return whether this is an ordinary tensor or parameter, with its values in its memory."""
    plain = type(tensor) in PLAIN_TYPES and not (tensor.is_meta or tensor.is_nested)
    return plain and has_memory(tensor)


def holds_values(tensor: Tensor) -> bool:
    """Return whether the tensor is plain, and no tracer or transform would miss a kernel."""
    return not watched() and is_plain(tensor)


def needs_gradient(tensor: Tensor) -> bool:
    """Return whether backward or forward mode is differentiating with respect to the tensor."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return internals.forward_level() >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def in_memory_order(x: Tensor, axis: int, run: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Return `run(x, axis)`, with its axes of tokens in the order in memory that they have in x.

    PyTorch's elementwise results keep that order, and a later `view` may rely on it.
    """
    if x.is_contiguous():
        return run(x, axis)
    strides, tokens = x.stride(), range(x.ndim - 1)
    order = sorted(tokens, key=lambda k: -strides[k]) if all(strides) else list(tokens)
    return run(x.permute(*order, -1), order.index(axis)).permute(*map(order.index, tokens), -1)


def attribute(module: object, name: str) -> Any:
    """Return an attribute of the instance or else None, without a module's slow error for that."""
    if torch.compiler.is_dynamo_compiling():  # Dynamo would put no guard on `__dict__`.
        return getattr(module, name, None)
    return getattr(module, "__dict__", {}).get(name)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the dtype of autocast on a CPU's or a GPU's tensor, or None if that is off."""
    device = "cpu" if x.is_cpu else "cuda"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
