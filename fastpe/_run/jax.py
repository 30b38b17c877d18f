"""Runs a request that has a JAX array among its inputs, by default on the portable backend."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.jax import standard_rules
from .._arrays.registry import is_jax, library_of
from .._call import scalings
from .._call.names import Array
from .._call.request import Arrays, Options, Problem, Request
from .._portable import operations
from .._portable.space import Space
from . import indices, jax_tables, lengths
from .pipeline import execute

_SPACE = Space(
    jnp,
    jnp.asarray,
    functools.partial(jnp.arange, dtype="int32"),
    jax.lax.stop_gradient,
    of_integers=jax_tables.of_integers,
)


def _as_words(seed: Array) -> Array:
    """Returns a key, or a seed on the host, as the two uint32 words of a key of JAX's default kind.

    `jit` would narrow a 64-bit seed. Any other seed is returned as it is.
    """
    if is_jax(seed) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        if seed.shape:
            raise ValueError(f"seed has shape {seed.shape}, but must be a single key")
        words = jax.random.key_data(seed)
        return words if words.shape == (2,) else jax.random.bits(seed, (2,), "uint32")
    if isinstance(seed, np.ndarray) and seed.dtype.kind in "iu" and not seed.shape:
        return jnp.asarray(np.array(divmod(int(seed) % 2**64, 2**32), np.uint32))
    return seed


def _is_words(seed: Array) -> bool:
    return is_jax(seed) and seed.shape == (2,) and seed.dtype == "uint32"


def _check(request: Request) -> Problem:
    seed = request.arrays.seed
    return operations.check(request.having(seed=np.uint32(0)) if _is_words(seed) else request)


def _traceable(options: Options, arrays: Arrays) -> jax.Array:
    request = Request(options, arrays)
    return operations.evaluate(_SPACE, _check(request), request)


@functools.lru_cache(maxsize=32)
def _program(options: Options) -> Callable[[Arrays], jax.Array]:
    """Returns the jitted program for these options.

    The cache is small because a program holds about 2 MiB, and `jax.jit` alone would keep thousands
    of them.
    """
    return jax.jit(functools.partial(_traceable, options))


def _run_jitted(request: Request, dtype: str) -> jax.Array:
    """Runs a request on concrete JAX arrays as one jitted program.

    The scale, the amplitude and the offset may change from call to call. They are passed as arrays,
    since as constants each new value would compile a new program.
    """
    options = request.options
    for name, number in (("scale", options.scale), ("amplitude", options.amplitude)):
        if number != 1:
            with np.errstate(over="ignore"):
                factor = np.array(number, "float64" if dtype == "float64" else "float32")
            request = request.having(**{name: 1.0}, factor=factor)
    if request.offset:
        request = request.having(offset=0, offsets=np.int32(request.offset))
    return _program(request.options)(request.arrays)


def _on_host(array: Array, name: str) -> np.ndarray:
    library = library_of(array, name)
    return library.host_values(library.readable(array))


@standard_rules()
def evaluate(request: Request) -> jax.Array:
    options, traced = request.options, any(isinstance(a, jax.core.Tracer) for a in request.arrays)
    if request.out is not None:
        raise TypeError("out is given, but JAX arrays cannot be written to: use the result")
    named = request.arrays._asdict().items()
    arrays = Arrays(
        *(a if a is None or is_jax(a) else _on_host(a, options.name(f)) for f, a in named)
    )
    arrays = arrays._replace(seed=_as_words(arrays.seed))
    request = request._replace(arrays=arrays)
    if options.backend not in (None, "portable"):
        if traced:
            raise ValueError(
                f"backend is {options.backend!r}, but under a JAX transformation it must be None"
            )
        on_host = Arrays(*jax.device_get(arrays))
        if _is_words(arrays.seed):
            high, low = on_host.seed.tolist()
            on_host = on_host._replace(seed=np.array(high << 32 | low, np.uint64))
        return jnp.asarray(execute(request._replace(arrays=on_host)))
    problem = _check(request)
    # Under `jax.export`, a size may be symbolic.
    sizes = [n for _, each in arrays.given() for n in each.shape]
    if all(isinstance(n, int) for n in sizes) and 0 not in problem.shape:
        indices.check(problem, request, [name for name, each in arrays.given() if is_jax(each)])
    if problem.dtype == "float64" and not jax.enable_x64.value:
        raise TypeError("the result would be float64, which JAX has only with jax_enable_x64")
    # Running one operation at a time compiles nothing that depends on a number. It also keeps
    # NumPy arrays and a far offset whole, where `jit` would narrow them to 32 bits.
    stepwise = traced or not all(a is None or is_jax(a) for a in arrays)
    stepwise |= abs(request.offset) >= 2**31 or (request.offset != 0 and arrays.offsets is not None)
    if options.encoding._follows_length:
        if any(isinstance(a, jax.core.Tracer) for a in (arrays.positions, arrays.offsets)):
            raise ValueError(
                "this scaling follows the length, which is traced: fix it with at_length()"
            )
        request = lengths.at_its_length(problem, request)
        request = request.having(extra_length=0)
        stepwise |= scalings.is_dynamic_and_extended(request.options.encoding._scaling)
    if stepwise:
        return operations.evaluate(_SPACE, problem, request)
    return _run_jitted(request, problem.dtype)
