"""The portable backend on tensors. It is ordinary operations, which PyTorch differentiates."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .._arrays.torch import as_tensor, has_kernels
from .._call import shapes
from .._call.request import Arrays, Request
from .._portable import operations
from .._portable.space import Space
from .._run import lengths
from . import tokens
from .state import traced, watched
from .symbols import with_varying_factors


def is_wanted(request: Request) -> bool:
    """Return whether the portable backend was asked for, or the tensor's device has no kernel.

    A meta tensor has no kernel either, but it goes to the operator unless this backend was named.
    """
    like = request.like()
    if not isinstance(like, Tensor):
        return False
    return request.options.backend == "portable" or not (has_kernels(like) or like.is_meta)


def is_inline(request: Request) -> bool:
    """Return whether to run the portable backend right here, and not inside the operator.

    A scaling that follows the length must read the positions' values. Under a tracer or a transform
    only the operator can do that, when it runs.
    """
    if request.options.encoding._follows_length and watched():
        return False
    return is_wanted(request)


def space(device: torch.device) -> Space:
    def put(array: Tensor | np.ndarray) -> Tensor:
        if isinstance(array, Tensor):
            return array.to(device)
        return (
            tokens.constant(np.asarray(array), device)
            if traced()
            else as_tensor(np.asarray(array), device)
        )

    def count(n: int) -> Tensor:
        return torch.arange(n, dtype=torch.int32, device=device)

    return Space(torch, put, count, Tensor.detach)


def evaluate(request: Request, on_host: Callable[[Request], Tensor]) -> Tensor:
    """Check and run a request whose result is a tensor. Its small inputs may be NumPy arrays.

    If the caller named another backend, the inputs move to the CPU and `on_host` runs the request.
    """
    options, like = request.options, request.like()
    if options.backend not in (None, "portable"):
        moved = (a if a is None else tokens.adopt(a).cpu() for a in request.arrays)
        return on_host(request._replace(arrays=Arrays(*moved))).to(like.device)
    problem = operations.check(request)
    if traced():
        request = with_varying_factors(request)
    places = {
        field: shapes.HOST if each.is_cpu else str(each.device)
        for field, each in request.arrays.given()
        if isinstance(each, Tensor)
    }
    shapes.check_places(options, places, options.like_field(request.arrays))
    tokens.check_indices(problem, request)
    if options.encoding._follows_length:
        request = lengths.at_its_length(problem, request)
    kind = like.device.type
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if casts else contextlib.nullcontext():
        result: Tensor = operations.evaluate(space(like.device), problem, request)
    return result.contiguous()
