"""Recognising the stand-ins of PyTorch's older tracers, without importing torch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType

from fastpe_kernels import loading

from .names import Array


@loading.once
def _tracers() -> ModuleType:
    from .._torch import tracers

    return tracers


def is_size(value: Array) -> bool:
    """Whether it is a number such as `x.shape[1]`, which `jit.trace` has made a tensor."""
    if (
        type(value).__name__ != "Tensor"
        or value.ndim
        or sys.modules["torch"].compiler.is_compiling()
    ):
        return False
    return bool(_tracers().is_size(value))


def is_proxy(*values: object) -> bool:
    """Whether `fx.symbolic_trace` has put its stand-in for any of them."""
    proxy = getattr(sys.modules.get("torch.fx.proxy"), "Proxy", ())
    for each in values:  # noqa: SIM110 (twice as fast as `any`)
        if isinstance(each, proxy):
            return True
    return False


def defer(function: Callable[..., Array], **named: object) -> Array:
    """The stand-in for a call's result. The traced program will make the call."""
    return _tracers().defer(function, named)
