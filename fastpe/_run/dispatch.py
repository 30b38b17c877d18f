"""The way in for every public function: to a recording, to a kernel, or to PyTorch's machinery."""

from __future__ import annotations

import sys
from collections.abc import Callable

from .._arrays.registry import is_tensor
from .._call.names import Array
from .execute import execute, perform
from .replay import Miss, Replayer


def _serve(miss: Miss) -> Array:
    request = miss.request()
    if any(map(is_tensor, request.arrays)):
        import fastpe._torch.dispatch as tensors

        return tensors.serve(miss, request)
    return miss.record(perform) if miss.can_record(request) else execute(request)


_REPLAYER = Replayer(_serve)


def entry() -> Callable[..., Array]:
    """`entry()(parse, *arguments)` is the result of the request `parse(*arguments)`.

    It is native code, except for torch.compile, which cannot trace that.
    """
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        import fastpe._torch.compiled as compiled

        return compiled.call
    return _REPLAYER.call
