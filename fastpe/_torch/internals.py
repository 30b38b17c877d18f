"""Every private API of PyTorch that fastpe uses, so that a new release has one file to break.

Each has a substitute, for a release that drops it. That is a slower public API where one exists,
else the cautious answer, else a function that raises an error when its feature is used.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastpe_kernels.errors import BackendError


def _private(path: str, substitute: Callable[..., Any] | str) -> Callable[..., Any]:
    """`torch.<path>`, or else the substitute. A string names the feature that has none."""

    def refuse(*_: object) -> NoReturn:
        raise BackendError(
            f"{substitute} needs torch.{path}, which PyTorch {torch.__version__} does not have: "
            "update fastpe, or install an earlier PyTorch"
        )

    try:
        found: Callable[..., Any] = operator.attrgetter(path)(torch)
    except AttributeError:
        return refuse if isinstance(substitute, str) else substitute
    return found


def _perhaps() -> bool:
    """For a state that cannot be asked. Calls then take the slower way that is right in any."""
    return True


transforms_active = _private("_C._are_functorch_transforms_active", _perhaps)
modes = _private("_C._len_torch_dispatch_stack", _perhaps)
#: A release with no `torch.jit.trace` has no tracer to ask about.
is_tracing = _private(
    "_C._is_tracing",
    getattr(torch.jit, "is_tracing", _perhaps) if hasattr(torch.jit, "trace") else bool,
)
#: Each is true, or above 0, while something records or transforms operations.
WATCHERS = (transforms_active, is_tracing, modes)

#: Below 0 outside forward-mode differentiation.
forward_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level", 0)
forward_mode = _private("autograd.forward_ad._set_fwd_grad_enabled", "forward-mode differentiation")
below_autograd = _private("_C._AutoDispatchBelowAutograd", "a compiled or traced call")
#: A tensor's place in the graph that `torch.jit.trace` is making.
traced_value = _private("_C._get_value_trace", "torch.jit.trace of a size")

#: Takes a tuple of tensors.
increment_versions = _private("_C._increment_version", torch.autograd.graph.increment_version)


def _empty(device: str, shape: tuple[int, ...], _strides: object, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


#: `(shape, contiguous strides, dtype)`, as Inductor's code allocates: in half the usual time.
empty_on_host, empty_on_current_gpu = (
    _private(f"_C._dynamo.guards._empty_strided_{device}", functools.partial(_empty, device))
    for device in ("cpu", "cuda")
)
#: The handle of a device's current stream, without the microseconds of making a `Stream`.
current_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
current_device = _private("_C._cuda_getDevice", torch.cuda.current_device)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply`, less the 2 us that it spends on torch.func's wrappers."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)
