"""Every private API of PyTorch that fastpe uses, so that a new release has one file to break.

Each has a substitute, for a release that drops it. That is a slower public API where one exists,
else the cautious answer, else a function that raises an error when its feature is used. For
example, `current_device` falls back on `torch.cuda.current_device`, and `modes` on the answer that
a dispatch mode is active.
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
    """Return `torch.<path>`, or the substitute if this release of PyTorch lacks it.

    Where there is no substitute, pass the name of the feature that needs the API. The function that
    is returned then raises an error with that name.
    """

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


def _assume_active() -> bool:
    """Answer yes for a state that cannot be queried, since the slower path is right either way."""
    return True


transforms_active = _private("_C._are_functorch_transforms_active", _assume_active)
modes = _private("_C._len_torch_dispatch_stack", _assume_active)
#: This tells whether `torch.jit.trace` is running. A release without it is never tracing, so the
#: substitute there is `bool`, which returns False.
is_tracing = _private(
    "_C._is_tracing",
    getattr(torch.jit, "is_tracing", _assume_active) if hasattr(torch.jit, "trace") else bool,
)
#: Each of these returns true, or a number above 0, while something records or transforms
#: operations.
WATCHERS = (transforms_active, is_tracing, modes)

#: This returns the level of forward-mode differentiation, which is below 0 when that is off.
forward_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level", 0)
forward_mode = _private("autograd.forward_ad._set_fwd_grad_enabled", "forward-mode differentiation")
below_autograd = _private("_C._AutoDispatchBelowAutograd", "a compiled or traced call")
any_autocast = _private("_C._is_any_autocast_enabled", _assume_active)
#: This returns a tensor's value in the graph that `torch.jit.trace` is making.
traced_value = _private("_C._get_value_trace", "torch.jit.trace of a size")

#: This takes a tuple of tensors, and tells autograd that they have been written in place.
increment_versions = _private("_C._increment_version", torch.autograd.graph.increment_version)


def _empty(device: str, shape: tuple[int, ...], _strides: object, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


#: These allocate a tensor from `(shape, contiguous strides, dtype)` as Inductor's code does, in
#: half the time of `torch.empty`.
empty_on_host, empty_on_current_gpu = (
    _private(f"_C._dynamo.guards._empty_strided_{device}", functools.partial(_empty, device))
    for device in ("cpu", "cuda")
)
#: This returns the handle of a device's current stream, and saves the microseconds that it takes to
#: make a `Stream`.
current_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
current_device = _private("_C._cuda_getDevice", torch.cuda.current_device)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """Return `function.apply` without its handling of torch.func's wrappers, which takes 2 us."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


_will_execute = _private("_C._will_engine_execute_node", lambda _: True)


def will_run(node: object) -> bool:
    """Return whether the running backward pass needs the gradient that goes to an autograd node."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # It raises this for a leaf whose gradient `torch.autograd.grad` returns.
        return True


def version(tensor: Tensor) -> int:
    """Return a number that grows whenever the tensor is written in place, or else 0."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def is_hooked(layer: torch.nn.Module) -> bool:
    """Return whether calling a module runs more than its class's `forward`."""
    own, every = layer.__dict__, torch.nn.modules.module
    return bool(
        "forward" in own
        or layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )
