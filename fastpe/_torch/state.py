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


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory is its values: not a subclass, a wrapper, or a promise of zeros."""
    return (
        type(tensor) in PLAIN_TYPES
        and internals.has_storage(tensor)
        and not (tensor.is_meta or tensor.is_nested)
        and not (internals.is_zero(tensor) or internals.is_functional(tensor))
    )


def holds_values(tensor: Tensor) -> bool:
    return not watched() and is_plain(tensor)


def needs_gradient(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return internals.forward_level() >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
