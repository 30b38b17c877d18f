"""Recognises the values that `jit.trace` and `fx.symbolic_trace` pass, without importing torch."""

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
    """Whether the value is a size such as `x.shape[1]`, which `jit.trace` has made a tensor."""
    if (
        type(value).__name__ != "Tensor"
        or value.ndim
        or sys.modules["torch"].compiler.is_compiling()
    ):
        return False
    return bool(_tracers().is_size(value))


def is_proxy(*values: object) -> bool:
    """Whether any of the values is a proxy that `fx.symbolic_trace` passes in place of a tensor."""
    proxy = getattr(sys.modules.get("torch.fx.proxy"), "Proxy", ())
    for each in values:  # noqa: SIM110 (twice as fast as `any`)
        if isinstance(each, proxy):
            return True
    return False


def defer(function: Callable[..., Array], **named: object) -> Array:
    """Adds a call of the function to the fx graph, and returns the proxy for its result."""
    return _tracers().defer(function, named)
