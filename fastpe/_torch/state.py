"""What a tensor really is, and what in PyTorch would miss a kernel that was launched directly."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import internals

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def traced() -> bool:
    """Whether something records operations."""
    return torch.compiler.is_compiling() or internals.is_tracing() or internals.modes() > 0


def watched() -> bool:
    """Whether something records or transforms operations."""
    return traced() or internals.transforms_active()


def has_memory(tensor: Tensor) -> bool:
    """False for sparse tensors, torch.func's wrappers and a promise of zeros, which have none."""
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return True


def is_plain(tensor: Tensor) -> bool:
    """Whether it is no subclass, and its memory is its values."""
    plain = type(tensor) in PLAIN_TYPES and not (tensor.is_meta or tensor.is_nested)
    return plain and has_memory(tensor)


def holds_values(tensor: Tensor) -> bool:
    return not watched() and is_plain(tensor)


def needs_gradient(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return internals.forward_level() >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
