"""Routes each call of a public function: to a recording, to a kernel, to JAX or to PyTorch.

A public function makes its `Entry` once, and then passes all its arguments by name:

    entry = public(add_positional, arguments.add)
    dispatcher()(entry, x=x, offset=3, ...)

Native code replays the call if a recording fits. If none does, `_route` chooses by the arguments'
types where the call goes.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType

from fastpe_kernels import loading

from .._arrays.registry import is_jax, is_tensor
from .._call import tracing
from .._call.names import Array
from .._call.request import Pair, Request, each_of, map_requests
from . import pipeline, replay
from .replay import Entry, Miss


@loading.once
def _torch() -> ModuleType:
    from .._torch import operators, router  # noqa: F401 (registers the operators)

    return router


@loading.once
def _jax() -> ModuleType:
    from . import jax

    return jax


def _route(defer: Callable[..., Array], miss: Miss) -> Array:
    """Runs a call of a public function that no recording fits, and returns its result."""
    if miss.key is None and tracing.is_proxy(*miss.arguments):
        return defer(**dict(zip(miss.names, miss.arguments, strict=True)))
    asked = miss.request()
    arrays = [array for each in each_of(asked) for array in each.arrays if array is not None]
    if any(map(is_jax, arrays)):
        return map_requests(_jax().evaluate, asked)
    if any(map(is_tensor, arrays)):
        return _torch().from_function(miss, asked)
    return miss.record(pipeline.run) if miss.can_record(asked) else pipeline.execute(asked)


def public(
    function: Callable[..., Array],
    parse: Callable[..., Request | Pair],
    as_given: Callable[..., dict[str, Array]] = dict,
) -> Entry:
    """Returns the `Entry` of a public function, whose keyword arguments `parse` makes a request of.

    Under `fx.symbolic_trace`, the graph gets a call of `function` itself. If the function hands on
    other arguments than it takes, `as_given` turns them back.
    """

    def defer(**named: object) -> Array:
        return tracing.defer(function, **as_given(**named))

    return Entry(parse, functools.partial(_route, defer))


def dispatcher() -> Callable[..., Array]:
    """Returns the function that makes a call, as in `dispatcher()(entry, **arguments)`.

    It is native code, except under torch.compile, which cannot trace native code.
    """
    if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
        import fastpe._torch.compiled as compiled

        return compiled.call
    return replay.call
