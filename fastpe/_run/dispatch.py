"""The way in for every public function: to a recording, to a kernel, or to PyTorch's machinery."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

from fastpe_kernels import loading

from .._arrays.registry import is_jax, is_tensor
from .._call import tracing
from .._call.names import Array
from .._call.request import Pair, Request, each_of
from .execute import execute, execute_pair, perform
from .replay import Miss, Replayer

_Function = TypeVar("_Function", bound=Callable[..., object])
_PUBLIC: dict[Callable[..., Request | Pair], Callable[..., Array]] = {}


def parsed_by(parse: Callable[..., Request | Pair]) -> Callable[[_Function], _Function]:
    """Marks the function that has `parse`'s arguments, which is what an fx graph will call."""

    def mark(function: _Function) -> _Function:
        _PUBLIC[parse] = function
        return function

    return mark


@loading.once
def _tensors() -> ModuleType:
    from .._torch import dispatch

    return dispatch


@loading.once
def _jax() -> ModuleType:
    from . import jax

    return jax


def _serve(miss: Miss) -> Array:
    if miss.key is None and tracing.is_proxy(*miss.arguments):
        named = inspect.signature(miss.parse).bind(*miss.arguments).arguments
        return tracing.defer(_PUBLIC[miss.parse], **named)
    request = miss.request()
    arrays = [array for each in each_of(request) for array in each.arrays]
    if any(map(is_jax, arrays)):
        results = tuple(map(_jax().serve, each_of(request)))
        return results if isinstance(request, Pair) else results[0]
    if any(map(is_tensor, arrays)):
        return _tensors().serve(miss, request)
    if miss.can_record(request):
        return miss.record(perform)
    return execute_pair(request) if isinstance(request, Pair) else execute(request)


_REPLAYER = Replayer(_serve)


def entry() -> Callable[..., Array]:
    """`entry()(parse, *arguments)` is the result of the request `parse(*arguments)`.

    It is native code, except for torch.compile, which cannot trace that.
    """
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        import fastpe._torch.compiled as compiled

        return compiled.call
    return _REPLAYER.call
