"""A request with a JAX array among its inputs, which the portable backend serves."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.registry import is_jax, library_of
from .._call import shapes
from .._call.names import Array
from .._call.request import Arrays, Options, Request
from .._portable import operations
from .._portable.space import Space
from . import indices
from .execute import execute

_SPACE = Space(
    jnp, jnp.asarray, functools.partial(jnp.arange, dtype="int32"), jax.lax.stop_gradient
)


def _evaluate(options: Options, offset: int, arrays: Arrays) -> Array:
    request = Request(options, arrays, offset)
    return operations.evaluate(_SPACE, operations.check(request), request)


_compiled = jax.jit(_evaluate, static_argnums=(0, 1))


def _on_host(array: Array, name: str) -> np.ndarray:
    library = library_of(array, name)
    return library.host_values(library.readable(array))


def serve(request: Request) -> Array:
    options, traced = request.options, any(isinstance(a, jax.core.Tracer) for a in request.arrays)
    if request.out is not None:
        raise TypeError("out is given, but JAX arrays cannot be written to: use the result")
    named = request.arrays._asdict().items()
    arrays = Arrays(
        *(a if a is None or is_jax(a) else _on_host(a, options.name(f)) for f, a in named)
    )
    request = request._replace(arrays=arrays)
    if options.backend not in (None, "portable"):
        if traced:
            raise ValueError(
                f"backend is {options.backend!r}, but under a JAX transformation it must be None"
            )
        return jnp.asarray(execute(request._replace(arrays=Arrays(*jax.device_get(arrays)))))
    problem = operations.check(request)
    if problem.dtype == "float64" and not jax.enable_x64.value:
        raise TypeError("the result would be float64, which JAX has only with jax_enable_x64")
    if shapes.follows_length(options.encoding):
        if any(isinstance(a, jax.core.Tracer) for a in (arrays.positions, arrays.offsets)):
            raise ValueError(
                "this scaling follows the length, which is traced: fix it with at_length()"
            )
        request = indices.at_its_length(problem, request)
    if traced or not all(a is None or is_jax(a) for a in arrays):  # jit would narrow a NumPy array
        return operations.evaluate(_SPACE, problem, request)
    if request.offset and arrays.offsets is None and abs(request.offset) < 2**31:
        request = request.having(offset=0, offsets=np.int32(request.offset))  # one program for all
    return _compiled(request.options, request.offset, request.arrays)
