"""Numbers that a tracer keeps symbolic, such as a scale that follows the input's width."""

from __future__ import annotations

import torch

from .._call.request import Request


def is_symbolic(number: float) -> bool:
    if torch.compiler.is_dynamo_compiling():  # Dynamo reports a symbolic number as int or float.
        return not torch.fx.experimental.symbolic_shapes.has_static_value(number)
    return isinstance(number, (torch.SymInt, torch.SymFloat))


def with_varying_factors(request: Request) -> Request:
    """Return the request with a symbolic scale or amplitude replaced by a 0-d tensor.

    A float argument would be compiled in as a constant. For a CUDA kernel the tensor is made on the
    GPU, where a CUDA graph can compute it anew at each replay.
    """
    like = request.like()
    for name in ("scale", "amplitude"):
        if is_symbolic(number := getattr(request.options, name)):
            request = request.having(**{name: 1.0})
            if number != 1:  # Under dynamic=True even the default is symbolic.
                device = like.device if like.is_cuda else "cpu"  # Other devices may lack float64.
                factor = torch.ones((), dtype=torch.float64, device=device) * number
                request = request.having(factor=factor)
    return request
